"""Lesson 04: a step across pipeline stages, partitioning the layers, and tied weights."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardgrade.criteria import Check
from shardgrade.exercises.common import Answer, Mistakes, diagnose, is_sequence
from shardgrade.exercises.pipelines import (
    STEP_CALLS,
    TORCH_PIPELINING,
    RankStep,
    Step,
    brief,
    expect_boundary_bytes,
    expect_steps,
)
from shardgrade.expect import expect, expect_close
from shardgrade.trial import Own, Trial

LESSON = "04_model_parallel"

relay = Check(name="relay_step", lesson=LESSON, forbid=TORCH_PIPELINING, calls=STEP_CALLS)


def _relayed(trial: Trial) -> list[RankStep]:
    steps = [Step(trial.vary(2, 3, 5))]
    on_two = expect_steps(trial, ranks=2, steps=steps)
    return on_two + expect_steps(trial, ranks=trial.vary(3, 4), steps=steps)


@relay.criterion("the loss and gradients match the single-device baseline", points=3)
def relays(trial: Trial) -> None:
    _relayed(trial)


@relay.criterion("padding, existing gradients and a single rank all work", points=1, after=relays)
def relays_anything(trial: Trial) -> None:
    steps = [Step(trial.vary(4, 5, 6), padded=True), Step(2, accumulates=True)]
    first, *_ = expect_steps(trial, ranks=2, steps=steps)
    message = f"{first.case}: rank 0 returned {brief(first.returned)}, not None. It has no loss."
    expect(first.returned is None, message)
    expect_steps(trial, ranks=1, steps=steps)


@relay.criterion(
    "one activation and one gradient cross each stage boundary", points=1, after=relays
)
def relay_bytes(trial: Trial) -> None:
    expect_boundary_bytes(_relayed(trial))


relay.safe_on_nccl(points=1, after=relays)


def _totals(values: Sequence[float], balance: Sequence[int]) -> list[float]:
    return [sum(values[a:b]) for a, b in pairwise([0, *accumulate(balance)])]


def _balances(layers: int, stages: int) -> Iterator[list[int]]:
    for cuts in combinations(range(1, layers), stages - 1):
        yield [b - a for a, b in pairwise([0, *cuts, layers])]


def _expect_balance(got: Any, layers: int, stages: int, case: str) -> None:
    message = f"{case}: it returned {brief(got)}, not a list of layer counts."
    expect(is_sequence(got, of=int), message)
    expect(len(got) == stages, f"{case}: {brief(got)} has {len(got)} stages, not {stages}.")
    expect(min(got) >= 1, f"{case}: {got} leaves a stage empty.")
    expect(sum(got) == layers, f"{case}: {got} adds up to {sum(got)} layers, not {layers}.")


partition = Check(name="best_partition", lesson=LESSON, seconds=6)


def _partitions(trial: Trial) -> Iterator[tuple[list[int], int, Any, str]]:
    cases = [([1, 2, 2, 2, 9], 2), ([9, 1, 1, 1], 3), ([4, 5], 2), ([3, 1, 2], 1)]
    cases.append(([4, 5, 5, 5, 9, 6], 3))  # the most even partition is not the best
    for _ in range(25):
        costs = [trial.rng.randint(1, 20) for _ in range(trial.rng.randint(5, 10))]
        cases.append((costs, trial.rng.randint(2, 5)))
    for (costs, stages), got in zip(cases, trial.call(cases)):
        yield costs, stages, got, f"{costs} in {stages} stages"


@partition.criterion("every layer is in one stage, and no stage is empty", points=1)
def partitions(trial: Trial) -> None:
    for costs, stages, got, case in _partitions(trial):
        _expect_balance(got, len(costs), stages, case)


def _is_most_even(costs: list[int], balance: list[int]) -> bool:
    def squares(balance: list[int]) -> float:
        return sum(total**2 for total in _totals(costs, balance))

    return squares(balance) == min(map(squares, _balances(len(costs), len(balance))))


@partition.criterion("no other partition has a smaller bottleneck cost", points=2, after=partitions)
def partitions_best(trial: Trial) -> None:
    results, hint = list(_partitions(trial)), ""
    if all(max(got) - min(got) <= 1 for _, _, got, _ in results):
        hint = "\nEqual counts of layers do not give the stages equal costs."
    elif all(_is_most_even(costs, got) for costs, _, got, _ in results):
        hint = "\nThis partition is close to equal, but aiming at the mean can miss the best."
    for costs, stages, got, case in results:
        best = min(max(_totals(costs, b)) for b in _balances(len(costs), stages))
        expect(
            max(_totals(costs, got)) == best,
            f"{case}: the stages of {got} cost {_totals(costs, got)}, and a partition exists whose "
            f"bottleneck costs {best}.{hint}",
        )


@partition.criterion(
    "96 layers in 16 stages, without trying every partition", points=1, after=partitions_best
)
def partitions_quickly(trial: Trial) -> None:
    # Sixteen runs that each add up to 600: no partition can do better.
    runs = [sorted(trial.rng.sample(range(1, 600), size)) for size in [3, 7] * 8]
    costs = [b - a for run in runs for a, b in pairwise([0, *run, 600])]
    case = "96 layers in 16 stages"
    (got,) = trial.call([(costs, 16)], case=f"{case} (there are 10¹⁷ ways to split them)")
    _expect_balance(got, 96, 16, case)
    most = max(_totals(costs, got))
    expect(most == 600, f"{case}: the bottleneck costs {most}, and 600 is possible.")


budget = Check(name="partition_within", lesson=LESSON)


def _budgets(trial: Trial, possible: bool) -> Iterator[tuple[tuple, list[list[int]], Any, str]]:
    cases: list[tuple[list[int], list[int], int, float]] = []
    if possible:
        cases.append(([9, 1, 1], [1, 1, 1], 3, 3))  # an empty stage would be no slower
    for spare in [0, 0, 2, 5] * 5 if possible else [-1, -2]:
        layers, stages = trial.rng.randint(6, 9), trial.rng.randint(2, 4)
        times, sizes = ([trial.rng.randint(1, 9) for _ in range(layers)] for _ in range(2))
        least = min(max(_totals(sizes, b)) for b in _balances(layers, stages))
        cases.append((times, sizes, stages, least + spare))
    for args, got in zip(cases, trial.call(cases)):
        times, sizes, stages, limit = args
        fit = [b for b in _balances(len(sizes), stages) if max(_totals(sizes, b)) <= limit]
        yield args, fit, got, f"times {times}, sizes {sizes}, {stages} stages of at most {limit}"


@budget.criterion("every stage fits", points=1)
def fits(trial: Trial) -> None:
    results = list(_budgets(trial, possible=True))
    only_when_full = all(
        (got is None) == all(max(_totals(sizes, balance)) == limit for balance in fit)
        for (_, sizes, _, limit), fit, got, _ in results
    )
    hint = " A stage that is exactly at the limit also fits." if only_when_full else ""
    for (_, sizes, stages, _), fit, got, case in results:
        expect(got is not None, f"{case}: it returned None, but a partition fits.{hint}")
        _expect_balance(got, len(sizes), stages, case)
        message = f"{case}: {got} is over the limit, with sizes {_totals(sizes, got)}."
        expect(list(got) in fit, message)


@budget.criterion("no other partition that fits is faster", points=2, after=fits)
def fits_fastest(trial: Trial) -> None:
    for (times, *_), fit, got, case in _budgets(trial, possible=True):
        slowest, best = max(_totals(times, got)), min(max(_totals(times, b)) for b in fit)
        expect(
            slowest == best,
            f"{case}: the slowest stage of {got} takes {slowest}, and {best} is possible.\n"
            "Use the sizes only to reject partitions. Compare the others by time.",
        )


@budget.criterion("the result is None when nothing fits", points=1, after=fits)
def gives_up(trial: Trial) -> None:
    for _, _, got, case in _budgets(trial, possible=False):
        expect(got is None, f"{case}: nothing fits, and it returned {brief(got)}, not None.")


tied = Check(name="sum_tied_gradient", lesson=LESSON, calls=STEP_CALLS)


def _sum_tied(answer: Answer, grad: Tensor | None) -> tuple[Tensor | None, Tensor] | None:
    dist.barrier()
    if grad is None:
        answer(None)
        return None
    weight = torch.nn.Parameter(torch.ones_like(grad))
    weight.grad = grad
    answer(weight)
    return weight.grad, weight.detach()


def _expect_tied(trial: Trial, ranks: int) -> None:
    grads, case = trial.randn(2, trial.vary(5, 6, 7), 3), f"{ranks} rank{'s' * (ranks > 1)}"
    ends = Own(grads, [0, ranks - 1])
    run = trial.launch(_sum_tied, ends, ranks=ranks, case=case, travels=grads.nbytes)
    expected = grads[:ranks].sum(0)
    twice = "One gradient counts twice. Does a rank add its gradient to the received sum?"
    mistakes: Mistakes = {
        "That is the mean. A weight used twice gets the sum of its two gradients.": expected / 2,
        "That is only one copy's gradient. Both copies need the sum.": grads.unbind(),
        twice: (expected + grads).unbind(),
    }
    one_copy = "A single rank has one copy, so autograd has already added both gradients."
    hint = one_copy if ranks == 1 else diagnose(mistakes)
    for rank in {0, ranks - 1}:
        grad, weight = run.results[rank]
        expect_close(weight, torch.ones_like(expected), f"{case}: the weight", "Change only .grad.")
        expect_close(grad, expected, f"{case}: rank {rank}'s gradient", hint)


@tied.criterion("the first and last ranks both hold the sum", points=2)
def ties(trial: Trial) -> None:
    for ranks in 2, trial.vary(4, 3):
        _expect_tied(trial, ranks)


@tied.criterion("a single rank works", points=1, after=ties)
def ties_alone(trial: Trial) -> None:
    _expect_tied(trial, 1)


@tied.criterion("one gradient goes each way, and middle ranks send nothing", points=1, after=ties)
def tied_bytes(trial: Trial) -> None:
    for case, run in trial.runs:
        for rank, (sent, result) in enumerate(zip(run.trace.bytes_sent, run.results)):
            allowed = result[1].nbytes if result else 0
            advice = "One gradient is enough." if result else "Middle ranks need not send."
            message = f"{case}: rank {rank} sent {sent} bytes, not {allowed}. {advice}"
            expect(sent <= allowed, message)


tied.safe_on_nccl(points=1, after=ties)


# Warm-up: a middle stage's forward and backward pass, in one process.
warm_up = Check(name="backward_through_stage", lesson=LESSON)


def _run_warm_up(
    answer: Answer, weight: Tensor, x: Tensor, dy: Tensor
) -> tuple[Tensor, Tensor | None]:
    stage = nn.Linear(4, 4, bias=False)
    stage.weight = nn.Parameter(weight)
    return answer(stage, x, dy), stage.weight.grad


@warm_up.criterion("the gradients of the input and of the weight are right", points=0)
def stage_gradients(trial: Trial) -> None:
    weight, x, dy = (trial.randn(*shape) for shape in [(4, 4), (2, 3, 4), (2, 3, 4)])
    dx, grad = trial.launch(_run_warm_up, weight, x, dy, ranks=1, case="a linear stage").results[0]
    mistakes = {
        "That backward pass starts from ones. Start it from dy.": torch.ones_like(dy) @ weight,
        "That is the stage's output. Return the gradient of its input.": x @ weight.T,
    }
    hint = diagnose(mistakes, "Make x require a gradient before the forward pass.")
    expect_close(dx, dy @ weight, "The gradient of x", hint, atol=1e-4)
    expected = dy.flatten(0, 1).T @ x.flatten(0, 1)
    expect_close(grad, expected, "The weight's gradient", "Call backward once.", atol=1e-4)
