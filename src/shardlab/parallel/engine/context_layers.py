"""Replacing a model's attention function for context parallelism, after checking that we can."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.errors import InputError
from shardlab.model import Attention, causal_attention
from shardlab.parallel.engine.dropout import separate_dropout
from shardlab.parallel.engine.plans import (
    Part,
    Plan,
    find_parts,
    refuse_transformers,
    require_roles,
    warn_of_unknown_layers,
)


@dataclass(frozen=True, repr=False)
class ContextAttention:
    """Replaces a model's attention function, and calls `function` with the process group."""

    method: str
    function: Callable[..., Tensor]
    group: ProcessGroup | None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None = None) -> Tensor:
        length = q.size(2) * dist.get_world_size(self.group)
        if documents is not None and documents.size(1) != length:
            raise InputError("pass the documents of the full sequence, and not of a shard")
        return self.function(q, k, v, self.group, documents)

    def __repr__(self) -> str:
        return f"{self.method} attention over {dist.get_world_size(self.group)} ranks"


def replace_attention(module: nn.Module, plan: Plan | None, attention: ContextAttention) -> None:
    """The work of `apply_context_parallel`."""
    group = attention.group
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
                part.replace(attention)
            case "takes positions":
                part.value.register_forward_pre_hook(_require_positions, with_kwargs=True)
            case "mixture":  # its auxiliary loss is over full sequences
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
            raise InputError(
                "this model's sequence is already sharded; apply context parallelism once"
            )
        if isinstance(part.owner, Attention) and part.value is not causal_attention:
            warnings.warn(f"plain causal attention replaces your {part.path}", stacklevel=4)


def _summed_counts(counts: Tensor, group: ProcessGroup | None) -> Tensor:
    dist.all_reduce(counts, group=group)
    return counts


def _require_positions(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (args[1] if len(args) > 1 else kwargs.get("positions")) is None:
        raise InputError("a shard does not start at position 0; pass the positions from cut_batch")
