"""Context parallelism: each of p ranks holds s/p tokens of every sequence, in every layer.

Only attention mixes tokens, so only attention must communicate. There are two methods:

    ring attention   keys and values travel from rank to rank (`ring.py`)
    Ulysses          an all-to-all turns (all heads, s/p tokens) into (heads/p, all tokens), each
                     rank runs ordinary attention, and a second all-to-all turns the result back

The parameters are replicated, so sum their gradients over the group, as in data parallelism.
"""

import math
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.errors import InputError
from shardlab.model import causal_attention
from shardlab.parallel.all_to_all import all_to_all
from shardlab.parallel.engine.context_layers import ContextAttention, replace_attention
from shardlab.parallel.engine.plans import Plan
from shardlab.parallel.engine.sizes import require_ranks_divide
from shardlab.parallel.ring import ring_attention as ring_attention
from shardlab.parallel.ring import zigzag as zigzag


def cut_batch(
    tokens: Tensor, targets: Tensor, group: ProcessGroup | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return this rank's zigzag shard: tokens and targets (b, s/p), and their positions (s/p,).

    Shift the targets before you call this, because a token's successor may be on another rank.
    """
    all_positions = zigzag(tokens.size(-1), dist.get_world_size(group), tokens.device)
    positions = all_positions[dist.get_rank(group)]
    return tokens[..., positions], targets[..., positions], positions


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: ProcessGroup | None = None,
    documents: Tensor | None = None,
) -> Tensor:
    """Causal attention over zigzag shards, with two all-to-alls (DeepSpeed-Ulysses).

    The arguments and the result are as for `ring_attention`. `heads` must be divisible by p.
    """
    ranks = dist.get_world_size(group)
    require_ranks_divide(q.size(1), "heads", ranks)
    if (copies := ranks // math.gcd(k.size(1), ranks)) > 1:  # the ranks do not divide the KV heads
        k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
    positions = zigzag(q.size(2) * ranks, ranks, q.device).flatten()
    counts = [q.size(2)] * ranks

    def by_destination(t: Tensor) -> Tensor:
        return t.unflatten(1, (ranks, -1)).permute(1, 3, 0, 2, 4)  # (p, s/p, b, heads/p, head_dim)

    # One row has one token's q, k and v for one rank's heads. We sort the s rows by position.
    rows = torch.cat([by_destination(t) for t in (q, k, v)], dim=3).flatten(0, 1)
    rows = all_to_all(rows, counts, counts, group).index_select(0, positions.argsort())
    local_heads = [t.size(1) // ranks for t in (q, k, v)]
    q, k, v = rows.permute(1, 2, 0, 3).split(local_heads, 1)
    out = causal_attention(q, k, v, documents)  # (b, heads/p, s, head_dim)
    rows = all_to_all(out.permute(2, 0, 1, 3).index_select(0, positions), counts, counts, group)
    # The second all-to-all has returned every head of this rank's tokens.
    by_source = rows.unflatten(0, (ranks, -1))  # (p, s/p, b, heads/p, head_dim)
    return by_source.permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)


def apply_context_parallel(
    module: nn.Module,
    group: ProcessGroup | None = None,
    method: Literal["ring", "ulysses"] = "ring",
    plan: Plan | None = None,
) -> None:
    """Replace the attention of a model, or of any part of one, so that it works on shards.

    Then call the model with the tokens and positions from `cut_batch`. `plan` gives roles to layers
    that have no `parallel_plan`.
    """
    methods = {"ring": ring_attention, "ulysses": ulysses_attention}
    if method not in methods:
        raise InputError(f"there is no context-parallel method {method!r}; use ring or ulysses")
    replace_attention(module, plan, ContextAttention(method, methods[method], group))
