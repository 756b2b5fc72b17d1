"""Choosing between NCCL on GPUs and gloo on the CPU, and joining the default group."""

import itertools
import json
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from shardlab.errors import InputError
from shardlab.ranks import gpu_probe, slurm
from shardlab.ranks.starter import python_environment
from shardlab.torch_private import world_backend

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# NCCL refuses two ranks with one GPU on one host. So ranks that share a GPU each claim a host of
# their own, by NCCL_HOSTID, and talk through sockets as ranks on different machines would.
_OWN_HOST = "shardlab-rank-"
_ONLY_SOCKETS = {
    "NCCL_NET": "Socket",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
}
# Numbers each join, since the store keeps its keys when the default group is made again.
_joins = itertools.count()
join_instead: Callable[[], torch.device] | None = None  # set on an emulated rank


def gpus() -> int:
    """The GPUs that NCCL can use here."""
    return len(gpu_probe.here().usable)


def usable_gpus() -> list[int]:
    """The usable GPUs' device numbers. Says what is wrong with any other GPU of this machine."""
    usable, problem = gpu_probe.here()
    if problem:
        print(problem)
    return list(usable)


def pick_ranks(otherwise: int = 2, *, fits: Callable[[int], bool] = lambda ranks: True) -> int:
    """One rank for each GPU where there are several, and `otherwise` ranks where not.

    `fits` says whether the work can be cut among that many ranks. GPUs beyond that stay idle.
    """
    count = len(slurm.node_cards().usable) if slurm.on_login_node() else gpus()
    ranks = next((ranks for ranks in range(count, 1, -1) if fits(ranks)), None)
    if ranks is None:
        return otherwise
    reason = "" if ranks == count else ", the most that fit this cell's sizes"
    print(f"Taking {ranks} of the {count} GPUs{reason}.")
    return ranks


@dataclass(frozen=True)
class DeviceRequest:
    """Where the user wants the ranks: as a flag or an argument says, or else as the environment."""

    backend: str | None = None
    share_gpu: bool = False

    @classmethod
    def of(cls, backend: str | None = None, share_gpu: bool = False) -> Self:
        if backend == "gloo" and share_gpu:
            raise InputError("The ranks cannot both run on the CPU and share a GPU: ask for one.")
        if not backend and not share_gpu:
            hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
            backend = os.environ.get("SHARDLAB_BACKEND") or ("gloo" if hidden else None)
        if backend not in (None, "gloo", "nccl"):
            raise InputError(f"Unknown backend {backend!r}: use 'gloo', 'nccl', or leave it out.")
        share_gpu = share_gpu or os.environ.get("SHARDLAB_SHARE_GPU") == "1"
        return cls(backend, share_gpu and backend != "gloo")

    @property
    def demands_gpus(self) -> bool:
        """Being given GPUs by Slurm counts as asking for them."""
        return self.backend == "nccl" or self.share_gpu or slurm.gave_gpus()


class Choice(NamedTuple):
    backend: str
    notice: str = ""  # what the user must be told


def choose(local_ranks: int, device_request: DeviceRequest) -> Choice:
    """The backend for that many ranks on this machine."""
    if device_request.backend == "gloo":
        return Choice("gloo")
    usable, problem = gpu_probe.here()
    count = len(usable)
    if count >= local_ranks:
        return Choice("nccl", problem)
    if count and device_request.share_gpu:
        return Choice(
            "nccl",
            f"{local_ranks} ranks share {count} GPU{'s' * (count > 1)} over NCCL. They take turns, "
            f"so this shows correctness and not speed. {problem}".strip(),
        )
    need = (
        "1 rank needs a GPU" if local_ranks == 1 else f"{local_ranks} ranks need {local_ranks} GPUs"
    )
    shortage = f"{problem} {need} and torch can use {count}".strip()
    share = "--share-gpu (share_gpu=True in Python)"
    if device_request.demands_gpus:
        asked = device_request.backend == "nccl" or device_request.share_gpu
        where = "" if asked else " of those that Slurm gave this job"
        fixes = f"use fewer ranks, or {share}, or " if count else "use "
        raise InputError(f"{shortage}{where}: {fixes}--cpu (backend='gloo').")
    if count:
        return Choice(
            "gloo", f"{shortage}, so they run on the CPU, over gloo. To use NCCL, add {share}."
        )
    return Choice("gloo", problem and f"{problem} Until then, ranks run on the CPU, over gloo.")


def announced(choice: Choice, say: Callable[[str], object] = print) -> str:
    if choice.notice:
        say(choice.notice)
    return choice.backend


