"""Start one process per rank, and watch the processes until they return or fail.

`launch` forks the ranks from a process that has already imported torch. `torchrun` starts them as a
cluster would. In both cases the `fork_server` owns the processes, each process runs `rank.main`,
and the `supervisor` watches them from the caller's process.
"""

import shardlab.torch_names  # noqa: F401
from shardlab.ranks.connection import send_message
from shardlab.ranks.devices import init, pick_ranks, usable_gpus
from shardlab.ranks.elastic import torchrun
from shardlab.ranks.forked import launch
from shardlab.ranks.outcome import RankError, Run
from shardlab.ranks.timing import clock

__all__ = [
    "RankError",
    "Run",
    "clock",
    "init",
    "launch",
    "pick_ranks",
    "send_message",
    "torchrun",
    "usable_gpus",
]
