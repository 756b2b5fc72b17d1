"""The sharded layers that replace a model's own under tensor and sequence parallelism.

The two strategies use the same layers. They differ only in their `Region`, which is the
communication before a column-parallel layer and after a row-parallel layer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.parallel.engine.plan_checks import fused_sections, keeping_ties, replicated_kv_heads
from shardlab.parallel.engine.plans import Part
from shardlab.parallel.engine.sharding import declare_partial, shard_parameter
from shardlab.parallel.vocab_loss import local_indices, local_range
from shardlab.torch_private import has_hooks

WeightAndBias = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class Region:
    """The autograd functions at the `start` and the `end` of a region. Each takes (x, group)."""

    group: ProcessGroup | None
    start: type[torch.autograd.Function]
    end: type[torch.autograd.Function]

    def enter(self, x: Tensor) -> Tensor:
        return self.start.apply(x, self.group)

    def leave(self, partial: Tensor) -> Tensor:
        return self.end.apply(partial, self.group)

    def column_linears(self, x: Tensor, linears: Sequence[WeightAndBias]) -> list[Tensor]:
        """Enter the region once, and apply each linear layer to the result."""
        x = self.enter(x)  # autograd adds the layers' gradients, so backward reduces only once
        return [F.linear(x, weight, bias) for weight, bias in linears]


class ParallelLayer(nn.Module):
    """A layer that replaces `unsharded`, and keeps its parameters, hooks and other attributes."""

    def __init__(self, unsharded: nn.Module, region: Region) -> None:
        # nn.Linear's and nn.Embedding's constructors would allocate new full-size weights.
        vars(self).update(vars(unsharded))
        self.region = region


class ColumnParallelLinear(ParallelLayer, nn.Linear):
    """Y_i = X W_iᵀ + b_i: takes the full input, and returns this rank's shard of the outputs.

    A fused layer passes the sizes of its `sections`, such as gate and up. Each is sharded.
    """

    def __init__(
        self, unsharded: nn.Linear, region: Region, sections: tuple[int, ...] = ()
    ) -> None:
        super().__init__(unsharded, region)
        shard_parameter(self, "weight", 0, region.group, sections)  # nn.Linear stores (out, in)
        if self.bias is not None:
            shard_parameter(self, "bias", 0, region.group, sections)

    def forward(self, x: Tensor) -> Tensor:
        return self.region.column_linears(x, [self.local_parameters()])[0]

    def local_parameters(self) -> WeightAndBias:
        return self.weight, self.bias

    def forward_together(self, x: Tensor, layers: Sequence[Any]) -> list[Tensor]:
        """For `shared_input`: apply layers that read the same `x`, with one collective for all."""
        are_columns = all(isinstance(layer, ColumnParallelLinear) for layer in layers)
        if are_columns and not any(map(has_hooks, layers)):
            return self.region.column_linears(x, [layer.local_parameters() for layer in layers])
        return [layer(x) for layer in layers]

    def extra_repr(self) -> str:
        outputs = f"{len(self.weight)} of {self.out_features}"
        return f"in_features={self.in_features}, out_features={outputs}"


class SharedHeadsLinear(ColumnParallelLinear):
    """The k or v projection, where the ranks do not divide the number of KV heads.

    The layer is small, and stays replicated. A rank computes only the `heads` that its queries
    attend to, so its gradient is a partial sum.
    """

    def __init__(
        self, unsharded: nn.Linear, region: Region, head_dim: int, heads: list[int]
    ) -> None:
        ParallelLayer.__init__(self, unsharded, region)
        self.head_dim, self.heads = head_dim, heads
        for name, _ in list(self.named_parameters()):
            declare_partial(self, name, region.group)

    def local_parameters(self) -> WeightAndBias:
        def select_heads(param: Tensor) -> Tensor:
            by_head = param.split(self.head_dim)
            return torch.cat([by_head[head] for head in self.heads])

        bias = None if self.bias is None else select_heads(self.bias)
        return select_heads(self.weight), bias

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, heads={self.heads}"


class RowParallelLinear(ParallelLayer, nn.Linear):
    """Y = Σ_i X_i W_iᵀ + b: takes this rank's shard of the inputs, and sums over the ranks."""

    def __init__(self, unsharded: nn.Linear, region: Region) -> None:
        super().__init__(unsharded, region)
        shard_parameter(self, "weight", 1, region.group)

    def forward(self, x: Tensor) -> Tensor:
        total = self.region.leave(F.linear(x, self.weight))
        return total if self.bias is None else total + self.bias  # after the sum, so only once

    def extra_repr(self) -> str:
        inputs = f"{self.weight.size(1)} of {self.in_features}"
        return f"in_features={inputs}, out_features={self.out_features}"


