"""What sequence parallelism adds to the layers of `tensor_layers.py`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.parallel.engine.dropout import separate_dropout
from shardlab.parallel.engine.plan_checks import checked_parts
from shardlab.parallel.engine.plans import Plan, refuse_transformers
from shardlab.parallel.engine.sharding import declare_partial
from shardlab.parallel.engine.sizes import require_length_divides
from shardlab.parallel.engine.tensor_layers import Region, WeightAndBias, replace_layers
from shardlab.parallel.shards import cuts
from shardlab.parallel.split_backward import defer

Pending = Callable[[], Tensor]  # call it once, to wait for a collective and get its result


def _start_gather(x: Tensor, group: ProcessGroup | None) -> Pending:
    """Start an all-gather from (b, s/p, h) to (b, s, h)."""
    gathered = x.new_empty(dist.get_world_size(group), *x.shape)
    work = dist.all_gather_single(gathered.flatten(0, 1), x.contiguous(), group, async_op=True)

    def finish() -> Tensor:
        work.wait()
        return gathered.transpose(0, 1).flatten(1, 2)

    return finish


def _start_scatter(summand: Tensor, group: ProcessGroup | None) -> Pending:
    """Start a reduce-scatter from (b, s, h) to (b, s/p, h)."""
    by_rank = summand.unflatten(1, (dist.get_world_size(group), -1)).transpose(0, 1).contiguous()
    shard = torch.empty_like(by_rank[0])
    work = dist.reduce_scatter_single(shard, by_rank.flatten(0, 1), group=group, async_op=True)

    def finish() -> Tensor:
        work.wait()
        return shard

    return finish


class GatheredLinears(torch.autograd.Function):
    """An all-gather and then column-parallel layers, which saves only the input's shard.

    Backward gathers the input again, while it computes the input's gradient. It reduce-scatters
    that gradient while it computes the weights' gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, group: ProcessGroup | None, *params: Tensor
    ) -> tuple[Tensor, ...]:
        weights, biases = params[::2], params[1::2]
        ctx.group, ctx.weights = group, weights  # recomputation would unpack detached copies
        ctx.save_for_backward(x)
        wait_for_input = _start_gather(x, group)
        full = wait_for_input()
        return tuple(F.linear(full, weight, bias) for weight, bias in zip(weights, biases))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weights = ctx.saved_tensors, ctx.weights
        gather = _start_gather(x, ctx.group)
        rows = [grad.flatten(0, 1) for grad in grads]  # (b × s, out/p)
        dtype = rows[0].dtype  # under autocast, this differs from the weights'
        grad_x = rows[0] @ weights[0].to(dtype)
        for grad, weight in zip(rows[1:], weights[1:]):
            grad_x.addmm_(grad, weight.to(dtype))
        full = gather().flatten(0, 1).to(dtype)
        scatter = _start_scatter(grad_x.unflatten(0, grads[0].shape[:2]), ctx.group)
        del gather, grad_x
        param_grads: list[Tensor | None] = []
        needs = ctx.needs_input_grad
        for grad, weight, needs_weight, needs_bias in zip(rows, weights, needs[2::2], needs[3::2]):
            matmul = partial(torch.mm, grad.T, full)  # a zero-bubble schedule leaves it for W
            param_grads.append(defer(weight, matmul) if needs_weight else None)
            param_grads.append(grad.sum(0) if needs_bias else None)
        return scatter(), None, *param_grads


class SequenceRegion(Region):
    """A region that saves only this rank's shard of its input."""

    def leave(self, partial: Tensor) -> Tensor:
        _require_even_shards(partial.size(1), self.group)
        return super().leave(partial)

    def column_linears(self, x: Tensor, linears: Sequence[WeightAndBias]) -> list[Tensor]:
        params = (param for weight_and_bias in linears for param in weight_and_bias)
        return list(GatheredLinears.apply(x, self.group, *params))


def shard_sequence(module: nn.Module, plan: Plan | None, region: SequenceRegion) -> None:
    """The work of `apply_sequence_parallel`."""
    group = region.group
    reason = (
        "it builds its positions and mask for the tokens that a rank holds, not the full sequence"
    )
    refuse_transformers(module, "sequence parallelism", reason)
    parts = checked_parts(module, plan, group, "sequence parallelism")
    replace_layers(module, parts, region)
    for part in parts:
        if part.role == "position table":
            part.value.register_forward_pre_hook(partial(_local_positions, group))
    separate_dropout(module, group)
    for layer in module.modules():
        for name, param in layer.named_parameters(recurse=False):
            if not any(cut.group is group for cut in cuts(param)):
                declare_partial(layer, name, group)  # it sees 1/p of the tokens, as a norm does


def _local_positions(
    group: ProcessGroup | None, _table: nn.Module, inputs: tuple[Tensor]
) -> Tensor:
    (positions,), ranks = inputs, dist.get_world_size(group)
    _require_even_shards(positions.size(-1), group)
    return positions.chunk(ranks, -1)[dist.get_rank(group)]


def _require_even_shards(length: int, group: ProcessGroup | None) -> None:
    ranks = dist.get_world_size(group)
    require_length_divides(length, ranks, "one for each sequence-parallel rank")
