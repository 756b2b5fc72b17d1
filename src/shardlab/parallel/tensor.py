"""Tensor parallelism (Megatron-LM): each rank holds a shard of every weight matrix.

For an MLP, Y = GELU(X A) B, split A by columns and B by rows over the ranks i:

    Y = Σ_i GELU(X A_i) B_i

Every rank has all of X, and computes one partial sum without any communication. An all-reduce then
adds the partial sums. In the backward pass, the gradient of X needs an all-reduce too.

We call the work from a column-parallel layer to a row-parallel layer a *region*. Attention is one
region, split by heads, and the MLP is another. So a block needs two all-reduces in each pass.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.parallel.engine.plan_checks import checked_parts, require_one_seed
from shardlab.parallel.engine.plans import Plan
from shardlab.parallel.engine.tensor_layers import Region, replace_layers
from shardlab.parallel.partial import sum_partial_gradients as sum_partial_gradients
from shardlab.parallel.vocab_loss import vocab_parallel_loss as vocab_parallel_loss

# The plain version. It uses only torch.


def all_reduce_copy(partial: Tensor, group: ProcessGroup | None) -> Tensor:
    total = partial.clone(memory_format=torch.contiguous_format)  # autograd may share the original
    dist.all_reduce(total, group=group)
    return total


class CopyToRanks(torch.autograd.Function):
    """Megatron-LM's f, at the start of a region: identity forward, all-reduce backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup | None) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_reduce_copy(grad, ctx.group), None  # each rank's grad covers only its shard


class SumAcrossRanks(torch.autograd.Function):
    """Megatron-LM's g, at the end of a region: all-reduce forward, identity backward."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: ProcessGroup | None) -> Tensor:
        return all_reduce_copy(partial, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None  # every rank already holds the full gradient


def plain_tensor_parallel_mlp(
    x: Tensor, up: Tensor, down: Tensor, group: ProcessGroup | None = None
) -> Tensor:
    """An MLP on p ranks. `x` and the result are (b, s, h), and are the same on every rank.

    `up` (ffn/p, h) and `down` (h, ffn/p) are this rank's shards of the two weights.
    """
    x = CopyToRanks.apply(x, group)
    hidden = F.gelu(F.linear(x, up))  # column-parallel: (b, s, ffn/p)
    partial = F.linear(hidden, down)  # row-parallel: (b, s, h), one partial sum
    return SumAcrossRanks.apply(partial, group)


# The general version puts the same f and g around every region of any model.


def apply_tensor_parallel(
    module: nn.Module, group: ProcessGroup | None = None, plan: Plan | None = None
) -> None:
    """Shard the matrices of a model, or of any part of one, over `group`, in place.

    The model then returns this rank's shard of the logits, which `vocab_parallel_loss` takes.
    `plan` gives roles, such as "column" and "row", to layers that have no `parallel_plan`.

    Call `sum_partial_gradients` before the optimizer step if the model has experts, a layer with
    the role "partial", or a number of KV heads that is not divisible by the number of ranks.
    """
    parts = checked_parts(module, plan, group, "tensor parallelism")
    require_one_seed(module, group)
    replace_layers(module, parts, Region(group, start=CopyToRanks, end=SumAcrossRanks))
