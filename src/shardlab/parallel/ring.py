"""Ring attention (Liu et al.): attention over a sequence that is sharded across p ranks.

    out = softmax(q kᵀ / √head_dim) v

Each rank has the q, k and v of its own s/p tokens. A query must attend to the keys of every rank.
So the queries stay where they are, and each rank's keys and values, its *KV shard*, travel around
the ring: in each of p rounds, a rank attends to one shard and then sends it to the next rank.

A softmax needs all of a query's scores, but a rank sees one shard at a time. The *online softmax*
solves this. For each query we keep `out`, the result over the shards so far, and `lse`, the log of
the sum of exp(score) over those shards. A new shard updates both:

    new_lse = log(exp(lse) + Σ exp(scores))
    out     = exp(lse - new_lse) × out + exp(scores - new_lse) v

No rank ever holds all the keys, or more than (s/p)² scores per head.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardlab.model import causal_attention
from shardlab.parallel.engine.ring import OverlappedRingAttention
from shardlab.parallel.engine.sizes import require_length_divides

# The plain version. It uses only torch: the imports from shardlab are for the general version.
# q, k and v all have the shape (b, heads, s/p, head_dim).


def rotate(tensor: Tensor, group: ProcessGroup | None) -> Tensor:
    """Send `tensor` to the next rank in the ring, and wait for the previous rank's tensor."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if ranks == 1:
        return tensor
    received = tensor.new_empty(tensor.shape)
    send = dist.P2POp(dist.isend, tensor.contiguous(), group=group, group_peer=(rank + 1) % ranks)
    recv = dist.P2POp(dist.irecv, received, group=group, group_peer=(rank - 1) % ranks)
    # As one batch, both calls run at the same time. Blocking sends around a ring would deadlock.
    for work in dist.batch_isend_irecv([send, recv]):
        work.wait()
    return received


def masked_scores(q: Tensor, k: Tensor, q_positions: Tensor, k_positions: Tensor) -> Tensor:
    """The scores (b, heads, s/p, s/p) of one shard, with -inf where the key follows the query."""
    scores = q @ k.mT / q.size(-1) ** 0.5
    return scores.masked_fill(k_positions > q_positions[:, None], -torch.inf)


class PlainRingAttention(torch.autograd.Function):
    """Causal attention: `out = PlainRingAttention.apply(q, k, v, positions, group)`.

    `positions` is (p, s/p), and is the same on every rank: `positions[r]` says where rank r's
    tokens are in the sequence. Any split gives the right result. `zigzag` makes the usual one.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, group: ProcessGroup | None
    ) -> Tensor:
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        out = torch.zeros_like(q)
        lse = q.new_full((*q.shape[:-1], 1), -torch.inf)  # (b, heads, s/p, 1): the log of 0
        k_shard, v_shard = k, v
        # The rank's own shard comes first. Every query sees itself there, so `lse` is finite from
        # then on, and a later shard that is fully masked for a query adds 0 and not NaN.
        for round_ in range(ranks):
            source = (rank - round_) % ranks  # the rank that this shard came from
            scores = masked_scores(q, k_shard, positions[rank], positions[source])
            new_lse = torch.logaddexp(lse, scores.logsumexp(-1, keepdim=True))
            out = (lse - new_lse).exp() * out + (scores - new_lse).exp() @ v_shard
            lse = new_lse
            if round_ < ranks - 1:
                k_shard, v_shard = rotate(k_shard, group), rotate(v_shard, group)
        ctx.save_for_backward(q, k, v, out, lse, positions)  # no scores, and no other rank's shard
        ctx.group = group
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        """The shards go around the ring again, and each takes its gradients with it.

        Every rank's queries add to a shard's gradients. After p rounds the sums are complete, and
        are back at the rank that owns the shard.
        """
        q, k_shard, v_shard, out, lse, positions = ctx.saved_tensors
        group = ctx.group
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        grad_q, grad_k, grad_v = (torch.zeros_like(t) for t in (q, k_shard, v_shard))
        # The softmax's backward needs delta = Σ probs × grad_probs, over the keys of all ranks. But
        # grad_probs = grad_out · v, and out = Σ probs × v. So we can compute delta locally.
        delta = (grad_out * out).sum(-1, keepdim=True)
        for round_ in range(ranks):
            source = (rank - round_) % ranks
            scores = masked_scores(q, k_shard, positions[rank], positions[source])
            probs = (scores - lse).exp()  # `lse` is over all keys, so these are the final values
            grad_probs = grad_out @ v_shard.mT
            grad_scores = probs * (grad_probs - delta)  # the backward of the softmax
            grad_qk = grad_scores / q.size(-1) ** 0.5  # the backward of `masked_scores`
            grad_q += grad_qk @ k_shard
            grad_k += grad_qk.mT @ q
            grad_v += probs.mT @ grad_out
            if round_ < ranks - 1:
                k_shard, v_shard = rotate(k_shard, group), rotate(v_shard, group)
            grad_k, grad_v = rotate(grad_k, group), rotate(grad_v, group)
        return grad_q, grad_k, grad_v, None, None


def zigzag(length: int, ranks: int, device: torch.device | str = "cpu") -> Tensor:
    """The positions (p, s/p) of each rank's tokens: of 2p chunks, rank r has r and 2p - 1 - r.

    A late token attends to more keys than an early one. With one early and one late chunk, every
    rank has the same number of unmasked scores. `zigzag(8, 2)` is [[0, 1, 6, 7], [2, 3, 4, 5]].
    """
    require_length_divides(length, 2 * ranks, "two chunks for each context-parallel rank")
    chunks = torch.arange(length, device=device).view(2 * ranks, -1)
    return torch.cat([chunks[:ranks], chunks[ranks:].flip(0)], dim=1)


# The general version is `ring_attention`. It does not call the code above, but a faster form of the
# same loop, in `engine/ring.py`. That one receives the next shard while it attends to the current
# one, calls fused kernels, and skips fully masked chunks. It also supports grouped-query attention.


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: ProcessGroup | None = None,
    documents: Tensor | None = None,
) -> Tensor:
    """Causal attention over zigzag shards. All tensors are (b, heads, s/p, head_dim).

    With grouped-query attention, `k` and `v` have fewer heads, so fewer bytes are sent. If
    `documents` (b, s) has the document IDs of the full sequence, a token attends only within its
    own document.
    """
    ranks = dist.get_world_size(group)
    if ranks == 1:
        return causal_attention(q, k, v, documents)
    require_length_divides(
        q.size(2) * ranks, 2 * ranks, "two chunks for each context-parallel rank"
    )
    if documents is not None:  # (b, s) to (b, p, s/p): the document IDs of each rank's tokens
        documents = documents[:, zigzag(q.size(2) * ranks, ranks, q.device)]
    return OverlappedRingAttention.apply(q, k, v, group, documents)
