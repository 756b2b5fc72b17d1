"""The fast version of `parallel/ring.py`, for zigzag shards. Read the plain version there first.

A rank attends to one KV block while it receives the next, so it holds at most three blocks: its
own, the current one and the next. Each `del` below frees a block before the next is allocated.
`documents` is (b, p, s/p): the document IDs of each rank's tokens.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardlab.parallel.engine.block_attention import (
    Documents,
    at_least_fp32,
    attend,
    attend_backward,
    merge_,
)

# Backward makes up to MAX_LAPS laps of the ring, each for some of the heads, so that the blocks in
# flight are smaller. With under LAP_BYTES of queries per lap, the extra messages would not pay.
MAX_LAPS, LAP_BYTES = 4, 2**20


def _forward(
    q: Tensor, k: Tensor, v: Tensor, group: ProcessGroup | None, documents: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp of each query's scores."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    documents_of = partial(_documents_of, documents, rank)
    wait_for_block = _pass_on([k, v], group)
    out, lse = map(at_least_fp32, attend(q, k, v, True, documents_of(rank)))
    for step in range(1, ranks):
        block = wait_for_block()
        if step < ranks - 1:
            wait_for_block = _pass_on(block, group)
        source = (rank - step) % ranks
        queries, keys = _visible(rank, source, q.size(2))
        block = [t[:, :, keys] for t in block]
        result = attend(
            q[:, :, queries], block[0], block[1], False, documents_of(source, queries, keys)
        )
        merge_(out[:, :, queries], lse[:, :, queries], *result)
        del block, result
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
    """Return the gradients of q, k and v. Each block is followed by its gradients so far."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    documents_of = partial(_documents_of, documents, rank)
    wait_for_block = _pass_on([k, v], group)
    grad_q, *grad_own = map(
        at_least_fp32, attend_backward(grad, q, k, v, out, lse, True, documents_of(rank))
    )

    def zeros() -> list[Tensor]:
        return [torch.zeros_like(t) for t in grad_own]

    wait_for_sums: Callable[[], list[Tensor]] = zeros  # a block's first visit starts its sums
    for step in range(1, ranks):
        block = wait_for_block()
        if step < ranks - 1:
            wait_for_block = _pass_on(block, group)
        source = (rank - step) % ranks
        queries, keys = _visible(rank, source, q.size(2))
        grad_out, q_part, out_part, lse_part = (t[:, :, queries] for t in (grad, q, out, lse))
        block = [t[:, :, keys] for t in block]
        ids = documents_of(source, queries, keys)
        dq, *dkv = attend_backward(
            grad_out, q_part, block[0], block[1], out_part, lse_part, causal=False, documents=ids
        )
        grad_q[:, :, queries] += dq
        del block, dq, ids
        sums = _add_(wait_for_sums(), dkv, keys)
        del dkv
        wait_for_sums = _pass_on(sums, group)
        del sums
    return [grad_q, *_add_(grad_own, wait_for_sums(), slice(None))]  # the last step returns our own


def _pass_on(block: Sequence[Tensor], group: ProcessGroup | None) -> Callable[[], list[Tensor]]:
    """Start sending `block` to the next rank. Call the result to get the previous rank's."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    after, before = (rank + 1) % ranks, (rank - 1) % ranks
    outgoing = [t.transpose(1, 2).contiguous() for t in block]  # the model's layout, so no copy
    incoming = [torch.empty_like(t) for t in outgoing]
    sends = [dist.P2POp(dist.isend, t, group=group, group_peer=after) for t in outgoing]
    receives = [dist.P2POp(dist.irecv, t, group=group, group_peer=before) for t in incoming]
    works = dist.batch_isend_irecv(sends + receives)

    def wait() -> list[Tensor]:
        while works:
            works.pop().wait()  # a handle keeps its buffer alive, so let each go
        received = [t.transpose(1, 2) for t in incoming]
        incoming.clear()  # from here on, only the caller keeps them alive
        return received

    return wait


def _visible(rank: int, source: int, length: int) -> tuple[slice, slice]:
    """The slices of this rank's queries and of `source`'s keys that are not causally masked."""
    if source < rank:
        return slice(None), slice(length // 2)  # its early chunk precedes both of ours
    return slice(length // 2, None), slice(None)  # our late chunk follows both of its chunks


def _documents_of(
    documents: Tensor | None,
    rank: int,
    source: int,
    queries: slice = slice(None),
    keys: slice = slice(None),
) -> Documents:
    """The document IDs of a slice of this rank's queries, and of a slice of `source`'s keys."""
    if documents is None:
        return None
    return documents[:, rank, queries], documents[:, source, keys]


def _add_(totals: Sequence[Tensor], addends: Sequence[Tensor], where: slice) -> Sequence[Tensor]:
    """Add each addend to the tokens `where` of its total, in place."""
    for total, addend in zip(totals, addends):
        total[:, :, where] += addend
    return totals


class OverlappedRingAttention(torch.autograd.Function):
    """`apply(q, k, v, group, documents)`, on two ranks or more."""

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
        affordable = range(2, min(MAX_LAPS, q.nbytes // LAP_BYTES) + 1)
        laps = max((n for n in affordable if k.size(1) % n == 0), default=1)
        if laps == 1:
            return *_backward(grad, q, k, v, out, lse, ctx.group, ctx.documents), None, None
        totals = [torch.empty_like(t) for t in (q, k, v)]
        for lap in range(laps):
            heads: Any = [t.chunk(laps, 1)[lap] for t in (grad, q, k, v, out, lse)]
            result = _backward(*heads, group=ctx.group, documents=ctx.documents)  # type: ignore[misc]
            for total in totals:
                total.chunk(laps, 1)[lap].copy_(result.pop(0))
        return *totals, None, None
