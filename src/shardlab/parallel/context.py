"""Context parallelism: each rank holds some of the tokens of every sequence, in every layer.

Only attention looks across tokens, so only attention changes. Ulysses, below, trades tokens for
heads with an all-to-all; `ring.py` passes keys and values from rank to rank. Parameters stay whole,
and their gradients must be summed over the group, as under data parallelism.

Shards are *zigzag*: of 2p equal chunks, rank r holds r and 2p - 1 - r. Early tokens attend to
little and late ones to much, so each rank gets the same work.
"""

import math
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.errors import InputError
from shardlab.model import Attention, causal_attention
from shardlab.parallel.all_to_all import all_to_all
from shardlab.parallel.engine.plans import (
    Part,
    Plan,
    find_parts,
    refuse_transformers,
    require_roles,
    warn_of_unknown_layers,
)
from shardlab.parallel.engine.slicing import require_ranks_divide, separate_dropout
from shardlab.parallel.engine.slicing import zigzag as zigzag
from shardlab.parallel.ring import ring_attention as ring_attention


def cut_batch(
    tokens: Tensor, targets: Tensor, group: ProcessGroup | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's tokens and targets, (b, s/p), and their positions in the sequence, (s/p,).

    `targets` are already shifted: a shard's last token is followed by one on another rank.
    """
    everyone = zigzag(tokens.size(-1), dist.get_world_size(group), tokens.device)
    positions = everyone[dist.get_rank(group)]
    return tokens[..., positions], targets[..., positions], positions


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: ProcessGroup | None = None,
    documents: Tensor | None = None,
) -> Tensor:
    """Causal attention by two all-to-alls: between them a rank has every token of a few heads.

    All are (b, heads, s/p, head_dim). `k` and `v` may have fewer heads. `documents`, (b, s), are
    of the whole sequence.
    """
    ranks = dist.get_world_size(group)
    require_ranks_divide(q.size(1), "heads", ranks)
    if (copies := ranks // math.gcd(k.size(1), ranks)) > 1:  # too few KV heads to go round
        k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
    positions = zigzag(q.size(2) * ranks, ranks, q.device).flatten()
    each = [q.size(2)] * ranks

    def by_destination(t: Tensor) -> Tensor:
        return t.unflatten(1, (ranks, -1)).permute(1, 3, 0, 2, 4)  # (p, s/p, b, heads/p, head_dim)

    # A row is one token's heads of q, k and v. The s rows are put in order once they arrive.
    rows = torch.cat([by_destination(t) for t in (q, k, v)], dim=3).flatten(0, 1)
    rows = all_to_all(rows, each, each, group).index_select(0, positions.argsort())
    own_heads = [t.size(1) // ranks for t in (q, k, v)]
    q, k, v = rows.permute(1, 2, 0, 3).split(own_heads, 1)
    out = causal_attention(q, k, v, documents)  # (b, heads/p, s, head_dim)
    rows = all_to_all(out.permute(2, 0, 1, 3).index_select(0, positions), each, each, group)
    by_source = rows.unflatten(0, (ranks, -1))  # (p, s/p, b, heads/p, head_dim)
    return by_source.permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)


_METHODS = {"ring": ring_attention, "ulysses": ulysses_attention}


@dataclass(frozen=True, repr=False)
class ContextAttention:
    """What takes the place of a model's attention function."""

    method: str
    group: ProcessGroup | None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None = None) -> Tensor:
        length = q.size(2) * dist.get_world_size(self.group)
        if documents is not None and documents.size(1) != length:
            raise InputError("pass the documents of the whole sequence, and not of a shard")
        return _METHODS[self.method](q, k, v, self.group, documents)

    def __repr__(self) -> str:
        return f"{self.method} attention over {dist.get_world_size(self.group)} ranks"


def apply_context_parallel(
    module: nn.Module,
    group: ProcessGroup | None = None,
    method: Literal["ring", "ulysses"] = "ring",
    plan: Plan | None = None,
) -> None:
    """Make a model, or any part of one, work on the shards that `cut_batch` gives.

    `plan` gives roles to layers that declare none: see `plans.py`.
    """
    if method not in _METHODS:
        raise InputError(f"there is no context-parallel method {method!r}; use ring or ulysses")
    reason = "its attention is not a function of q, k and v that a plan can replace"
    refuse_transformers(module, "context parallelism", reason)
    parts = find_parts(module, plan)
    require_roles(module, parts, ("attention", "mixture"), "context parallelism")
    _check_attention(parts)
    if plan is None:
        warn_of_unknown_layers(module, parts, "context parallelism")
    for part in parts:
        match part.role:
            case "attention":
                part.replace(ContextAttention(method, group))
            case "takes positions":
                part.value.register_forward_pre_hook(_require_positions, with_kwargs=True)
            case "mixture":  # its balancing loss is over whole sequences
                part.value.sum_over_shards = partial(_summed_counts, group=group)
    separate_dropout(module, group)


def _check_attention(parts: list[Part]) -> None:
    attending = {part.owner for part in parts if part.role == "attention"}
    for part in parts:
        if part.role == "heads" and part.owner not in attending:
            raise InputError(
                f'the layer around {part.path} has heads, and no part with the role "attention": '
                "keep its attention function in an attribute, and name that in the plan"
            )
        if part.role != "attention":
            continue
        if isinstance(part.value, nn.Module) and any(True for _ in part.value.parameters()):
            raise InputError(
                f'{part.path} has parameters, which would be lost: give the role "attention" to '
                "the function of q, k and v inside it"
            )
        if isinstance(part.value, ContextAttention):
            raise InputError("this model's sequence is already cut; apply context parallelism once")
        if isinstance(part.owner, Attention) and part.value is not causal_attention:
            warnings.warn(f"plain causal attention replaces your {part.path}", stacklevel=3)


def _summed_counts(counts: Tensor, group: ProcessGroup | None) -> Tensor:
    dist.all_reduce(counts, group=group)
    return counts


def _require_positions(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (args[1] if len(args) > 1 else kwargs.get("positions")) is None:
        raise InputError("a shard does not start at position 0; pass the positions from cut_batch")
