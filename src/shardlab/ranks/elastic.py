"""Ranks started by the real torchrun, on one node or as this node's share of many."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, Self

from shardlab.errors import InputError
from shardlab.ranks import gpu_probe, slurm
from shardlab.ranks.devices import DeviceRequest, announced, choose, gpus, rank_environment
from shardlab.ranks.forked import MAX_RANKS, RANK_MODULE
from shardlab.ranks.limits import wall_clock
from shardlab.ranks.outcome import Run, unpickled
from shardlab.ranks.output import OnOutput
from shardlab.ranks.packing import pack_call
from shardlab.ranks.request import LaunchRequest, Mode
from shardlab.ranks.starter import warm_fork_server
from shardlab.ranks.supervisor import Supervisor

OWN_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # goes with `private_meeting`
_COUNTED: dict[str, Callable[[], int]] = {
    "gpu": gpus,
    "cpu": lambda: os.cpu_count() or 1,
    "auto": lambda: gpus() or os.cpu_count() or 1,
}


@dataclass(frozen=True)
class Flags:
    """torchrun's flags, with the size of the job as torchrun reads it from them."""

    words: tuple[str, ...]
    nodes: int
    per_node: str  # a number, or a word such as "gpu", which each node counts for itself

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        from torch.distributed.run import get_args_parser

        parser = get_args_parser()
        parser.error = _refuse  # type: ignore[method-assign]
        options = parser.parse_args([*words, "-m", RANK_MODULE])
        if options.training_script != RANK_MODULE:
            _refuse(f"{options.training_script!r} is neither a flag nor a flag's value")
        if options.nproc_per_node not in _COUNTED:
            _as_ranks(options.nproc_per_node)
        nodes = options.nnodes.split(":")
        if not all(part.isdecimal() and int(part) for part in nodes):
            _refuse(f"--nnodes must be a number above 0, not {options.nnodes}")
        return cls(tuple(words), int(nodes[-1]), options.nproc_per_node)

    def given(self, *names: str) -> bool:
        return any(word.replace("_", "-").partition("=")[0] in names for word in self.words)

    def ranks_here(self) -> int:
        if self.per_node == "gpu" and not gpus():
            problem = (
                gpu_probe.here().problem or "Give a number of ranks, which can run on the CPU."
            )
            raise InputError(f"--nproc-per-node gpu finds no GPU that torch can use. {problem}")
        count = _COUNTED[self.per_node]() if self.per_node in _COUNTED else self.per_node
        return _as_ranks(str(count))

    def for_ranks(self, ranks: int, allocated: int) -> Self:
        """With the sizes that were left out, so that `ranks` spread over the `allocated` nodes."""
        flags = self
        if allocated > 1 and not flags.given("--nnodes"):
            flags = replace(flags, words=(*flags.words, f"--nnodes={allocated}"), nodes=allocated)
        if not flags.given("--nproc-per-node"):
            share = str(ranks // flags.nodes or 1)
            words = (*flags.words, f"--nproc-per-node={share}")
            flags = replace(flags, words=words, per_node=share)
        # A word such as "gpu" is counted later, by each node for itself.
        if flags.per_node not in _COUNTED:
            flags.require_total(ranks)
        return flags

    def require_total(self, ranks: int) -> None:
        nodes, each = self.nodes, self.ranks_here()
        if nodes * each != ranks:
            raise InputError(
                f"This needs {ranks} ranks, but {nodes} nodes of {each} make {nodes * each}: "
                "change --nnodes or the layout."
            )


@dataclass(frozen=True)
class Order:
    """All that a node needs to run its share of a job."""

    packed: bytes
    flags: Flags
    ranks: int | None  # of all nodes, where the caller needs that many
    device_request: DeviceRequest
    mode: Mode
    timeout: float | None


def _as_ranks(count: str) -> int:
    if not count.isdecimal() or not 1 <= int(count) <= MAX_RANKS:
        _refuse(f"--nproc-per-node must come to a number from 1 to {MAX_RANKS}, not {count}")
    return int(count)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"torchrun: {message}. `torchrun --help` lists its flags.")


