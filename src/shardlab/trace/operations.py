"""Decode torch's `c10d` operators: the kind of call, its tensors, and the bytes that it sends."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from shardlab.torch_private import operator_arguments, operator_name, storage_at

# operator -> its kind, the argument that it reads, and the argument that it writes
OPERATORS = {
    "send": ("send", 0, None),
    "recv_": ("recv", None, 0),
    "recv_any_source_": ("recv", None, 0),
    "barrier": ("barrier", None, None),
    "monitored_barrier_": ("monitored_barrier", None, None),
    "broadcast_": ("broadcast", 0, 0),
    "reduce_": ("reduce", 0, 0),
    "allreduce_": ("all_reduce", 0, 0),
    "allreduce_coalesced_": ("all_reduce", 0, 0),
    "gather_": ("gather", 1, 0),
    "scatter_": ("scatter", 1, 0),
    "allgather_": ("all_gather", 1, 0),
    "_allgather_base_": ("all_gather", 1, 0),
    "allgather_coalesced_": ("all_gather", 1, 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 1, 0),
    "reduce_scatter_": ("reduce_scatter", 1, 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1, 0),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1, 0),
    "alltoall_": ("all_to_all", 1, 0),
    "alltoall_base_": ("all_to_all", 1, 0),
}
_REDUCTIONS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}


@dataclass(frozen=True)
class Operation:
    fields: dict[str, Any]  # of its `Call`
    reads: list[Tensor]
    writes: list[Tensor]
    used_as_is: list[Tensor]  # those that torch hands to the backend without packing them first
    is_async: bool  # if False, NCCL runs it on the current stream and gives no handle
    device: torch.device


@cache
def _argument_names(operator: Any) -> list[str]:
    return [formal.name for formal in operator_arguments(operator)]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


class _Group(NamedTuple):
    name: str
    members: list[int]
    me: int  # this rank's index in the group
    backend: str


_groups: WeakKeyDictionary[dist.ProcessGroup, _Group] = WeakKeyDictionary()


def _describe(group: dist.ProcessGroup) -> _Group | None:
    if known := _groups.get(group):
        return known
    try:
        backend, members = dist.get_backend(group), dist.get_process_group_ranks(group)
    except (ValueError, KeyError):  # made by hand, so that torch cannot say who is in it
        return None
    _groups[group] = _Group(group.group_name, members, group.rank(), backend)
    return _groups[group]


def read(operator: Any, args: tuple[Any, ...]) -> Operation | None:
    """Decode one call of an operator. Return None if it moves no data between real ranks."""
    name = operator_name(operator)
    if name not in OPERATORS:
        return None
    kind, source, target = OPERATORS[name]
    named = dict(zip(_argument_names(operator), args))
    group = _describe(dist.ProcessGroup.unbox(named["process_group"]))
    if group is None or group.backend == "fake":
        return None
    members, me = group.members, group.me
    reads = [] if source is None else tensors_in(args[source])
    writes = [] if target is None else tensors_in(args[target])
    peer: Any = next((named[key] for key in ("dst", "src", "root_rank") if key in named), None)
    if kind == "broadcast" and peer == me:
        writes = []

    own = writes if kind in ("recv", "scatter") else reads
    # NCCL can all-gather shards of unequal sizes, so only the total size has to match.
    numel = sum([tensor.numel() for tensor in (writes if kind == "all_gather" else own)])
    if kind in ("gather", "scatter"):
        numel *= len(members)
    size = own[0].element_size() if own else 0
    fields = {
        "kind": kind,
        "group": group.name,
        "members": members,
        "peer": members[peer] if peer in range(len(members)) else peer,
        "numel": numel,
        "dtype": str(own[0].dtype).removeprefix("torch.") if own else "",
        "nbytes": numel * size,
        "tag": named.get("tag", 0),
    }
    if "reduce_op" in named:
        fields["op"] = _REDUCTIONS[named["reduce_op"].op()]
    if kind == "all_to_all":
        outgoing = _splits(reads, named.get("input_split_sizes"), len(members))
        fields["splits"] = outgoing, _splits(writes, named.get("output_split_sizes"), len(members))
        fields["sent"] = (numel - sum(outgoing[me : me + 1])) * size
    else:
        fields["sent"] = _bytes_sent(kind, numel * size, len(members), me, peer)
    device = (own or tensors_in(args[0]) or [torch.empty(0)])[0].device
    if device.type == "cuda" and "nccl" in group.backend:
        fields["on_nccl"] = True
    used_as_is = {"allgather_": reads, "reduce_scatter_": writes}.get(name, reads + writes)
    return Operation(fields, reads, writes, used_as_is, named.get("async_op", True), device)


def _splits(tensors: list[Tensor], rows: list[int] | None, ranks: int) -> list[int]:
    if rows is None:
        return [tensor.numel() for tensor in tensors]
    (tensor,) = tensors
    return [n * tensor.shape[1:].numel() for n in rows] or [tensor.numel() // ranks] * ranks


def _bytes_sent(kind: str, full_bytes: int, ranks: int, me: int, root: int | None) -> int:
    """Return what this rank sends in a ring algorithm, as NCCL uses. gloo may send more."""
    other_shards = full_bytes * (ranks - 1) // ranks
    match kind:
        case "send":
            return full_bytes
        case "all_reduce":
            return 2 * full_bytes * (ranks - 1) // ranks
        case "all_gather" | "reduce_scatter":
            return other_shards
        case "broadcast":  # passed along the ring from the root, as far as the rank before it
            return 0 if (me + 1) % ranks == root else full_bytes
        case "reduce":
            return 0 if me == root else full_bytes
        case "gather":
            return 0 if me == root else full_bytes // ranks
        case "scatter":
            return other_shards if me == root else 0
    return 0


def is_one_block(tensor: Tensor) -> bool:
    """Return whether the tensor is dense enough for NCCL's collectives."""
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return True
    layouts = torch.channels_last, torch.channels_last_3d
    return any(tensor.is_contiguous(memory_format=layout) for layout in layouts)


def has_gaps(tensor: Tensor) -> bool:
    """Return whether the elements have gaps in memory. A column has, a transpose has not."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return not tensor.permute(order).is_contiguous()


MAX_BORROWED = 4096
_borrowed: dict[object, Tensor] = {}  # a run's buffers come back to the same addresses


def borrow(value: Any) -> Any:
    """Replace the tensors in `value` by tensors that use the same memory but do not own it.

    gloo's threads release a collective's tensors some time after `wait()` returns. If they held the
    real tensors, the measured memory would depend on how busy the machine is.
    """
    if isinstance(value, (list, tuple)):
        return type(value)(map(borrow, value))
    if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return value
    place = value.data_ptr(), value.dtype, value.shape, value.stride()
    key = place, torch.is_inference_mode_enabled()  # what is made in that mode cannot leave it
    if key not in _borrowed:
        if len(_borrowed) >= MAX_BORROWED:
            _borrowed.clear()
        owner = value.untyped_storage()
        storage = storage_at(owner.data_ptr(), owner.device, owner.nbytes())
        empty = torch.empty(0, dtype=value.dtype, device=value.device)
        _borrowed[key] = empty.set_(storage, value.storage_offset(), value.shape, value.stride())
    return _borrowed[key]
