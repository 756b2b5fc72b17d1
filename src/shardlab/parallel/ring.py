"""Ring attention (Liu et al.): queries stay, and keys and values go from rank to rank.

A *block* is one rank's keys and values. A rank attends to each block while the next is on its way,
so it holds at most three: its own, the one in use and the one arriving. Each `del` below frees one
before the next is allocated. Shards are zigzag, as `context.py` makes them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardlab.model import causal_attention
from shardlab.parallel.engine.block_attention import (
    Documents,
    attend,
    attend_backward,
    merge_,
    widened,
)
from shardlab.parallel.engine.slicing import require_length_divides, zigzag

# Backward goes round once for each few heads, so that the blocks in flight are that much smaller.
# Below LAP_BYTES of queries, another lap's messages would cost more than the memory is worth.
MOST_LAPS, LAP_BYTES = 4, 2**20


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: ProcessGroup | None = None,
    documents: Tensor | None = None,
) -> Tensor:
    """Causal attention over zigzag shards. All are (b, heads, s/p, head_dim).

    `k` and `v` may have fewer heads, and only those travel. `documents`, (b, s), are of the whole
    sequence and in its order: they are small, so every rank has them.
    """
    ranks = dist.get_world_size(group)
    if ranks == 1:
        return causal_attention(q, k, v, documents)
    require_length_divides(q.size(2) * ranks, 2 * ranks, "two for each context-parallel rank")
    if documents is not None:
        documents = documents[:, zigzag(q.size(2) * ranks, ranks, q.device)]  # (b, p, s/p)
    return _RingAttention.apply(q, k, v, group, documents)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, group: ProcessGroup | None, documents: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    mask = partial(_mask, documents, rank)
    arrived = _pass_on([k, v], group)
    out, lse = map(widened, attend(q, k, v, True, mask(rank)))
    for hop in range(1, ranks):
        block = arrived()
        if hop < ranks - 1:
            arrived = _pass_on(block, group)
        source = (rank - hop) % ranks
        rows, keys = _visible(rank, source, q.size(2))
        block = [t[:, :, keys] for t in block]
        found = attend(q[:, :, rows], block[0], block[1], False, mask(source, rows, keys))
        merge_(out[:, :, rows], lse[:, :, rows], *found)
        del block, found
    return out.to(q.dtype), lse


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    group: ProcessGroup | None,
    documents: Tensor | None,
) -> list[Tensor]:
    """The blocks go round again, each followed by the sum of its gradients so far."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    mask = partial(_mask, documents, rank)
    arrived = _pass_on([k, v], group)
    grad_q, *grad_own = map(widened, attend_backward(grad, q, k, v, out, lse, True, mask(rank)))

    def zeros() -> list[Tensor]:
        return [torch.zeros_like(t) for t in grad_own]

    sums_so_far: Callable[[], list[Tensor]] = zeros  # a block's first visit starts its sums
    for hop in range(1, ranks):
        block = arrived()
        if hop < ranks - 1:
            arrived = _pass_on(block, group)
        source = (rank - hop) % ranks
        rows, keys = _visible(rank, source, q.size(2))
        grad_rows, q_rows, out_rows, lse_rows = (t[:, :, rows] for t in (grad, q, out, lse))
        block = [t[:, :, keys] for t in block]
        apart = mask(source, rows, keys)
        dq, *dkv = attend_backward(
            grad_rows, q_rows, block[0], block[1], out_rows, lse_rows, causal=False, documents=apart
        )
        grad_q[:, :, rows] += dq
        del block, dq, apart
        sums = _add_(sums_so_far(), dkv, keys)
        del dkv
        sums_so_far = _pass_on(sums, group)
        del sums
    return [grad_q, *_add_(grad_own, sums_so_far(), slice(None))]  # the last hop was home


def _pass_on(block: Sequence[Tensor], group: ProcessGroup | None) -> Callable[[], list[Tensor]]:
    """Start sending `block` to the next rank. Call the result to get the previous rank's."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    after, before = (rank + 1) % ranks, (rank - 1) % ranks
    outgoing = [t.transpose(1, 2).contiguous() for t in block]  # as a model lays them out: no copy
    incoming = [torch.empty_like(t) for t in outgoing]
    sends = [dist.P2POp(dist.isend, t, group=group, group_peer=after) for t in outgoing]
    receives = [dist.P2POp(dist.irecv, t, group=group, group_peer=before) for t in incoming]
    works = dist.batch_isend_irecv(sends + receives)

    def arrived() -> list[Tensor]:
        while works:
            works.pop().wait()  # a handle keeps its buffer alive, so let each go
        received = [t.transpose(1, 2) for t in incoming]
        incoming.clear()  # from here on, only the caller keeps them alive
        return received

    return arrived


def _visible(rank: int, source: int, length: int) -> tuple[slice, slice]:
    """Which of this rank's queries see which of `source`'s keys. Causality hides none of those."""
    if source < rank:
        return slice(None), slice(length // 2)  # its early chunk precedes both of ours
    return slice(length // 2, None), slice(None)  # our late chunk follows both of its chunks


def _mask(
    documents: Tensor | None,
    rank: int,
    source: int,
    rows: slice = slice(None),
    keys: slice = slice(None),
) -> Documents:
    """The documents of those of this rank's queries, and of those of `source`'s keys."""
    if documents is None:
        return None
    return documents[:, rank, rows], documents[:, source, keys]


def _add_(totals: Sequence[Tensor], terms: Sequence[Tensor], where: slice) -> Sequence[Tensor]:
    """Add each term to those tokens of its total, in place."""
    for total, term in zip(totals, terms):
        total[:, :, where] += term
    return totals


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        group: ProcessGroup | None,
        documents: Tensor | None,
    ) -> Tensor:
        out, lse = _forward(q, k, v, group, documents)
        ctx.group, ctx.documents = group, documents
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        affordable = range(2, min(MOST_LAPS, q.nbytes // LAP_BYTES) + 1)
        laps = max((n for n in affordable if k.size(1) % n == 0), default=1)
        if laps == 1:
            return *_backward(grad, q, k, v, out, lse, ctx.group, ctx.documents), None, None
        totals = [torch.empty_like(t) for t in (q, k, v)]
        for lap in range(laps):
            heads: Any = [t.chunk(laps, 1)[lap] for t in (grad, q, k, v, out, lse)]
            found = _backward(*heads, group=ctx.group, documents=ctx.documents)  # type: ignore[misc]
            for total in totals:
                total.chunk(laps, 1)[lap].copy_(found.pop(0))
        return *totals, None, None
