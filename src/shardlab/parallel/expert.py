"""Expert parallelism: each rank holds some of the experts, and tokens travel to them.

The ranks of the group have different tokens, as under data parallelism. An expert's gradient is
complete after backward, because every token that chose it came to its rank. The gradients of all
other parameters must still be summed over the group.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.errors import InputError
from shardlab.model import Dispatcher
from shardlab.parallel.all_to_all import all_to_all
from shardlab.parallel.engine.plans import Plan, find_parts, require_roles
from shardlab.parallel.engine.slicing import require_ranks_divide
from shardlab.parallel.shards import cut_parameter


class _WayBack(NamedTuple):
    slots: Tensor  # those that were sent, in the order sent
    send: list[int]  # how many went to each rank
    receive: list[int]  # how many came from each
    order: Tensor  # how those that came were sorted by expert


class AllToAllDispatcher(Dispatcher):
    """Takes each slot, which is one of a token's choices, to the rank of its expert and back."""

    def __init__(self, group: ProcessGroup | None = None, capacity: float | None = None) -> None:
        super().__init__()
        self.group, self.capacity = group, capacity

    def dispatch(self, tokens: Tensor, chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Any]:
        ranks = dist.get_world_size(self.group)
        expert_of, slots = chosen.flatten().sort(stable=True)  # by expert, and so by rank too
        counts = expert_of.bincount(minlength=experts)
        if self.capacity is not None:
            limit = math.ceil(self.capacity * len(slots) / experts)
            first_of_expert = counts.cumsum(0) - counts
            place = torch.arange(len(slots), device=slots.device) - first_of_expert[expert_of]
            slots, counts = slots[place < limit], counts.clamp(max=limit)

        # A receiver must size its buffer, so the counts travel first: (ranks, own experts).
        leaving = counts.view(ranks, -1)
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=self.group)
        send, receive = torch.stack([leaving, arriving]).sum(-1).tolist()
        token_of = slots // chosen.size(-1)
        rows = all_to_all(tokens.index_select(0, token_of), send, receive, self.group)

        # Rows arrive sorted by sender, and the experts want them sorted by expert.
        own_experts = torch.arange(experts // ranks, device=rows.device).repeat(ranks)
        order = own_experts.repeat_interleave(arriving.flatten(), output_size=len(rows))
        order = order.argsort(stable=True)
        return _Permute.apply(rows, order), arriving.sum(0), _WayBack(slots, send, receive, order)

    def combine(self, rows: Tensor, gates: Tensor, way_back: Any) -> Tensor:
        slots, send, receive, order = way_back
        rows = all_to_all(_Permute.apply(rows, order.argsort()), receive, send, self.group)
        gated = rows * gates.flatten().index_select(0, slots).unsqueeze(-1)
        return _SumByToken.apply(gated, slots // gates.size(-1), gates.shape[:-1].numel())

    def extra_repr(self) -> str:
        return f"ranks={dist.get_world_size(self.group)}, capacity={self.capacity}"


def apply_expert_parallel(
    module: nn.Module,
    group: ProcessGroup | None = None,
    capacity: float | None = None,
    plan: Plan | None = None,
) -> None:
    """Share the experts of a model, or of any part of one, out over `group`.

    With `capacity`, an expert takes from each rank at most that many times an even share of the
    rank's slots, earliest tokens first. A dropped slot adds nothing to its token's output.
    `plan` gives the role "mixture" to layers that do not declare it: see `plans.py`.
    """
    if capacity is not None and not 0 < capacity < math.inf:
        raise InputError(f"a capacity of {capacity} is no positive number; use None for no limit")
    parts = find_parts(module, plan)
    require_roles(module, parts, ["mixture"], "expert parallelism")
    mixtures = [part.value for part in parts if part.role == "mixture"]
    for mixture in mixtures:
        _check(mixture, dist.get_world_size(group))
    for mixture in mixtures:
        mixture.dispatcher = AllToAllDispatcher(group, capacity)
        for name, _ in list(mixture.experts.named_parameters()):
            cut_parameter(mixture.experts, name, 0, group)


def _check(mixture: nn.Module, ranks: int) -> None:
    dispatcher, experts = getattr(mixture, "dispatcher", None), getattr(mixture, "experts", None)
    if isinstance(dispatcher, AllToAllDispatcher):
        raise InputError("these experts are already shared out; apply expert parallelism once")
    if type(dispatcher) is not Dispatcher or experts is None or list(experts.children()):
        raise InputError(
            f"this {type(mixture).__name__} needs what MoE has: a plain Dispatcher as "
            "`dispatcher`, and `experts` whose own parameters are stacked on dimension 0"
        )
    for stacked in experts.parameters():
        require_ranks_divide(len(stacked), "experts", ranks)


class _Permute(torch.autograd.Function):
    """`rows[order]`. Autograd's own backward would add into zeros, in case a row is taken twice."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.index_select(0, ctx.saved_tensors[0].argsort()), None


class _SumByToken(torch.autograd.Function):
    """`index_add` into zeros, which would keep `rows` alive until backward only for their shape."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, token_of: Tensor, tokens: int) -> Tensor:
        ctx.save_for_backward(token_of)
        return rows.new_zeros(tokens, rows.size(1)).index_add_(0, token_of, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.saved_tensors[0]), None, None
