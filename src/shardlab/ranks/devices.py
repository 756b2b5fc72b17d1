"""Choose between NCCL on GPUs and gloo on the CPU, and create the default process group."""

import itertools
import json
import os
import socket
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from shardlab.errors import InputError
from shardlab.ranks import gpu_probe, slurm
from shardlab.ranks.fork_client import python_environment
from shardlab.torch_private import world_backend

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# By default gloo and NCCL listen on the address of the host's name.
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}

# NCCL refuses two ranks with one GPU on one host. So ranks that share a GPU each claim a host of
# their own, by NCCL_HOSTID, and talk through sockets as ranks on different machines would.
_FAKE_HOST_PREFIX = "shardlab-rank-"
_ONLY_SOCKETS = {
    "NCCL_NET": "Socket",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
}
# Gives each default group its own key prefix, because the store keeps the keys of earlier ones.
_group_counter = itertools.count()
init_override: Callable[[], torch.device] | None = None  # set on an emulated rank


def gpus() -> int:
    """Return the number of GPUs that NCCL can use on this machine."""
    return len(gpu_probe.probe().usable)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def usable_gpus() -> list[int]:
    """Return the indices of the GPUs that torch can use, and print why it cannot use others."""
    usable, problem = gpu_probe.probe()
    if problem:
        print(problem)
    return list(usable)


def pick_ranks(otherwise: int = 2, *, fits: Callable[[int], bool] = lambda ranks: True) -> int:
    """Return a number of ranks: one per GPU if there are several GPUs, else `otherwise`.

    `fits(n)` says whether the work can be split across `n` ranks. The result is the largest number
    that fits, so some GPUs may stay idle.
    """
    count = len(slurm.node_gpus().usable) if slurm.on_login_node() else gpus()
    ranks = next((ranks for ranks in range(count, 1, -1) if fits(ranks)), None)
    if ranks is None:
        return otherwise
    reason = "" if ranks == count else ", the most that fit this cell's sizes"
    print(f"Taking {ranks} of the {count} GPUs{reason}.")
    return ranks


@dataclass(frozen=True)
class DeviceRequest:
    """The backend that the user asked for, by an argument or an environment variable."""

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
        """Whether falling back to the CPU is an error. A Slurm job with GPUs must use them."""
        return self.backend == "nccl" or self.share_gpu or slurm.gave_gpus()


class BackendChoice(NamedTuple):
    backend: str
    notice: str = ""  # a message to print for the user


def choose(local_ranks: int, device_request: DeviceRequest) -> BackendChoice:
    """Choose the backend for `local_ranks` ranks on this machine, or raise `InputError`."""
    if device_request.backend == "gloo":
        return BackendChoice("gloo")
    usable, problem = gpu_probe.probe()
    count = len(usable)
    if count >= local_ranks:
        return BackendChoice("nccl", problem)
    if count and device_request.share_gpu:
        sharing = f"{local_ranks} ranks share {count} GPU{'s' * (count > 1)} over NCCL"
        notice = f"{sharing}. They take turns, so this shows correctness and not speed. {problem}"
        return BackendChoice("nccl", notice.strip())
    need = "rank needs a GPU" if local_ranks == 1 else f"ranks need {local_ranks} GPUs"
    shortage = f"{problem} {local_ranks} {need} and torch can use {count}".strip()
    share = "--share-gpu (share_gpu=True in Python)"
    if device_request.demands_gpus:
        asked = device_request.backend == "nccl" or device_request.share_gpu
        where = "" if asked else " of those that Slurm gave this job"
        fixes = f"use fewer ranks, or {share}, or " if count else "use "
        raise InputError(f"{shortage}{where}: {fixes}--cpu (backend='gloo').")
    if count:
        notice = f"{shortage}, so they run on the CPU, over gloo. To use NCCL, add {share}."
    else:
        notice = problem and f"{problem} Until then, ranks run on the CPU, over gloo."
    return BackendChoice("gloo", notice)


def announce(choice: BackendChoice, notify: Callable[[str], object] = print) -> str:
    """Print the choice's notice, if it has one, and return its backend."""
    if choice.notice:
        notify(choice.notice)
    return choice.backend


