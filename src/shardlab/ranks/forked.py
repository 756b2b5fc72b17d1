"""`launch`: fork the ranks from a process that has already imported torch."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from shardlab.errors import InputError
from shardlab.ranks import slurm
from shardlab.ranks.devices import DeviceRequest, announce, choose, rank_environment
from shardlab.ranks.fork_client import ForkServer, warm_fork_server
from shardlab.ranks.limits import Limit, wall_clock
from shardlab.ranks.listener import Listener
from shardlab.ranks.outcome import Run, unpickled
from shardlab.ranks.output import OnOutput
from shardlab.ranks.packing import pack_call
from shardlab.ranks.request import LaunchRequest, Mode
from shardlab.ranks.supervisor import supervise

MAX_RANKS = 64
RANK_MODULE = "shardlab.ranks.rank"
# Every optimizer imports torch._dynamo, which takes longer than torch itself.
ALWAYS_PRELOADED = (RANK_MODULE, "torch._dynamo")
PRELOAD_IF_USED = (
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "transformers.models.gpt2.modeling_gpt2",
)


def launch(
    fn: Callable[..., Any],
    *args: Any,
    ranks: int = 4,
    timeout: float | None = 300,
    referee: bool = True,
    backend: str | None = None,
    share_gpu: bool = False,
) -> Run:
    """Run `fn(*args)` on `ranks` processes that share a default process group.

    The ranks use NCCL if each can have a GPU, and otherwise gloo on the CPU. `backend` overrides
    that choice. With `share_gpu`, the ranks use NCCL even if there are fewer GPUs than ranks, which
    tests correctness but not speed. An exception, a crash, a hang or `timeout` seconds raise
    `RankError`. With `referee=False` the run is faster, but it has no trace, and a hang lasts until
    the time limit.
    """
    if not isinstance(ranks, int) or not 1 <= ranks <= MAX_RANKS:
        raise InputError(f"ranks must be a whole number from 1 to {MAX_RANKS}, not {ranks!r}.")
    limit, device_request = wall_clock(timeout), DeviceRequest.of(backend, share_gpu)
    if device_request.backend != "gloo" and slurm.on_login_node() and any(slurm.node_gpus()):
        raise InputError(
            "launch runs on this machine, and the allocation's GPUs are on another: use %%torchrun "
            "or shardlab.ranks.torchrun, start Python under srun, or pass backend='gloo'."
        )
    mode = Mode.LAUNCH if referee else Mode.LAUNCH_NO_REFEREE
    packed = pack_call(fn, args)
    request = LaunchRequest(packed, ranks, announce(choose(ranks, device_request)), mode)
    environment = rank_environment(request.backend, ranks, share_gpu=device_request.share_gpu)
    with warm_fork_server() as fork_server:
        return unpickled(fork(request, fork_server, environment, limit))


def must_spawn(backend: str) -> bool:
    """Return whether ranks need a new interpreter. CUDA and macOS do not survive a fork."""
    if (asked := os.environ.get("SHARDLAB_START")) in ("spawn", "fork"):
        return asked == "spawn"
    return backend == "nccl" or sys.platform == "darwin"


def fork(
    request: LaunchRequest,
    fork_server: ForkServer,
    environment: dict[str, str],
    limit: Limit,
    on_output: OnOutput | None = None,
    preload: Sequence[str] = ALWAYS_PRELOADED,
) -> Run:
    """Run a request on this node, after importing `preload`. The results are still pickled."""
    size = str(request.ranks)
    environment = environment | {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    processes = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(request.ranks)]
    with (
        fork_server.run_folder() as folder,
        closing(Listener(request, fork_server, folder, on_output)) as listener,
    ):
        if must_spawn(request.backend):
            command = [sys.executable, "-P", "-m", RANK_MODULE, str(folder)]
            fork_server.start(folder, processes, environment, command)
        else:
            used = [name for name in PRELOAD_IF_USED if name in sys.modules]
            fork_server.start(folder, processes, environment, preload=[*preload, *used])
        return supervise(listener, limit)