def torchrun(
    fn: Callable[..., Any],
    *args: Any,
    ranks: int | None = None,
    flags: Sequence[str] = (),
    referee: bool = False,
    timeout: float | None = None,
    on_output: OnOutput | None = None,
    backend: str | None = None,
    share_gpu: bool = False,
    memory: bool = True,
) -> Run:
    """Run `fn(*args)` under torchrun with its own `flags`. `fn` joins the group itself.

    `ranks`, if given, counts those of all nodes. The results are those of the ranks that this
    call started: this node's, or under Slurm every node's. Without `memory` the referee
    measures none, and then costs an operator nothing.
    """
    parsed, device_request = Flags.parse(flags), DeviceRequest.of(backend, share_gpu)
    can_meet = parsed.given("--rdzv-endpoint", "--master-addr")
    # In a Slurm allocation, unless the flags name a meeting place, we start the other nodes too.
    allocated = 0 if can_meet or parsed.given("--standalone") else slurm.nodes()
    if ranks:
        parsed = parsed.for_ranks(ranks, allocated)
    if parsed.nodes > 1:
        mode = Mode.CALL_MULTI_NODE
    elif referee:
        mode = Mode.CALL_WITH_REFEREE if memory else Mode.CALL_WITH_REFEREE_NO_MEMORY
    else:
        mode = Mode.CALL
    order = Order(pack_call(fn, args), parsed, ranks, device_request, mode, timeout)
    if (allocated and parsed.given("--nnodes")) or (slurm.on_login_node() and not can_meet):
        return unpickled(slurm.run_on_nodes(parsed.nodes, order, on_output))
    if parsed.nodes > 1 and not can_meet:
        raise InputError(
            "Several nodes need a place to meet: give --rdzv-backend c10d --rdzv-endpoint "
            "HOST:PORT on each, or run this inside a Slurm allocation."
        )
    return unpickled(run_share(order, on_output))


def private_meeting(folder: Path) -> dict[str, str]:
    """Options for one node. torchrun's own store listens on every interface, even if standalone."""
    return {
        "rdzv_backend": "c10d",
        "rdzv_conf": "store_type=file",
        "rdzv_endpoint": str(folder / "rendezvous"),
        "local_addr": "127.0.0.1",
    }


def run_share(
    order: Order, on_output: OnOutput | None, say: Callable[[str], object] = print
) -> Run:
    """Run this node's share of a job. Its results are left in bytes."""
    flags, device_request = order.flags, order.device_request
    if order.ranks:
        flags.require_total(order.ranks)
    ranks, one_node, limit = flags.ranks_here(), flags.nodes == 1, wall_clock(order.timeout)
    backend = announced(choose(ranks, device_request), say) if one_node else device_request.backend
    job = LaunchRequest(order.packed, ranks, backend or "", order.mode)
    environment = rank_environment(backend, ranks, one_node, device_request.share_gpu)
    environment["PYTHONSAFEPATH"] = "1"
    with (
        warm_fork_server() as fork_server,
        fork_server.run_folder() as folder,
        Supervisor(job, fork_server, folder, on_output) as supervisor,
    ):
        # Our count goes last, and so wins: torchrun's count of "gpu" would include unusable GPUs.
        words = [f"--log-dir={folder}", *flags.words, f"--nproc-per-node={ranks}"]
        if one_node:
            words = [word for word in words if word != "--standalone"]
            words += [f"--{name}={value}" for name, value in private_meeting(folder).items()]
            environment |= OWN_STORE
        command = [sys.executable, "-m", "torch.distributed.run", *words, "-m", RANK_MODULE]
        fork_server.start(folder, [{}], environment, [*command, str(folder)])
        run = supervisor.watch(limit)
        supervisor.dismiss(60 if one_node else 600)  # torchrun waits for the other nodes
        return run
