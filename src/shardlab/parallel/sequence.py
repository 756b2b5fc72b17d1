"""Sequence parallelism (Korthikanti et al.): between tensor-parallel regions, split the tokens.

An all-reduce is a reduce-scatter and then an all-gather. Stopping halfway leaves each rank 1/p of
the sequence, which is all that norms, dropout and residual sums need. The gather waits until the
next region begins.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.parallel.engine.plan_checks import parts_to_cut
from shardlab.parallel.engine.plans import Plan, refuse_transformers
from shardlab.parallel.engine.slicing import require_length_divides, separate_dropout
from shardlab.parallel.partial import declare_partial
from shardlab.parallel.shards import cuts
from shardlab.parallel.split_backward import defer
from shardlab.parallel.tensor import Borders, swap_layers

Pending = Callable[[], Tensor]  # call it once, to wait for a collective and take its result


def _start_gather(x: Tensor, group: ProcessGroup | None) -> Pending:
    """(b, s/p, h) to (b, s, h). Collectives join on dimension 0, so ranks come first in flight."""
    gathered = x.new_empty(dist.get_world_size(group), *x.shape)
    work = dist.all_gather_single(gathered.flatten(0, 1), x.contiguous(), group, async_op=True)

    def finish() -> Tensor:
        work.wait()
        return gathered.transpose(0, 1).flatten(1, 2)

    return finish


def _start_scatter(term: Tensor, group: ProcessGroup | None) -> Pending:
    """(b, s, h) to this rank's (b, s/p, h) of the sum over ranks."""
    _require_even_shards(term.size(1), group)
    by_rank = term.unflatten(1, (dist.get_world_size(group), -1)).transpose(0, 1).contiguous()
    own = torch.empty_like(by_rank[0])
    work = dist.reduce_scatter_single(own, by_rank.flatten(0, 1), group=group, async_op=True)

    def finish() -> Tensor:
        work.wait()
        return own

    return finish


class GatherSequence(torch.autograd.Function):
    """The paper's g: all-gather going forward, reduce-scatter going back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup | None) -> Tensor:
        ctx.group = group
        return _start_gather(x, group)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _start_scatter(grad, ctx.group)(), None


class ScatterSequence(torch.autograd.Function):
    """The paper's ḡ: reduce-scatter going forward, all-gather going back."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, group: ProcessGroup | None) -> Tensor:
        ctx.group = group
        return _start_scatter(term, group)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _start_gather(grad, ctx.group)(), None


class GatheredLinears(torch.autograd.Function):
    """g and then column layers, saving the input's shard where `F.linear` would save the whole.

    Backward must gather again. That gather, and g's reduce-scatter, each run under a product.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, group: ProcessGroup | None, *params: Tensor
    ) -> tuple[Tensor, ...]:
        weights, biases = params[::2], params[1::2]
        ctx.group, ctx.weights = group, weights  # recomputation would unpack detached copies
        ctx.save_for_backward(x)
        whole = _start_gather(x, group)()
        return tuple(F.linear(whole, weight, bias) for weight, bias in zip(weights, biases))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weights = ctx.saved_tensors, ctx.weights
        gather = _start_gather(x, ctx.group)
        rows = [grad.flatten(0, 1) for grad in grads]  # (b × s, out/p)
        dtype = rows[0].dtype  # under autocast, not that of the weights
        term = rows[0] @ weights[0].to(dtype)
        for grad, weight in zip(rows[1:], weights[1:]):
            term.addmm_(grad, weight.to(dtype))
        whole = gather().flatten(0, 1).to(dtype)
        scatter = _start_scatter(term.unflatten(0, grads[0].shape[:2]), ctx.group)
        del gather, term
        found: list[Tensor | None] = []
        needs = ctx.needs_input_grad
        for grad, weight, needs_weight, needs_bias in zip(rows, weights, needs[2::2], needs[3::2]):
            product = partial(torch.mm, grad.T, whole)  # a zero-bubble schedule leaves it for W
            found.append(defer(weight, product) if needs_weight else None)
            found.append(grad.sum(0) if needs_bias else None)
        return scatter(), None, *found


class SequenceBorders(Borders):
    def enter(self, x: Tensor) -> Tensor:
        return GatherSequence.apply(x, self.group)

    def leave(self, term: Tensor) -> Tensor:
        return ScatterSequence.apply(term, self.group)

    def columns(self, x: Tensor, *linears: Any) -> list[Tensor]:
        """As `enter` and then each layer, but it saves only this rank's shard of `x`."""
        params = (param for linear in linears for param in (linear.weight, linear.bias))
        return list(GatheredLinears.apply(x, self.group, *params))


def apply_sequence_parallel(
    module: nn.Module, group: ProcessGroup | None = None, plan: Plan | None = None
) -> None:
    """Tensor parallelism with the sequence split between regions, for a model or any part of one.

    Tokens and logits keep their whole length; blocks take and return (b, s/p, h). `plan` is as for
    tensor parallelism. Call `sum_partial_gradients` before the optimizer's step.
    """
    reason = (
        "it builds its positions and mask for the tokens that a rank holds, not the full sequence"
    )
    refuse_transformers(module, "sequence parallelism", reason)
    parts = parts_to_cut(module, plan, group, "sequence parallelism")
    swap_layers(module, parts, SequenceBorders(group))
    for part in parts:
        if part.role == "position table":
            part.value.register_forward_pre_hook(partial(_own_positions, group))
    separate_dropout(module, group)
    for layer in module.modules():
        for name, param in layer.named_parameters(recurse=False):
            if not any(cut.group is group for cut in cuts(param)):
                declare_partial(layer, name, group)  # it sees 1/p of the tokens, as a norm does


def _own_positions(group: ProcessGroup | None, _table: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    (positions,), ranks = inputs, dist.get_world_size(group)
    _require_even_shards(positions.size(-1), group)
    return positions.chunk(ranks, -1)[dist.get_rank(group)]


def _require_even_shards(length: int, group: ProcessGroup | None) -> None:
    ranks = dist.get_world_size(group)
    require_length_divides(length, ranks, "one for each sequence-parallel rank")
