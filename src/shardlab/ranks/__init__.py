"""Starting ranks: `launch` forks warm ones, and `torchrun` starts them as a cluster would.

Either way the processes belong to a `fork_server`, each runs `rank`, and a `supervisor` in the
caller's process listens to them until all have returned or one cause of failure is known.
"""

import shardlab.torch_names  # noqa: F401
from shardlab.ranks.devices import init, pick_ranks, usable_gpus
from shardlab.ranks.elastic import torchrun
from shardlab.ranks.forked import launch
from shardlab.ranks.outcome import RankError, Run
from shardlab.ranks.timing import clock

__all__ = ["RankError", "Run", "clock", "init", "launch", "pick_ranks", "torchrun", "usable_gpus"]
