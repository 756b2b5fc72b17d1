"""Running rank code with shapes and no values, and replaying it on a cluster that is not there.

`roles` picks the ranks to run. In each one's process (`rank`), `gpu` and `groups` stand in for the
device and for NCCL, `operators` runs torch by shapes, and the `tape` writes down a `program`.
Back in the caller, `replay` puts the hardware's times to those, and `outcome` reports.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from shardlab.emulator import roles
from shardlab.emulator.outcome import Emulation, conclude
from shardlab.errors import InputError
from shardlab.hardware import GPUS, Cluster
from shardlab.ranks import forked
from shardlab.ranks.devices import rank_environment
from shardlab.ranks.limits import wall_clock
from shardlab.ranks.outcome import unpickled
from shardlab.ranks.output import Output
from shardlab.ranks.packing import pack_call
from shardlab.ranks.request import LaunchRequest, Mode
from shardlab.ranks.starter import warm_fork_server

__all__ = ["Emulation", "emulate", "emulate_here", "parse_cluster"]

MOST_GPUS = 2**15
STEPS_OF_A_SCRIPT = 4  # DDP arranges its buckets in the second, and the last is timed
_GRACE = 30  # seconds past the time limit, for a rank that does not stop when it is told to
# Each rank replaces the savers of the last two, and would otherwise import them for itself.
_WARM = (*forked.ALWAYS_WARM, __name__, "torch.distributed.checkpoint", "safetensors.torch")


def parse_cluster(text: str) -> Cluster:
    """From "h100:1024"."""
    kind, _, count = text.strip().partition(":")
    if kind.lower() not in GPUS or not count.isdecimal() or not 1 <= int(count) <= MOST_GPUS:
        raise InputError(
            f"a cluster is a GPU and a number up to {MOST_GPUS:,}, such as h100:1024, not "
            f"{text!r}. The GPUs are {', '.join(GPUS)}."
        )
    return Cluster.of(kind, int(count))


def emulate(
    fn: Callable[..., Any],
    *args: Any,
    cluster: Cluster | str,
    steps: int | None = None,
    also: Iterable[int] = (),
    uniform: bool = False,
    timeout: float | None = 300,
) -> Emulation:
    """Predict what `fn(*args)` would do on every GPU of `cluster`. It needs no GPU.

    `fn` gets its device from `shardlab.init()`, and marks what is to be timed with `span("step")`.
    With `steps`, it is stopped at that step of its optimizer, and the last one is timed. `also`
    names ranks that are known to differ from the rest. `uniform` promises that ranks differ only
    along their messages, which saves running one more. Whatever would fail on the cluster, by an
    exception, a hang or a lack of memory, raises `RankError`.
    """
    if not isinstance(also, Iterable):
        raise InputError(f"also is a list of ranks, such as also=[5], not {also!r}.")
    cluster, also = parse_cluster(cluster) if isinstance(cluster, str) else cluster, list(also)
    if not isinstance(cluster, Cluster):
        raise InputError(f'cluster is a Cluster.of("h100", 64), or "h100:64", not {cluster!r}.')
    if cluster.gpus > MOST_GPUS:
        raise InputError(f"The emulator takes up to {MOST_GPUS:,} GPUs. For more, use the planner.")
    if steps is not None and steps < 2:
        raise InputError(f"A step is timed from the one before it: give 2 or more, not {steps}.")
    if strays := [rank for rank in also if rank not in range(cluster.gpus)]:
        raise InputError(f"The ranks are 0 to {cluster.gpus - 1}, so {strays[0]!r} cannot be run.")
    wall_clock(timeout)  # refuses a bad one
    order = pack_call(fn, args), cluster, steps, timeout, also, uniform
    job = LaunchRequest(pack_call(roles.direct, order), 1, "gloo", Mode.CALL)
    warm = [*_WARM, *(name for name in ("shardlab.train",) if name in sys.modules)]
    limit = wall_clock(timeout and timeout + _GRACE)
    with warm_fork_server() as fork_server:
        run = forked.fork(job, fork_server, rank_environment("gloo", 1), limit, preload=warm)
    (cast,) = unpickled(run).results
    if isinstance(cast, InputError):
        raise cast
    output = Output(lambda rank, line: print(f"[emulated rank {rank}] {line}"))
    for rank in cast.crews[0] if cast.crews else cast.programs:
        output.feed(rank, cast.programs[rank].output)
    output.flush()
    return conclude(cast, cluster, timeout)


def emulate_here(fn: Callable[..., Any], *args: Any, cluster: Cluster) -> Emulation:
    """As `emulate(..., uniform=True)`, by forking this very process, as a sandbox must.

    The process must never have run autograd or joined a group. What the ranks print is dropped.
    """
    cast = roles.direct(pack_call(fn, args), cluster, None, None, [], True)
    if isinstance(cast, InputError):
        raise cast
    return conclude(cast, cluster, None)
