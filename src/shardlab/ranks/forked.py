"""`launch`: ranks forked from a process that has torch imported already."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from shardlab.errors import InputError
from shardlab.ranks import slurm
from shardlab.ranks.devices import DeviceRequest, announced, choose, rank_environment
from shardlab.ranks.limits import Limit, wall_clock
from shardlab.ranks.outcome import Run, unpickled
from shardlab.ranks.output import OnOutput
from shardlab.ranks.packing import pack_call
from shardlab.ranks.request import LaunchRequest, Mode
from shardlab.ranks.starter import ForkServer, warm_fork_server
from shardlab.ranks.supervisor import Supervisor

MAX_RANKS = 64
RANK_MODULE = "shardlab.ranks.rank"
# Every optimizer imports torch._dynamo, which takes longer than torch itself.
ALWAYS_WARM = (RANK_MODULE, "torch._dynamo")
WARM_IF_USED = (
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
    """Run `fn(*args)` on each of `ranks` processes, with the default group ready.

    The ranks use NCCL if each can have a GPU, and otherwise gloo on the CPU; `backend` overrules
    that. With `share_gpu` they use NCCL on however few GPUs there are, which shows correctness
    and not speed. An exception, a crash, a hang or `timeout` seconds raise `RankError`. Without
    the `referee` a run is faster, but has no trace, and a hang lasts until the time limit.
    """
    if not isinstance(ranks, int) or not 1 <= ranks <= MAX_RANKS:
        raise InputError(f"ranks must be a whole number from 1 to {MAX_RANKS}, not {ranks!r}.")
    limit, device_request = wall_clock(timeout), DeviceRequest.of(backend, share_gpu)
    if device_request.backend != "gloo" and slurm.on_login_node() and any(slurm.node_cards()):
        raise InputError(
            "launch runs on this machine, and the allocation's GPUs are on another: use %%torchrun "
            "or shardlab.ranks.torchrun, start Python under srun, or pass backend='gloo'."
        )
    mode = Mode.LAUNCH if referee else Mode.LAUNCH_NO_REFEREE
    job = LaunchRequest(pack_call(fn, args), ranks, announced(choose(ranks, device_request)), mode)
    environment = rank_environment(job.backend, ranks, share_gpu=device_request.share_gpu)
    with warm_fork_server() as fork_server:
        return unpickled(fork(job, fork_server, environment, limit))


def must_spawn(backend: str) -> bool:
    """CUDA and macOS's frameworks do not survive a fork, once any import has touched them."""
    if (asked := os.environ.get("SHARDLAB_START")) in ("spawn", "fork"):
        return asked == "spawn"
    return backend == "nccl" or sys.platform == "darwin"


def fork(
    job: LaunchRequest,
    fork_server: ForkServer,
    environment: dict[str, str],
    limit: Limit,
    on_output: OnOutput | None = None,
    preload: Sequence[str] = ALWAYS_WARM,
) -> Run:
    """Run a job on this node. Its results are left in bytes."""
    size = str(job.ranks)
    environment = environment | {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    processes = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(job.ranks)]
    with (
        fork_server.run_folder() as folder,
        Supervisor(job, fork_server, folder, on_output) as supervisor,
    ):
        if must_spawn(job.backend):
            command = [sys.executable, "-P", "-m", RANK_MODULE, str(folder)]
            fork_server.start(folder, processes, environment, command)
        else:
            used = [name for name in WARM_IF_USED if name in sys.modules]
            fork_server.start(folder, processes, environment, preload=[*preload, *used])
        return supervisor.watch(limit)
