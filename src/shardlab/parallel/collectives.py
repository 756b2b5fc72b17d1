"""Collectives built from sends and receives. The strategies call torch's, which are faster.

With p ranks and a tensor of n bytes:

                         rounds        bytes from the busiest rank
    tree_broadcast       ⌈log2 p⌉      n ⌈log2 p⌉
    tree_all_reduce      2 ⌈log2 p⌉    n ⌈log2 p⌉
    ring_reduce_scatter  p - 1         n (p - 1) / p
    ring_all_gather      p - 1         n (p - 1) / p
    ring_all_reduce      2 (p - 1)     2 n (p - 1) / p
    all_to_all           p - 1         n (p - 1) / p

Tensors are contiguous. As in torch, `src` and `dst` are global ranks.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def _exchange(
    outgoing: Tensor, incoming: Tensor, distance: int, group: ProcessGroup | None
) -> None:
    """Send to the rank `distance` ranks ahead, and receive from the one as far behind."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    batch = [
        dist.P2POp(dist.isend, outgoing, group=group, group_peer=(rank + distance) % ranks),
        dist.P2POp(dist.irecv, incoming, group=group, group_peer=(rank - distance) % ranks),
    ]
    for handle in dist.batch_isend_irecv(batch):
        handle.wait()


def _tree(root: int, group: ProcessGroup | None) -> tuple[int | None, list[int]]:
    """This rank's parent and children in a binomial tree, which doubles in size each round."""
    members = dist.get_process_group_ranks(group)
    first = members.index(root)
    members = members[first:] + members[:first]
    rank = members.index(dist.get_rank())
    distances = [2**k for k in range(len(members).bit_length())]
    parent = members[rank - 2 ** (rank.bit_length() - 1)] if rank else None
    return parent, [members[rank + gap] for gap in distances if rank < gap < len(members) - rank]


def tree_broadcast(tensor: Tensor, src: int, group: ProcessGroup | None = None) -> None:
    """Copy `tensor` from rank `src` to every rank."""
    parent, children = _tree(src, group)
    if parent is not None:
        dist.recv(tensor, parent, group)
    for child in children:
        dist.send(tensor, child, group)


def tree_reduce(tensor: Tensor, dst: int, group: ProcessGroup | None = None) -> None:
    """Sum `tensor` into rank `dst`, by the broadcast in reverse. Other ranks keep partial sums."""
    parent, children = _tree(dst, group)
    incoming = torch.empty_like(tensor)
    for child in reversed(children):
        dist.recv(incoming, child, group)
        tensor += incoming
    if parent is not None:
        dist.send(tensor, parent, group)


def tree_all_reduce(tensor: Tensor, group: ProcessGroup | None = None) -> None:
    """Sum `tensor` in place with a tree. It needs few rounds, so it is good for small tensors."""
    root = dist.get_process_group_ranks(group)[0]
    tree_reduce(tensor, root, group)
    tree_broadcast(tensor, root, group)


def ring_reduce_scatter(tensor: Tensor, group: ProcessGroup | None = None) -> None:
    """Afterwards, chunk r on the group's rank r is the sum of every rank's chunk r."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    chunks = tensor.view(-1).tensor_split(ranks)  # views; the first few may be one longer
    for step in range(1, ranks):
        # A chunk starts at the rank after its owner. Each rank adds to it, and the owner is last.
        target = chunks[(rank - step - 1) % ranks]
        incoming = torch.empty_like(target)
        _exchange(chunks[(rank - step) % ranks], incoming, 1, group)
        target += incoming


def ring_all_gather(tensor: Tensor, group: ProcessGroup | None = None) -> None:
    """Copy chunk r of the group's rank r into chunk r of every rank."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    chunks = tensor.view(-1).tensor_split(ranks)
    for step in range(ranks - 1):
        _exchange(chunks[(rank - step) % ranks], chunks[(rank - step - 1) % ranks], 1, group)


def ring_all_reduce(tensor: Tensor, group: ProcessGroup | None = None) -> None:
    """Sum `tensor` in place, around a ring. Its few bytes suit large tensors."""
    ring_reduce_scatter(tensor, group)
    ring_all_gather(tensor, group)


def all_to_all(rows: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """`rows` is (p, ...). Row r goes to the group's rank r; row r of the result came from it."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    result = rows.clone()
    for distance in range(1, ranks):
        target, source = (rank + distance) % ranks, (rank - distance) % ranks
        _exchange(rows[target], result[source], distance, group)
    return result