def rank_environment(
    backend: str | None, local_ranks: int, one_node: bool = True, share_gpu: bool = False
) -> dict[str, str]:
    """Return the environment variables for the ranks.

    On one node the launcher has chosen `backend`. On several, the ranks choose it in `init`.
    """
    cores = usable_cores()
    environment = python_environment() | {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // local_ranks)),
        "SHARDLAB_BACKEND": backend or "",
        "SHARDLAB_SHARE_GPU": str(int(share_gpu)),
    }
    if backend == "gloo":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    if one_node:
        environment |= ON_LOOPBACK | {"SHARDLAB_ANNOUNCED": "1"}
    return environment


def init() -> torch.device:
    """On a rank: create the default process group if necessary, and return the rank's device."""
    if init_override:
        return init_override()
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
    """Create the default process group. Without a launcher, the world size is 1."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    options: dict[str, Any] = {"rank": rank, "world_size": ranks}
    if local_ranks < ranks:
        shared_store = next(dist.rendezvous("env://"))[0]
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"shardlab/{attempt}/{next(_group_counter)}", shared_store)
        options["store"] = store
        choice = agree_on_backend(store, rank, ranks, local_ranks, device_request)
        is_printer = local_rank == 0
    else:
        for variable, interface in ON_LOOPBACK.items():
            os.environ.setdefault(variable, interface)
        if "RANK" not in os.environ:
            options["store"] = dist.HashStore()
        choice = choose(local_ranks, device_request)
        is_printer = local_rank == 0 and "SHARDLAB_ANNOUNCED" not in os.environ
    if is_printer:
        announce(choice)
    if choice.backend == "gloo":
        dist.init_process_group("gloo", **options)
        return torch.device("cpu")

    usable = gpu_probe.probe().usable
    device = torch.device("cuda", usable[local_rank % len(usable)])
    if len(usable) < local_ranks:
        os.environ.update(_ONLY_SOCKETS, NCCL_HOSTID=f"{_FAKE_HOST_PREFIX}{rank}")
    # With `device_id`, a plain send waits its turn behind a group's other calls, and torch warns of
    # that on every rank. One queue is the rule that the course teaches and the referee checks.
    os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0")
    # torch warns of this if a rank's first backward pass begins with a matmul, as in a pipeline.
    # It then sets the context on autograd's thread itself, so the user has nothing to fix.
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA")
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device, **options)
    # torch 2.11 knows the ranks of a process's first default group only, and crashes when a
    # DeviceMesh splits a later one.
    world_backend(device).options.global_ranks_in_group = list(range(ranks))
    return device


def shares_a_gpu() -> bool:
    """On a rank: return whether other ranks use the same GPU."""
    return os.environ.get("NCCL_HOSTID", "").startswith(_FAKE_HOST_PREFIX)


def agree_on_backend(
    store: dist.Store, rank: int, ranks: int, local_ranks: int, device_request: DeviceRequest
) -> BackendChoice:
    """Give all nodes the same backend or the same error. With two backends they would hang."""
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    try:
        backend, notice = choose(local_ranks, device_request)
    except InputError as error:
        backend, notice = "", str(error)
    requires_gpu = backend == "nccl" and device_request.demands_gpus
    store.set(f"choice/{rank}", json.dumps([node, backend, notice, requires_gpu]))
    votes = [json.loads(vote) for vote in store.multi_get([f"choice/{r}" for r in range(ranks)])]
    for name, their_backend, their_notice, _ in votes:
        if not their_backend:
            raise InputError(f"On node {name}: {their_notice}")
    on_cpu = next((name for name, their_backend, *_ in votes if their_backend == "gloo"), None)
    if on_cpu and any(required for *_, required in votes):
        raise InputError(
            f"Node {on_cpu} would use the CPU and others their GPUs: give every node a GPU for "
            "each of its ranks, or use --cpu on all."
        )
    if on_cpu and backend == "nccl":
        backend = "gloo"
        notice = f"Node {on_cpu} cannot use GPUs, so all run on the CPU, over gloo."
    return BackendChoice(backend, notice and f"On node {node}: {notice}")
