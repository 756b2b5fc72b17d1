"""An emulated rank's process groups. They have a rank and a size, but no peer processes."""

import inspect
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from shardlab.emulator.calls import Calls
from shardlab.emulator.tensors import DEVICE, NAME
from shardlab.ranks import devices
from shardlab.ranks.fake_cuda import NCCL_ONLY_ARGUMENTS
from shardlab.torch_private import NEW_GROUP, fake_backend
from shardlab.trace.patching import around


def install(calls: Calls, rank: int, ranks: int) -> None:
    """Make the default group. The rank's own `init_process_group` then finds it ready."""
    dist.Backend.register_backend(NAME, fake_backend, extended_api=True, devices=[NAME])
    make_world = c10d.init_process_group

    def join() -> torch.device:
        if not dist.is_initialized():
            make_world(NAME, rank=rank, world_size=ranks, store=dist.HashStore())
        return DEVICE

    @around(c10d, "init_process_group", hide=False)
    def init(original: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        join()
        calls.one_queue = given.get("device_id") is not None
        if "gloo" in str(given.get("backend") or "gloo"):
            calls.on_host.add(c10d.GroupMember.WORLD.group_name)  # type: ignore[union-attr]

    parameters = list(inspect.signature(getattr(c10d, NEW_GROUP)).parameters)

    @around(c10d, NEW_GROUP, hide=False)
    def new_group(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args)) | kwargs
        asked = str(given.pop("backend", None))
        group = original(**{name: given[name] for name in given.keys() - NCCL_ONLY_ARGUMENTS})
        if "gloo" in asked and isinstance(group, dist.ProcessGroup):
            calls.on_host.add(group.group_name)
        return group

    @around(c10d, "batch_isend_irecv", hide=False)
    def batch(_: Any, messages: list[dist.P2POp]) -> list[dist.Work]:
        if not messages:
            raise ValueError("batch_isend_irecv needs at least one message")
        with calls.batch() as handle:
            for message in messages:
                peer = "group_dst" if message.op is dist.isend else "group_src"
                message.op(message.tensor, group=message.group, **{peer: message.group_peer})
        return [handle]

    dist.init_process_group = c10d.init_process_group
    dist.batch_isend_irecv = c10d.batch_isend_irecv
    dist.monitored_barrier = lambda group=None, *args, **kwargs: dist.barrier(group)
    warnings.filterwarnings("ignore", r"barrier\(\): using the device")  # there is only one
    devices.init_override = join
    join()
