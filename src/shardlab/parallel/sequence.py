"""Sequence parallelism (Korthikanti et al.): shard the tokens between tensor-parallel regions.

    all-reduce = reduce-scatter, then all-gather

Tensor parallelism ends each region with an all-reduce (see `tensor.py`). Here a region ends with
only the reduce-scatter, which leaves each of the p ranks with 1/p of the sequence. Norms, dropout
and residual sums work on each token separately, so they need no more. The all-gather moves to the
start of the next region. The bytes sent are the same, and those layers save 1/p of the activations.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.parallel.engine.plans import Plan
from shardlab.parallel.engine.sequence_layers import SequenceRegion, shard_sequence

# The plain version. It uses only torch.


def all_gather_sequence(x: Tensor, group: ProcessGroup | None) -> Tensor:
    """Join every rank's (b, s/p, h) into (b, s, h)."""
    gathered = x.new_empty(dist.get_world_size(group), *x.shape)  # collectives join on dimension 0
    dist.all_gather_single(gathered.flatten(0, 1), x.contiguous(), group)
    return gathered.transpose(0, 1).flatten(1, 2)


def reduce_scatter_sequence(partial: Tensor, group: ProcessGroup | None) -> Tensor:
    """Sum every rank's (b, s, h), and return this rank's (b, s/p, h) of the sum."""
    by_rank = partial.unflatten(1, (dist.get_world_size(group), -1)).transpose(0, 1).contiguous()
    shard = torch.empty_like(by_rank[0])
    dist.reduce_scatter_single(shard, by_rank.flatten(0, 1), group=group)
    return shard


class GatherSequence(torch.autograd.Function):
    """The paper's g, at the start of a region: all-gather forward, reduce-scatter backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup | None) -> Tensor:
        ctx.group = group
        return all_gather_sequence(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return reduce_scatter_sequence(grad, ctx.group), None


class ScatterSequence(torch.autograd.Function):
    """The paper's ḡ, at the end of a region: reduce-scatter forward, all-gather backward."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: ProcessGroup | None) -> Tensor:
        ctx.group = group
        return reduce_scatter_sequence(partial, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_gather_sequence(grad, ctx.group), None


def plain_sequence_parallel_mlp(
    x: Tensor, norm: nn.Module, up: Tensor, down: Tensor, group: ProcessGroup | None = None
) -> Tensor:
    """x + MLP(norm(x)) on p ranks. `x` and the result are this rank's tokens, (b, s/p, h).

    `up` (ffn/p, h) and `down` (h, ffn/p) are this rank's shards of the two weights. `norm` is
    replicated but sees only this rank's tokens, so all-reduce its gradients after backward.
    """
    full = GatherSequence.apply(norm(x), group)  # (b, s, h)
    partial = F.linear(F.gelu(F.linear(full, up)), down)  # (b, s, h), one partial sum
    return x + ScatterSequence.apply(partial, group)


# The general version. Above, `F.linear` saves the gathered input for backward. The general version
# saves only the shard, and gathers it again during backward.


def apply_sequence_parallel(
    module: nn.Module, group: ProcessGroup | None = None, plan: Plan | None = None
) -> None:
    """Apply tensor and sequence parallelism to a model, or to any part of one, in place.

    Tokens and logits keep their full length, and blocks take and return (b, s/p, h). `plan` is as
    for `apply_tensor_parallel`. Call `sum_partial_gradients` before the optimizer step.
    """
    shard_sequence(module, plan, SequenceRegion(group, start=GatherSequence, end=ScatterSequence))