class VocabParallelEmbedding(ParallelLayer, nn.Embedding):
    """Holds some rows of the embedding matrix. Other tokens get zeros, and the ranks then sum."""

    def __init__(self, unsharded: nn.Embedding, region: Region) -> None:
        super().__init__(unsharded, region)
        shard_parameter(self, "weight", 0, region.group)

    def forward(self, tokens: Tensor) -> Tensor:
        rows, is_local = local_indices(tokens, self.num_embeddings, self.region.group)
        start, stop = local_range(self.num_embeddings, self.region.group)
        padding = self.padding_idx
        padding = padding - start if padding is not None and start <= padding < stop else None
        return self.region.leave(F.embedding(rows, self.weight, padding) * is_local.unsqueeze(-1))

    def extra_repr(self) -> str:
        return f"{len(self.weight)} of {self.num_embeddings}, {self.embedding_dim}"


def replace_layers(module: nn.Module, parts: list[Part], region: Region) -> None:
    """Replace each part of `module` by the sharded layer that its role calls for."""
    rank, ranks = dist.get_rank(region.group), dist.get_world_size(region.group)
    kv_heads, sections = replicated_kv_heads(parts, rank, ranks), fused_sections(parts, ranks)
    with keeping_ties(module):
        for part in parts:
            match part.role, part.value:
                case "heads", layer if part in kv_heads:
                    part.replace(SharedHeadsLinear(layer, region, *kv_heads[part]))
                case "column" | "heads" | "vocab", nn.Linear() as layer:
                    part.replace(ColumnParallelLinear(layer, region))
                case "gate_up" | "qkv", layer:
                    part.replace(ColumnParallelLinear(layer, region, sections[part]))
                case "row", nn.Linear() as layer:
                    part.replace(RowParallelLinear(layer, region))
                case "vocab", nn.Embedding() as layer:
                    part.replace(VocabParallelEmbedding(layer, region))
                case "column" | "row", nn.Parameter():  # a stack of experts: (experts, out, in)
                    dim = -2 if part.role == "column" else -1
                    shard_parameter(part.owner, part.name, dim, region.group)
                case "mixture", moe:
                    _put_in_region(moe, region)
                case "partial", _:
                    for layer, name in part.parameters():
                        declare_partial(layer, name, region.group)


@dataclass(frozen=True)
class _RegionHooks:
    """Forward hooks that put a layer inside one region. Unlike closures, they can be pickled."""

    region: Region

    def before(self, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self.region.enter(inputs[0]), *inputs[1:]

    def after(self, _layer: nn.Module, _inputs: object, partial: Tensor) -> Tensor:
        return self.region.leave(partial)


def _put_in_region(moe: Any, region: Region) -> None:
    """Every rank routes all the tokens, and applies the gates to its partial expert outputs."""
    hooks = _RegionHooks(region)
    moe.register_forward_pre_hook(hooks.before)
    moe.register_forward_hook(hooks.after)
    # Every rank computes the full auxiliary loss, and the routers' gradients will be summed.
    moe.balance_copies = dist.get_world_size(region.group)
