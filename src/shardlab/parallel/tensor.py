"""Tensor parallelism (Megatron-LM): every rank holds a slice of every matrix.

A *region* is a column-parallel layer, whose outputs are split over the ranks, then work that needs
only a slice, then a row-parallel layer, whose inputs are split. Each rank leaves the region with
one term of a sum. Attention and the MLP are one region each, so a block makes two all-reduces
forward and two back.

The layers below take the place of the model's own, as its plan says. Its forwards stay as they are.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.parallel.engine.plan_checks import (
    fused_sections,
    keeping_ties,
    parts_to_cut,
    require_one_seed,
    shared_heads,
)
from shardlab.parallel.engine.plans import Part, Plan
from shardlab.parallel.partial import declare_partial
from shardlab.parallel.partial import sum_partial_gradients as sum_partial_gradients
from shardlab.parallel.shards import cut_parameter
from shardlab.parallel.vocab_loss import in_own_slice, own_range
from shardlab.parallel.vocab_loss import vocab_parallel_loss as vocab_parallel_loss
from shardlab.torch_private import has_hooks


def _summed(term: Tensor, group: ProcessGroup | None) -> Tensor:
    total = term.clone(memory_format=torch.contiguous_format)  # autograd may share the original
    dist.all_reduce(total, group=group)
    return total


class CopyToRanks(torch.autograd.Function):
    """Megatron-LM's f: nothing going forward, all-reduce going back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup | None) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _summed(grad, ctx.group), None  # each rank saw only its own slice's effect


class SumAcrossRanks(torch.autograd.Function):
    """Megatron-LM's g: all-reduce going forward, nothing going back."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, group: ProcessGroup | None) -> Tensor:
        return _summed(term, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None  # every rank already holds the whole gradient


@dataclass(frozen=True)
class Borders:
    """How activations enter and leave a region. Sequence parallelism has other borders."""

    group: ProcessGroup | None

    def enter(self, x: Tensor) -> Tensor:
        return CopyToRanks.apply(x, self.group)

    def leave(self, term: Tensor) -> Tensor:
        return SumAcrossRanks.apply(term, self.group)

    def columns(self, x: Tensor, *linears: Any) -> list[Tensor]:
        x = self.enter(x)  # once for q, k and v: autograd adds their gradients before f reduces
        return [F.linear(x, linear.weight, linear.bias) for linear in linears]


class ColumnParallelLinear(nn.Linear):
    """The whole input in, and this rank's slice of the outputs out. It takes `whole` over."""

    borders: Borders

    def __init__(self, whole: nn.Linear, borders: Borders, sections: tuple[int, ...] = ()) -> None:
        vars(self).update(vars(whole), borders=borders)
        cut_parameter(self, "weight", 0, borders.group, sections)  # nn.Linear keeps (out, in)
        if self.bias is not None:
            cut_parameter(self, "bias", 0, borders.group, sections)

    def forward(self, x: Tensor) -> Tensor:
        return self.borders.columns(x, self.own())[0]

    def own(self) -> Any:
        """What has the `weight` and `bias` that this rank multiplies by."""
        return self

    def together(self, x: Tensor, layers: Sequence[Any]) -> list[Tensor]:
        """For `shared_input`: layers that read the same `x` enter their region once."""
        are_columns = all(isinstance(layer, ColumnParallelLinear) for layer in layers)
        if are_columns and not any(map(has_hooks, layers)):
            return self.borders.columns(x, *(layer.own() for layer in layers))
        return [layer(x) for layer in layers]

    def extra_repr(self) -> str:
        outputs = f"{len(self.weight)} of {self.out_features}"
        return f"in_features={self.in_features}, out_features={outputs}"


