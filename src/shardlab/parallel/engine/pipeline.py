"""The interpreter that runs any valid pipeline schedule.

The schedule says what each rank computes. `plan_messages` says when to post each send and receive,
and when to wait for it.

An overlapped pair, as in DualPipe, runs its F and then its B on one stream. Its messages overlap
with other work, but its two halves do not overlap with each other, so here FB = F + B.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed import ProcessGroup

from shardlab.errors import InputError
from shardlab.parallel import copies
from shardlab.parallel.copies import Copies, find_copies, sum_across, without_earlier_gradients
from shardlab.parallel.engine.layer_context import call_with_context
from shardlab.parallel.split_backward import SplitBackward
from shardlab.schedule import Action, Costs, Schedule
from shardlab.schedule.messages import Instruction, Message, consumer, plan_messages
from shardlab.trace import span

Hook = Callable[[Action], object]


class Pipeline:
    """Runs this rank's part of a schedule. Every rank of `group` builds one, and calls `step`.

    `stages` maps each stage number in `schedule.placement[rank]` to its module. If the first and
    last stages share a weight, each must have it in an attribute `tied`, as the stages from
    `partition.cut` do. `costs` affect when receives are posted, but never the gradients.
    """

    def __init__(
        self,
        schedule: Schedule,
        stages: Mapping[int, nn.Module],
        group: ProcessGroup | None = None,
        *,
        costs: Costs | None = None,
    ) -> None:
        self.schedule, self.stages, self.group = schedule, dict(stages), group
        self.rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        if ranks != schedule.ranks:
            raise InputError(f"the schedule is for {schedule.ranks} ranks: run it on as many")
        if set(stages) != set(held := schedule.placement[self.rank]):
            raise InputError(f"rank {self.rank} runs stages {list(held)}, not {sorted(stages)}")
        self.instructions, self._costs = plan_messages(schedule, costs)[self.rank], costs
        self.split_backwards = {
            action for action in schedule.actions(self.rank) if action.kind == "I"
        }
        # A stage's last action is a B or a W, after which its gradients on this rank are complete.
        last_of_stage = {action.stage: action for action in schedule.actions(self.rank)}
        self.last_backwards = set(last_of_stage.values())
        self._connected = ranks == 1

    def step(
        self,
        inputs: Tensor,
        targets: Tensor,
        loss_fn: Callable[[Tensor, Tensor], Tensor],
        *,
        tokens: float | Tensor,
        boundary: Sequence[int],
        dtype: torch.dtype = torch.float32,
        positions: Tensor | None = None,
        before: Hook | None = None,
        after: Hook | None = None,
        sum_copies: bool = True,
        context: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """Add the gradient of `loss_fn(model(inputs), targets) / tokens` to each `.grad`.

        Every rank passes the same batch, on its own device. `loss_fn` must be a sum, so that
        microbatches of any size add up. Between stages, one sequence's activations have the shape
        `boundary` and that `dtype`. `before` and `after` are called around every action.

        `positions`, and the tensors in `context`, are (s,) or (b, …). A stage whose `forward` has
        an argument of the same name gets the microbatch's part of the tensor.

        Under `no_grad`, or with a schedule that is forward only, only the forwards run.

        Returns each microbatch's share of the loss, or 0 where another rank computed it.
        """
        m = self.schedule.microbatches
        if len(inputs) < m:
            raise InputError(
                f"a batch of {len(inputs)} cannot fill {m} microbatches: use {len(inputs)} or fewer"
            )
        context = {**(context or {}), **({} if positions is None else {"positions": positions})}
        training = torch.is_grad_enabled() and not self.schedule.forward_only
        labels = targets.tensor_split(m)
        step = _Step(
            self,
            inputs.tensor_split(m),
            _by_microbatch(context, len(inputs), m),
            lambda output, microbatch: loss_fn(output, labels[microbatch]) / tokens,
            tuple(boundary),
            dtype,
            training,
        )
        self.connect(inputs.device)
        shared = list(self.copies()) if training and sum_copies else []
        with torch.set_grad_enabled(training), without_earlier_gradients(shared):
            for instruction in self.instructions if training else self._forward_instructions:
                step.execute(instruction, before, after)
            copies.sum_copies(shared, self.group)
        zero = inputs.new_zeros((), dtype=torch.promote_types(dtype, torch.float32))
        return torch.stack([step.losses.get(i, zero).to(zero) for i in range(m)])

    def copies(self) -> Iterator[Copies]:
        """The weights that this rank shares with another stage or rank: see `copies.py`."""
        return find_copies(self.schedule, self.stages)

    def connect(self, device: torch.device) -> None:
        """Contact each peer once, in order, because NCCL blocks the host at first contact.

        The first step does this if the caller has not.
        """
        if self._connected:
            return
        dist.all_reduce(torch.zeros(1, device=device), group=self.group)
        messages = [message for instruction in self.instructions for message in instruction.posts]
        peers = {rank for message in messages for rank in (message.source, message.target)}
        peers.update(rank for ranks, _ in self.copies() for rank in ranks)
        for peer in sorted(peers - {self.rank}):
            sum_across(sorted([self.rank, peer]), [torch.zeros(1, device=device)], self.group)
        self._connected = True

    @cached_property
    def _forward_instructions(self) -> list[Instruction]:
        return plan_messages(self.schedule.forwards(), self._costs)[self.rank]


def _by_microbatch(context: Mapping[str, Tensor], rows: int, m: int) -> list[dict[str, Tensor]]:
    """Split the context by microbatch. A 1-D tensor, (s,), is the same for every sequence."""
    for name, value in context.items():
        if value.ndim > 1 and len(value) != rows:
            raise InputError(
                f"{name} has {len(value)} rows and the batch {rows}: pass (s,) or (b, s)"
            )
    parts = {name: v.tensor_split(m) if v.ndim > 1 else (v,) * m for name, v in context.items()}
    return [{name: values[i] for name, values in parts.items()} for i in range(m)]


@dataclass
class _Step:
    """The state of one step: its messages, and the activations that await a backward pass."""

    pipeline: Pipeline
    inputs: Sequence[Tensor]  # by microbatch, as are the contexts
    contexts: list[dict[str, Tensor]]
    loss: Callable[[Tensor, int], Tensor]
    boundary: tuple[int, ...]
    dtype: torch.dtype
    training: bool
    losses: dict[int, Tensor] = field(default_factory=dict)
    # Activations and gradients, keyed by the F or B action that will consume them.
    pending: dict[Action, Tensor] = field(default_factory=dict)
    posted: deque[tuple[list[dist.Work], Tensor]] = field(default_factory=deque)
    # By (stage, microbatch): from F to B or I, and from F to W.
    graphs: dict[tuple[int, int], tuple[Tensor, GradientEdge]] = field(default_factory=dict)
    splits: dict[tuple[int, int], SplitBackward] = field(default_factory=dict)

    def execute(self, instruction: Instruction, before: Hook | None, after: Hook | None) -> None:
        for message in instruction.posts:
            self.post(message)
        for _ in range(instruction.waits):
            self.wait()
        for action in instruction.slot:
            with span(str(action)):
                if before:
                    before(action)
                self.run(action)
                if after:
                    after(action)

    def post(self, message: Message) -> None:
        source, target, needed_by = message
        batch = self.inputs[needed_by.microbatch]
        shape = (len(batch), *self.boundary)
        if source == self.pipeline.rank:
            tensor = self.pending.pop(needed_by).contiguous()
            if (tensor.shape, tensor.dtype) != (shape, self.dtype):
                raise InputError(
                    f"{needed_by} expects {shape} of {self.dtype} but gets {tuple(tensor.shape)} "
                    f"of {tensor.dtype}: correct the boundary or the dtype"
                )
            call = dist.P2POp(dist.isend, tensor, group=self.pipeline.group, group_peer=target)
        else:
            tensor = self.pending[needed_by] = batch.new_empty(shape, dtype=self.dtype)
            call = dist.P2POp(dist.irecv, tensor, group=self.pipeline.group, group_peer=source)
        self.posted.append((dist.batch_isend_irecv([call]), tensor))

    def wait(self) -> None:
        for work in self.posted.popleft()[0]:
            work.wait()

    def run(self, action: Action) -> None:
        stage, kind, microbatch = action
        key = stage, microbatch
        if kind == "W":
            self.splits.pop(key).weights()
            return
        if (
            self.training
            and kind == "F"
            and action._replace(kind="I") in self.pipeline.split_backwards
        ):
            self.splits[key] = SplitBackward()
        # The mode covers I too, in case the stage recomputes its forward there.
        with self.splits.get(key) or nullcontext():
            (self.forward if kind == "F" else self.backward)(action)

    def forward(self, action: Action) -> None:
        stage, _, microbatch = action
        module, context = self.pipeline.stages[stage], dict(self.contexts[microbatch])
        if stage == 0:
            x = self.inputs[microbatch]
            positions = [context.pop("positions")] if "positions" in context else []
            y = call_with_context(
                module, x, *positions, **context
            )  # the first stage may name it otherwise
        else:
            x = self.pending.pop(action).requires_grad_(self.training)
            y = call_with_context(module, x, **context)
        if stage == self.pipeline.schedule.stages - 1:
            y = self.loss(y, microbatch)
            self.losses[microbatch] = y.detach()
            self.pending[Action(stage, "B", microbatch)] = torch.ones_like(
                y
            )  # the loss's own gradient
        else:
            self.pending[consumer(action)] = y.detach()
        # Backward needs y's place in the graph and not its value, which is freed once sent.
        if y.requires_grad:
            self.graphs[stage, microbatch] = x, get_gradient_edge(y)

    def backward(self, action: Action) -> None:
        stage, _, microbatch = action
        grad = self.pending.pop(Action(stage, "B", microbatch))
        if (stage, microbatch) not in self.graphs:
            return  # a first stage that is frozen
        x, y = self.graphs.pop((stage, microbatch))
        torch.autograd.backward([y], [grad])
        if stage > 0:
            self.pending[consumer(action)] = torch.zeros_like(x) if x.grad is None else x.grad
