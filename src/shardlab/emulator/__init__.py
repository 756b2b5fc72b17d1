"""Run rank code with shapes but no values, and predict its time and memory on a cluster.

`roles` picks the ranks to run. In each rank's process, `cuda` and `groups` replace the GPU and
NCCL, `operators` computes only shapes, and `program_recorder` records a `program`. Back in the
caller, `replay` assigns times to the programs from the cost model, and `outcome` builds the report.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from shardlab.emulator import roles
from shardlab.emulator.outcome import Emulation, build_emulation
from shardlab.errors import InputError
from shardlab.hardware import GPUS, Cluster
from shardlab.ranks import forked
from shardlab.ranks.devices import rank_environment
from shardlab.ranks.fork_client import warm_fork_server
from shardlab.ranks.limits import wall_clock
from shardlab.ranks.outcome import unpickled
from shardlab.ranks.output import Output
from shardlab.ranks.packing import pack_call
from shardlab.ranks.request import LaunchRequest, Mode

__all__ = ["Emulation", "emulate", "emulate_here", "parse_cluster"]

MAX_GPUS = 2**15
SCRIPT_STEPS = 4  # DDP rebuilds its buckets in the second step, and the last step is timed
_GRACE_SECONDS = 30  # extra time before a rank that ignores the time limit is killed
# Each rank patches torch's checkpoint functions, and would otherwise import them itself.
_PRELOAD = (*forked.ALWAYS_PRELOADED, __name__, "torch.distributed.checkpoint")


def parse_cluster(text: str) -> Cluster:
    """Parse a GPU type and a count, such as "h100:1024"."""
    kind, _, count = text.strip().partition(":")
    if kind.lower() not in GPUS or not count.isdecimal() or not 1 <= int(count) <= MAX_GPUS:
        raise InputError(
            f"a cluster is a GPU and a number up to {MAX_GPUS:,}, such as h100:1024, not "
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

    `fn` gets its device from `shardlab.init()`, and marks the code to time with `span("step")`.
    With `steps`, it is stopped at that optimizer step, and the last step is timed. An exception, a
    hang or an out-of-memory error on the cluster raises `RankError`.

    The emulator runs rank 0 and the ranks that point-to-point messages connect it to, and assumes
    that the other ranks do the same work. It tests that on the last rank, unless `uniform=True`.
    `also` lists more ranks to run, for when you know that their work differs.
    """
    if not isinstance(also, Iterable):
        raise InputError(f"also is a list of ranks, such as also=[5], not {also!r}.")
    cluster, also = parse_cluster(cluster) if isinstance(cluster, str) else cluster, list(also)
    if not isinstance(cluster, Cluster):
        raise InputError(f'cluster is a Cluster.of("h100", 64), or "h100:64", not {cluster!r}.')
    if cluster.gpus > MAX_GPUS:
        raise InputError(f"The emulator takes up to {MAX_GPUS:,} GPUs. For more, use the planner.")
    if steps is not None and steps < 2:
        raise InputError(f"A step is timed from the one before it: give 2 or more, not {steps}.")
    if invalid := [rank for rank in also if rank not in range(cluster.gpus)]:
        raise InputError(f"The ranks are 0 to {cluster.gpus - 1}, so {invalid[0]!r} cannot be run.")
    wall_clock(timeout)  # validates it
    arguments = pack_call(fn, args), cluster, steps, timeout, also, uniform
    request = LaunchRequest(pack_call(roles.run_sample, arguments), 1, "gloo", Mode.CALL)
    preload = [*_PRELOAD, *(name for name in ("shardlab.train",) if name in sys.modules)]
    limit = wall_clock(timeout and timeout + _GRACE_SECONDS)
    with warm_fork_server() as fork_server:
        run = forked.fork(request, fork_server, rank_environment("gloo", 1), limit, preload=preload)
    (sample,) = unpickled(run).results
    if isinstance(sample, InputError):
        raise sample
    output = Output(lambda rank, line: print(f"[emulated rank {rank}] {line}"))
    for rank in sample.peer_groups[0] if sample.peer_groups else sample.programs:
        output.feed(rank, sample.programs[rank].output)
    output.flush()
    return build_emulation(sample, cluster, timeout)


def emulate_here(fn: Callable[..., Any], *args: Any, cluster: Cluster) -> Emulation:
    """Like `emulate(..., uniform=True)`, but forks this process, as code in a sandbox must.

    The process must never have run autograd or created a process group. The ranks' output is
    dropped.
    """
    sample = roles.run_sample(pack_call(fn, args), cluster, None, None, [], True)
    if isinstance(sample, InputError):
        raise sample
    return build_emulation(sample, cluster, None)