class SharedHeadsLinear(ColumnParallelLinear):
    """Keys or values, where the ranks cannot share the KV heads out: there are too few.

    The layer stays whole, and is small. A rank computes only the heads that its queries attend
    to, so its gradient is partial.
    """

    def __init__(self, whole: nn.Linear, borders: Borders, head_dim: int, heads: list[int]) -> None:
        vars(self).update(vars(whole), borders=borders)
        self.head_dim, self.heads = head_dim, heads
        for name, _ in list(self.named_parameters()):
            declare_partial(self, name, borders.group)

    def own(self) -> Any:
        def rows(param: Tensor) -> Tensor:
            by_head = param.split(self.head_dim)
            return torch.cat([by_head[head] for head in self.heads])

        bias = None if self.bias is None else rows(self.bias)
        return SimpleNamespace(weight=rows(self.weight), bias=bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, heads={self.heads}"


class RowParallelLinear(nn.Linear):
    """This rank's slice of the inputs in, and the sum over the ranks out."""

    borders: Borders

    def __init__(self, whole: nn.Linear, borders: Borders) -> None:
        vars(self).update(vars(whole), borders=borders)
        cut_parameter(self, "weight", 1, borders.group)

    def forward(self, x: Tensor) -> Tensor:
        total = self.borders.leave(F.linear(x, self.weight))
        return total if self.bias is None else total + self.bias  # after the sum, so only once

    def extra_repr(self) -> str:
        inputs = f"{self.weight.size(1)} of {self.in_features}"
        return f"in_features={inputs}, out_features={self.out_features}"


class VocabParallelEmbedding(nn.Embedding):
    """This rank's rows of the table. It gives zeros for other tokens, and the ranks' terms add."""

    borders: Borders

    def __init__(self, whole: nn.Embedding, borders: Borders) -> None:
        vars(self).update(vars(whole), borders=borders)
        cut_parameter(self, "weight", 0, borders.group)

    def forward(self, tokens: Tensor) -> Tensor:
        rows, here = in_own_slice(tokens, self.num_embeddings, self.borders.group)
        start, stop = own_range(self.num_embeddings, self.borders.group)
        padding = self.padding_idx
        own_padding = padding - start if padding is not None and start <= padding < stop else None
        return self.borders.leave(F.embedding(rows, self.weight, own_padding) * here.unsqueeze(-1))

    def extra_repr(self) -> str:
        return f"{len(self.weight)} of {self.num_embeddings}, {self.embedding_dim}"


def apply_tensor_parallel(
    module: nn.Module, group: ProcessGroup | None = None, plan: Plan | None = None
) -> None:
    """Cut a model, or any part of one, over `group`. Its logits become this rank's columns.

    `plan` gives roles to layers that declare none: see `plans.py`. With experts, any part whose
    role is "partial", or KV heads that the ranks do not divide, call
    `sum_partial_gradients` before the optimizer's step.
    """
    parts = parts_to_cut(module, plan, group, "tensor parallelism")
    require_one_seed(module, group)
    swap_layers(module, parts, Borders(group))


def swap_layers(module: nn.Module, parts: list[Part], borders: Borders) -> None:
    """Put a parallel layer in the place of each part that has a role in a region."""
    rank, ranks = dist.get_rank(borders.group), dist.get_world_size(borders.group)
    shared, sections = shared_heads(parts, rank, ranks), fused_sections(parts, ranks)
    with keeping_ties(module):
        for part in parts:
            match part.role, part.value:
                case "heads", whole if part in shared:
                    part.replace(SharedHeadsLinear(whole, borders, *shared[part]))
                case "column" | "heads" | "vocab", nn.Linear() as whole:
                    part.replace(ColumnParallelLinear(whole, borders))
                case "gate_up" | "qkv", whole:
                    part.replace(ColumnParallelLinear(whole, borders, sections[part]))
                case "row", nn.Linear() as whole:
                    part.replace(RowParallelLinear(whole, borders))
                case "vocab", nn.Embedding() as whole:
                    part.replace(VocabParallelEmbedding(whole, borders))
                case "column" | "row", nn.Parameter():  # a stack of experts: (experts, out, in)
                    dim = -2 if part.role == "column" else -1
                    cut_parameter(part.owner, part.name, dim, borders.group)
                case "mixture", mixture:
                    _make_one_region(mixture, borders)
                case "partial", _:
                    for layer, name in part.parameters():
                        declare_partial(layer, name, borders.group)


@dataclass(frozen=True)
class _Region:
    """Hooks that put a whole layer inside one region."""

    borders: Borders

    def before(self, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self.borders.enter(inputs[0]), *inputs[1:]

    def after(self, _layer: nn.Module, _inputs: object, term: Tensor) -> Tensor:
        return self.borders.leave(term)


def _make_one_region(mixture: Any, borders: Borders) -> None:
    """Every rank routes alike, and gates its own terms of the experts' outputs."""
    region = _Region(borders)
    mixture.register_forward_pre_hook(region.before)
    mixture.register_forward_hook(region.after)
    # Every rank finds the whole balancing loss, and their gradients will be summed.
    mixture.balance_copies = dist.get_world_size(borders.group)
