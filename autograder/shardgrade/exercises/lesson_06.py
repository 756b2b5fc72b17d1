"""Lesson 06: 1F1B's schedule, its fused exchanges and its step, and a loss that ignores padding."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardgrade.criteria import Check
from shardgrade.exercises.common import Answer, diagnose
from shardgrade.exercises.pipelines import (
    SEQ,
    STEP_CALLS,
    TORCH_PIPELINING,
    WIDTH,
    RankStep,
    Step,
    brief,
    expect_boundary_bytes,
    expect_steps,
    leading_forwards,
    one_stage_per_rank,
    warmup_too_long,
)
from shardgrade.expect import expect, expect_close, expect_memory
from shardgrade.trial import Own, Trial
from shardlab.schedule import Simulation

LESSON = "06_1f1b"

row = Check(name="one_f_one_b", lesson=LESSON)


def _usual(trial: Trial) -> Iterator[tuple[str, Simulation]]:
    shapes = [(2, 3), (4, trial.vary(8, 7, 9)), (trial.vary(5, 6), 12), (1, 3)]
    return one_stage_per_rank(trial, shapes)


def _expect_on_time(case: str, result: Simulation) -> None:
    p, m = result.schedule.ranks, result.schedule.microbatches
    best, advice = 3 * (m + p - 1), ""
    leading = [leading_forwards(row) for row in result.schedule.order]
    if any(count < min(p - rank, m) for rank, count in enumerate(leading)):
        advice = "\nA rank waits if its warm-up is too short."
    elif any(own <= following and own < m for own, following in pairwise(leading)):
        advice = "\nA rank waits if its warm-up is no longer than the next rank's."
    message = f"{case}: the step takes {result.makespan}, and GPipe's takes {best}.{advice}"
    expect(result.makespan <= best, message)


def _expect_in_flight(case: str, rank: int, kinds: Sequence[str], p: int, m: int) -> int:
    """Returns the most microbatches that a rank holds, if it runs these kinds of action."""
    peak = max(accumulate({"F": 1, "I": 0}.get(kind, -1) for kind in kinds))
    limit, cause = min(p - rank, m), ""
    if leading_forwards(kinds) > limit:
        cause = " That is GPipe's order." if peak == m > p + 1 else " The warm-up is too long."
    expect(peak <= limit, f"{case}: rank {rank} holds {peak} microbatches, not {limit}.{cause}")
    return peak


@row.criterion("the schedule is valid", points=1)
def valid(trial: Trial) -> None:
    list(_usual(trial))


@row.criterion("the makespan equals GPipe's", points=1, after=valid)
def fast(trial: Trial) -> None:
    for case, result in _usual(trial):
        _expect_on_time(case, result)


@row.criterion("rank r has at most p − r microbatches in flight", points=2, after=fast)
def small(trial: Trial) -> None:
    for case, result in sorted(_usual(trial), key=lambda pair: -pair[1].schedule.microbatches):
        p, m = result.schedule.ranks, result.schedule.microbatches
        for rank in range(p):
            _expect_in_flight(case, rank, [a.kind for a in result.schedule.actions(rank)], p, m)


@row.criterion("it works with fewer microbatches than ranks", points=1, after=small)
def few(trial: Trial) -> None:
    shapes = [(3, 1), (trial.vary(4, 6), 2), (4, 3)]
    for case, result in one_stage_per_rank(trial, shapes, warmup_too_long):
        _expect_on_time(case, result)


exchange = Check(name="fused_exchange", lesson=LESSON, calls=STEP_CALLS)


def _swap(answer: Answer, own: Tensor, incoming: tuple[int, ...]) -> Any:
    dist.barrier()
    return answer(own, incoming, 1 - dist.get_rank(), own.device)


class _DeviceWatch(TorchFunctionMode):
    """Records whether `device` is ever passed to torch. On a CPU, the result cannot show that."""

    device, used = torch.device("cpu", 0), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        self.used |= any(isinstance(a, torch.device) and a == self.device for a in given)
        return func(*args, **kwargs or {})


def _pass_along(answer: Answer, tensor: Tensor) -> list[Any]:
    """Rank 0 sends and then receives, and rank 1 does both at once. Both then try invalid peers."""
    dist.barrier()
    shape, device = tuple(tensor.shape), tensor.device
    if dist.get_rank() == 0:
        sent = answer(tensor.requires_grad_() * 1, None, 1, device)
        with (watch := _DeviceWatch()):
            received = answer(None, shape, 1, watch.device)
        return [sent, received, answer(tensor, shape, -1, device), watch.used]
    swapped = answer(tensor, shape, 0, device)
    return [swapped, answer(tensor, shape, 2, device), answer(None, None, 0, device)]


@exchange.criterion("two ranks exchange tensors of different shapes", points=1)
def swaps(trial: Trial) -> None:
    tensors = trial.randn(trial.vary(2, 4), 3), trial.randn(3, trial.vary(3, 5))
    given = Own(tensors), Own([tuple(tensor.shape) for tensor in reversed(tensors)])
    travels = sum(tensor.nbytes for tensor in tensors)
    run = trial.launch(_swap, *given, ranks=2, case="send and receive", travels=travels)
    for rank, got in enumerate(run.results):
        expect_close(got, tensors[1 - rank], f"Rank {rank}'s result", "Return what was received.")


@exchange.criterion("send only, receive only, and no peer all work", points=1, after=swaps)
def halves(trial: Trial) -> None:
    tensors = trial.randn(2, 2, trial.vary(3, 4))
    case = "send only, receive only, neither, and peers -1 and 2, which do not exist"
    run = trial.launch(_pass_along, Own(tensors), ranks=2, case=case, travels=tensors.nbytes)
    (sent, received, before, on_device), (swapped, beyond, neither) = run.results
    expect_close(received, tensors[1], "The result of a receive-only call")
    expect_close(swapped, tensors[0], "The tensor that a send-only call delivered")
    expect(on_device, "The buffer is not made on `device`, so on a GPU it would be on the CPU.")
    nothing = {"Send only": sent, "An empty call": neither, "Peer -1": before, "Peer 2": beyond}
    for what, got in nothing.items():
        expect(got is None, f"{what} gave {brief(got)}, not None.")


exchange.safe_on_nccl(points=2, after=swaps)

step = Check(name="one_f_one_b_step", lesson=LESSON, forbid=TORCH_PIPELINING, calls=STEP_CALLS)


def _stepped(trial: Trial) -> list[RankStep]:
    steps = [Step(8, 4), Step(2 * (many := trial.vary(12, 11, 13)), many)]
    on_two = expect_steps(trial, ranks=2, steps=[Step(6, 3)])
    return on_two + expect_steps(trial, ranks=3, steps=steps)


@step.criterion("the loss and gradients match the single-device baseline", points=3)
def steps(trial: Trial) -> None:
    expect_boundary_bytes(_stepped(trial))


@step.criterion(
    "few or unequal microbatches, padding and a single rank work", points=1, after=steps
)
def steps_anything(trial: Trial) -> None:
    batch = trial.vary(8, 7, 10)
    uneven = [Step(2, 1), Step(4, 2), Step(batch, 3, padded=True), Step(7, 5)]
    expect_steps(trial, ranks=4, steps=uneven)
    expect_steps(trial, ranks=1, steps=[Step(4, 2), Step(4, 2, accumulates=True)])


@step.criterion("peak memory does not grow with the number of microbatches", points=3, after=steps)
def step_memory(trial: Trial) -> None:
    outcomes = _stepped(trial)[2:]
    for few, many in zip(outcomes[:3], outcomes[3:]):
        m = many.step.microbatches or 1
        peak = _expect_in_flight(many.case, many.rank, many.order, 3, m)
        expect(
            peak == 3 - many.rank,
            f"{many.case}: rank {many.rank} ran {many.order}, which leaves the later ranks idle. "
            "Follow one_f_one_b's order.",
        )
        expect_memory(
            many.memory - few.memory < 2 * (2 * SEQ * WIDTH * 4),
            f"On 3 ranks, rank {many.rank}'s peak is {few.memory:,} bytes with 4 microbatches and "
            f"{many.memory:,} with {m} of the same size.\nAre inputs, outputs or losses with their "
            "graphs kept after their backward?",
        )


step.safe_on_nccl(points=1, after=steps)

loss = Check(name="real_token_loss", lesson=LESSON)


def _loss_and_gradient(answer: Answer, logits: Tensor, *rest: Tensor) -> tuple:
    result = answer(logits.requires_grad_(), *rest)
    if isinstance(result, Tensor) and result.requires_grad and result.ndim == 0:
        result.backward()
        result = result.detach()
    return result, logits.grad


def _expect_loss(trial: Trial, lengths: Tensor, zero_is_a_word: bool) -> None:
    logits = trial.randn(len(lengths), 8, 6)
    tokens = torch.randint(1, 6, (len(lengths), 8), generator=trial.generator)
    tokens[:, 1] *= not zero_is_a_word
    tokens *= torch.arange(8) < lengths[:, None]
    run = trial.launch(_loss_and_gradient, logits, tokens, lengths, ranks=1)
    logits = logits.clone().requires_grad_()
    each = F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:], reduction="none")
    real = torch.arange(1, 8) < lengths[:, None]
    one_too_many = torch.arange(7) < lengths[:, None]
    text = torch.arange(8) < lengths[:, None]
    unshifted = F.cross_entropy(logits[text], tokens[text])
    mistakes = {
        "That still counts the padding.": each.mean(),
        "You left the padding out of the sum, but not out of the count.": (each * real).mean(),
        "That is a mean of the sequences' means.": ((each * real).sum(1) / real.sum(1)).mean(),
        "That counts one padding token: 4 tokens make 3 predictions.": each[one_too_many].mean(),
        "That is the sum. Take the mean.": each[real].sum(),
        "That does not shift: the logits at position i predict the token at i + 1.": unshifted,
        "That masks by value, and a real token can also be 0.": each[tokens[:, 1:] != 0].mean(),
    }
    hint = diagnose(mistakes, rtol=0, atol=1e-4)
    (got, grad), case = run.results[0], f"Sequences of lengths {lengths.tolist()}"
    expect_close(got, each[real].mean().detach(), f"{case}: the loss", hint)
    (expected,) = torch.autograd.grad(each[real].mean(), logits)
    advice = "Return a tensor with its graph." if grad is None else ""
    expect_close(grad, expected, f"{case}: the logits' gradient", advice)


@loss.criterion("the mean loss over real tokens and its gradient are right", points=2)
def masks(trial: Trial) -> None:
    _expect_loss(trial, torch.tensor([8, 2, trial.vary(5, 4, 6)]), zero_is_a_word=False)


@loss.criterion("real tokens that are 0, and one-token sequences, work", points=1, after=masks)
def masks_by_length(trial: Trial) -> None:
    _expect_loss(trial, torch.tensor([trial.vary(6, 7), 1, 3]), zero_is_a_word=True)