def choose_backend(local_ranks: int, wanted: str | None = None, quiet: bool = False) -> str:
    """As `choose`, saying so when GPUs go unused."""
    choice = choose(local_ranks, DeviceRequest.of(wanted))
    return choice.backend if quiet else announced(choice)


def rank_environment(
    backend: str | None, local_ranks: int, one_node: bool = True, share_gpu: bool = False
) -> dict[str, str]:
    """On one node, the launcher has chosen `backend`. On several, the ranks do, in `init`."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    environment = python_environment() | {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // local_ranks)),
        "SHARDLAB_BACKEND": backend or "",
        "SHARDLAB_SHARE_GPU": str(int(share_gpu)),
    }
    if backend == "gloo":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    # By default gloo and NCCL listen on the address of the host's name.
    if one_node:
        environment |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
        environment["SHARDLAB_ANNOUNCED"] = "1"
    return environment


def init() -> torch.device:
    """Join the default group, unless this rank already has, and return the rank's device."""
    if join_instead:
        return join_instead()
    if dist.is_initialized():
        on_gpu = "nccl" in dist.get_backend()
        return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    if "RANK" not in os.environ:
        raise InputError(
            "shardlab.init() runs on a rank: call it in a %%torchrun cell, in a function given to "
            "shardlab.launch, or in a script started by torchrun."
        )
    return join(DeviceRequest.of())


def join(device_request: DeviceRequest) -> torch.device:
    """Make the default group. A process that no launcher started is a world of one."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    options: dict[str, Any] = {"rank": rank, "world_size": ranks}
    if local_ranks < ranks:
        store = next(dist.rendezvous("env://"))[0]
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        options["store"] = store = dist.PrefixStore(f"shardlab/{attempt}/{next(_joins)}", store)
        choice, speaks = _agree(store, rank, ranks, local_ranks, device_request), local_rank == 0
    else:
        for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
            os.environ.setdefault(variable, LOOPBACK)
        if "RANK" not in os.environ:
            options["store"] = dist.HashStore()
        choice = choose(local_ranks, device_request)
        speaks = local_rank == 0 and "SHARDLAB_ANNOUNCED" not in os.environ
    if speaks:
        announced(choice)
    if choice.backend == "gloo":
        dist.init_process_group("gloo", **options)
        return torch.device("cpu")

    usable = gpu_probe.here().usable
    device = torch.device("cuda", usable[local_rank % len(usable)])
    if len(usable) < local_ranks:
        os.environ.update(_ONLY_SOCKETS, NCCL_HOSTID=f"{_OWN_HOST}{rank}")
    # With `device_id`, a plain send waits its turn behind a group's other calls, and torch warns of
    # that on every rank. One queue is the rule that the course teaches and the referee checks.
    os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0")
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device, **options)
    # torch 2.11 knows the ranks of a process's first default group only, and crashes when a
    # DeviceMesh splits a later one.
    world_backend(device).options.global_ranks_in_group = list(range(ranks))
    return device


def shares_a_gpu() -> bool:
    """On a rank: whether it takes turns on its GPU with others."""
    return os.environ.get("NCCL_HOSTID", "").startswith(_OWN_HOST)


def _agree(
    store: dist.Store, rank: int, ranks: int, local_ranks: int, device_request: DeviceRequest
) -> Choice:
    """One backend for all nodes, or one error on all. Nodes that differed would wait for ever."""
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    try:
        backend, notice = choose(local_ranks, device_request)
    except InputError as error:
        backend, notice = "", str(error)
    insists = backend == "nccl" and device_request.demands_gpus
    store.set(f"choice/{rank}", json.dumps([node, backend, notice, insists]))
    votes = [json.loads(vote) for vote in store.multi_get([f"choice/{r}" for r in range(ranks)])]
    for name, their_backend, their_notice, _ in votes:
        if not their_backend:
            raise InputError(f"On node {name}: {their_notice}")
    on_cpu = next((name for name, their_backend, *_ in votes if their_backend == "gloo"), None)
    if on_cpu and any(insisting for *_, insisting in votes):
        raise InputError(
            f"Node {on_cpu} would use the CPU and others their GPUs: give every node a GPU for "
            "each of its ranks, or use --cpu on all."
        )
    if on_cpu and backend == "nccl":
        backend, notice = (
            "gloo",
            f"Node {on_cpu} cannot use GPUs, so all run on the CPU, over gloo.",
        )
    return Choice(backend, notice and f"On node {node}: {notice}")
