"""ZeRO's two collectives, for many tensors at once, each cut by `torch.chunk` on dimension 0.

A message is a matrix with a row for each rank, which holds that rank's shard of every tensor, and
padding where a shard is short. Each function starts its message, and returns one that waits for it.

Packing and unpacking cost a GPU next to nothing, but a CPU more than the sending. So there, large
tensors go `direct`: every shard is sent from where it lies to where it belongs, in one batch. The
bytes sent are the same.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardlab.parallel.shards import chunk_range
from shardlab.torch_private import copy_each

Group = ProcessGroup | None

DIRECT_BYTES = 2**16  # of a shard; below this, a call of its own costs more than a copy


def goes_direct(tensor: Tensor, ranks: int) -> bool:
    return tensor.is_cpu and ranks > 1 and tensor.nbytes >= DIRECT_BYTES * ranks


def reduce_scatter(
    wholes: Sequence[Tensor], group: Group, *, direct: bool = False
) -> Callable[[], list[Tensor]]:
    """This rank's shard of each tensor's sum over the ranks."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if direct:
        return _reduce_scatter_direct(wholes, group)
    widths = _widths(wholes, ranks)
    message = wholes[0].new_empty(ranks, sum(widths))
    for whole, columns in zip(wholes, message.split(widths, dim=1)):
        if whole.numel() < columns.numel():
            columns.zero_()
        for source, target in _pairs(whole, columns):
            target.copy_(source)
    row = message.new_empty(sum(widths))
    work = dist.reduce_scatter_single(row, message.view(-1), group=group, async_op=True)
    shapes = [_chunk(whole, rank, ranks).shape for whole in wholes]

    def wait() -> list[Tensor]:
        work.wait()
        return [part[: size.numel()].view(size) for part, size in zip(row.split(widths), shapes)]

    return wait


def all_gather(
    wholes: Sequence[Tensor], shards: Sequence[Tensor], group: Group, *, direct: bool = False
) -> Callable[[], None]:
    """Fill `wholes` from every rank's `shards`. One whose storage was freed gets it back."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if direct:
        return _all_gather_direct(wholes, shards, group)
    widths = _widths(wholes, ranks)
    message = shards[0].new_empty(ranks, sum(widths))
    places = [place[: piece.numel()] for piece, place in zip(shards, message[rank].split(widths))]
    copy_each(places, [piece.view(-1) for piece in shards])
    work = dist.all_gather_single(message.view(-1), message[rank], group=group, async_op=True)

    def wait() -> None:
        work.wait()
        _unpack(message, widths, [_with_storage(whole) for whole in wholes])

    return wait


def _unpack(message: Tensor, widths: list[int], wholes: Sequence[Tensor]) -> None:
    if message.numel() == sum(whole.numel() for whole in wholes):  # no padding, so one kernel
        rows = [whole.view(len(message), width) for whole, width in zip(wholes, widths)]
        torch.split_with_sizes_copy(message, widths, dim=1, out=rows)
        return
    for whole, columns in zip(wholes, message.split(widths, dim=1)):
        for target, source in _pairs(whole, columns):
            target.copy_(source)


def _chunk(whole: Tensor, rank: int, ranks: int) -> Tensor:
    return whole[slice(*chunk_range(len(whole), rank, ranks))]


def _widths(wholes: Sequence[Tensor], ranks: int) -> list[int]:
    """The columns that each tensor takes in a message: the size of its largest shard."""
    return [-(-len(whole) // ranks) * whole.shape[1:].numel() for whole in wholes]


def _pairs(whole: Tensor, columns: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of a tensor and of its (ranks, width) columns: full shards, then the rest."""
    flat, width = whole.view(-1), columns.shape[1]
    full, rest = divmod(len(flat), width or 1)
    yield flat[: full * width].view(full, width), columns[:full]
    if rest:
        yield flat[full * width :], columns[full, :rest]


def _with_storage(whole: Tensor) -> Tensor:
    if not whole.untyped_storage().nbytes():
        whole.untyped_storage().resize_(whole.nbytes)
    return whole


def _swap(swaps: list[tuple[int, Tensor, Tensor]], group: Group) -> Callable[[], None]:
    """Each swap is a peer, what goes to it, and the buffer for what comes from it."""
    calls = [
        dist.P2POp(op, tensor, group=group, group_peer=peer)
        for peer, outgoing, incoming in swaps
        for op, tensor in ((dist.irecv, incoming), (dist.isend, outgoing))
        if tensor.numel()
    ]
    works = dist.batch_isend_irecv(calls)

    def wait() -> None:
        while works:
            works.pop().wait()

    return wait


def _reduce_scatter_direct(wholes: Sequence[Tensor], group: Group) -> Callable[[], list[Tensor]]:
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    peers = [peer for peer in range(ranks) if peer != rank]
    own = [_chunk(whole, rank, ranks) for whole in wholes]
    terms = [[torch.empty_like(piece) for _ in peers] for piece in own]
    swaps = [
        (peer, _chunk(whole, peer, ranks), term)
        for whole, theirs in zip(wholes, terms)
        for peer, term in zip(peers, theirs)
    ]
    arrive = _swap(swaps, group)

    def wait() -> list[Tensor]:
        arrive()
        for piece, (total, *rest) in zip(own, terms):
            for term in (piece, *rest):
                total.add_(term)
        return [theirs[0] for theirs in terms]

    return wait


def _all_gather_direct(
    wholes: Sequence[Tensor], shards: Sequence[Tensor], group: Group
) -> Callable[[], None]:
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    swaps = []
    for whole, piece in zip(map(_with_storage, wholes), shards):
        _chunk(whole, rank, ranks).copy_(piece)  # free where the shard is that very memory
        swaps += [
            (peer, piece, _chunk(whole, peer, ranks)) for peer in range(ranks) if peer != rank
        ]
    return _swap(swaps, group)
