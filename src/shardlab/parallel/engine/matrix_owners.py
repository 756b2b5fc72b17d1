"""Muon's communication: each sharded matrix goes to one rank, its *owner*, to be orthogonalized."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardlab.parallel.all_to_all import all_to_all
from shardlab.parallel.engine.transport import Group
from shardlab.parallel.shards import chunk_range
from shardlab.torch_private import copy_each

Shape = tuple[int, int]  # of a full matrix


def cost(shape: Shape) -> int:
    """The multiply-adds of one Newton–Schulz iteration."""
    short, long = sorted(shape)
    return 2 * short**2 * long + short**3


def choose_owners(shapes: Sequence[Shape], ranks: int, limit: float) -> list[dict[int, int]]:
    """Split the matrices into rounds. Each round maps matrix indices to their owners.

    The costliest matrix goes first, to the rank with the least work. A new round begins when that
    rank would hold several matrices of over `limit` elements in all. All ranks get this result.
    """
    rounds: list[dict[int, int]] = []
    work, held = [0] * ranks, [0] * ranks
    for index in sorted(range(len(shapes)), key=lambda index: -cost(shapes[index])):
        owner, size = work.index(min(work)), math.prod(shapes[index])
        if not rounds or (held[owner] and held[owner] + size > limit):
            rounds.append({})
            owner, work, held = 0, [0] * ranks, [0] * ranks
        rounds[-1][index] = owner
        work[owner] += cost(shapes[index])
        held[owner] += size
    return rounds


def apply_at_owners(
    function: Callable[[Tensor], Tensor],
    local: Sequence[Tensor],
    shapes: Sequence[Shape],
    owners: Sequence[int],
    group: Group = None,
) -> list[Tensor]:
    """Apply `function` to each full matrix, on its owner, and return this rank's shards of it.

    One all-to-all takes all the shards to their owners, and another brings the results back.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    by_owner = sorted(range(len(local)), key=lambda index: owners[index])
    send_counts = [0] * ranks
    for shard, owner in zip(local, owners):
        send_counts[owner] += shard.numel()
    owned = [shape for shape, owner in zip(shapes, owners) if owner == rank]
    sizes = [[_shard_size(shape, sender, ranks) for shape in owned] for sender in range(ranks)]
    recv_counts = [sum(row) for row in sizes]

    message = torch.cat([local[index].flatten() for index in by_owner])
    message = all_to_all(message, send_counts, recv_counts, group)
    # It now has rank 0's shard of each matrix in `owned`, then rank 1's of each, and so on.
    received = message.split([size for row in sizes for size in row])
    for position, shape in enumerate(owned):
        shards = received[position :: len(owned)]
        result = function(torch.cat(shards).view(shape)).flatten()
        copy_each(shards, result.split([len(part) for part in shards]))  # reuses the message
    message = all_to_all(message, recv_counts, send_counts, group)

    returned = dict(zip(by_owner, message.split([local[index].numel() for index in by_owner])))
    return [returned[index].view_as(shard) for index, shard in enumerate(local)]


def _shard_size(shape: Shape, rank: int, ranks: int) -> int:
    start, stop = chunk_range(shape[0], rank, ranks)
    return (stop - start) * shape[1]
