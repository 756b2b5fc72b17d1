"""Lesson 09: splitting the backward pass into I and W, and filling the bubble with W."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from shardgrade.criteria import Check
from shardgrade.exercises.common import diagnose, is_sequence
from shardgrade.exercises.pipelines import brief, one_stage_per_rank, simulated, warmup_too_long
from shardgrade.expect import expect, expect_close
from shardgrade.trial import Trial
from shardlab.schedule import Costs, Schedule, Simulation, generate, simulate

LESSON = "09_zero_bubble"

split = Check(name="SplitLinear", lesson=LESSON)


def _split(answer: Any, weight: Tensor, inputs: Tensor, uses: int, halve: bool) -> dict[str, Any]:
    """Run every microbatch's F and I, and then every W. The loss is ½‖y‖²."""
    weight = nn.Parameter(weight)
    if halve:  # as data parallelism on two ranks might
        weight.register_hook(lambda grad: None if grad is None else grad / 2)
    later: list[Callable[[], None]] = []
    report: dict[str, Any] = {"outputs": [], "input gradients": [], "I": 0}
    for x in inputs:
        y = x = x.clone().requires_grad_()
        for _ in range(uses):
            y = answer.apply(y, weight, later)
        with FlopCounterMode(display=False) as counter:
            y.backward(y.detach())
        report["outputs"].append(y.detach())
        report["input gradients"].append(x.grad)
        report["I"] += counter.get_total_flops()
    report["early"] = weight.grad is not None
    for finish in later:
        finish()
    return report | {"gradient": weight.grad}


def _expect_split(trial: Trial, shape: tuple[int, ...], uses: int, halve: bool = False) -> dict:
    weight, inputs = trial.randn(shape[-1] + (uses == 1), shape[-1]) / 2, trial.randn(*shape)
    case = f"{shape[0]} input{'s' * (shape[0] > 1)} of shape {shape[1:]}"
    if uses > 1:
        case += ", a weight used twice"
    if halve:
        case += ", a hook that halves its gradient"
    report = trial.launch(_split, weight, inputs, uses, halve, ranks=1, case=case).results[0]
    weight = weight.clone().requires_grad_()
    y = inputs = inputs.clone().requires_grad_()
    for _ in range(uses):
        y = y @ weight.T
    y.backward(y.detach())
    assert inputs.grad is not None and weight.grad is not None
    for i in range(len(inputs)):
        expect_close(report["outputs"][i], y[i], f"{case}: the output", atol=1e-4)
        got, what = report["input gradients"][i], f"{case}: the input's gradient"
        expect_close(got, inputs.grad[i], what, "I computes dY A.", atol=1e-4)
    expected = weight.grad / (1 + halve)
    doubled = "That is counted twice. Does I deliver the weight's gradient as well as W?"
    if halve:
        doubled = "The hook never saw it, so data parallelism would not. "
        doubled += "Deliver it through autograd."
    otherwise = "Each W must add its own dYᵀ X, once, to the existing gradient."
    hint = diagnose({doubled: 2 * expected}, otherwise, atol=1e-3)
    expect_close(report["gradient"], expected, f"{case}: the weight's gradient", hint, atol=1e-3)
    return report | {"one matmul": 2 * inputs.numel() * len(weight)}


@split.criterion("the output and both gradients are right", points=2)
def splits(trial: Trial) -> None:
    _expect_split(trial, (1, trial.vary(5, 6), 4), uses=1)


@split.criterion("I does only one matmul, and no weight gradient", points=2, after=splits)
def defers(trial: Trial) -> None:
    report = _expect_split(trial, (1, trial.vary(5, 6), 4), uses=1)
    expect(not report["early"], "The weight has its gradient before any W has run.")
    expect(
        report["I"] <= report["one matmul"],
        f"I did {report['I']} FLOPs, and dY A takes {report['one matmul']}."
        + " Does it compute the weight's gradient, and defer only the addition?"
        * (report["I"] == 2 * report["one matmul"]),
    )


@split.criterion("sequences, several microbatches and a reused weight work", points=1, after=splits)
def splits_anything(trial: Trial) -> None:
    _expect_split(trial, (3, 2, trial.vary(3, 5), 4), uses=2)


@split.criterion("the weight's hooks see its gradient", points=1, after=splits)
def hooks(trial: Trial) -> None:
    _expect_split(trial, (1, 3, 4), uses=1, halve=True)


zb = Check(name="zb1p_row", lesson=LESSON)


def _zero_bubbles(trial: Trial) -> Iterator[tuple[str, Simulation]]:
    shapes = [(2, 4), (4, trial.vary(8, 9, 10)), (trial.vary(5, 6), 12), (1, 2)]
    return one_stage_per_rank(trial, shapes)


def _why_slow(result: Simulation) -> str:
    p, m = result.schedule.ranks, result.schedule.microbatches
    rows = ["".join(a.kind for a in result.schedule.actions(rank)) for rank in range(p)]
    if m > p and all(row.endswith("W" * m) for row in rows):
        return "\nA W that waits until the end fills no gap."
    if result.peak_in_flight[-1] < min(p, m):
        return "\nThe later ranks must defer their W actions, so that the next I goes first."
    cool_downs = (row[row.rindex("F") + 2 :] for row in rows)
    if any("II" in cool_down for cool_down in cool_downs):
        return "\nIn the cool-down, a W must fill each wait for a gradient."
    return ""


def _expect_third_of_the_bubble(case: str, result: Simulation) -> None:
    best = simulate(generate("zb1p", result.schedule.ranks, result.schedule.microbatches)).makespan
    expect(
        result.makespan <= best,
        f"{case}: with F = I = W = 1 the step takes {result.makespan}, and {best} is possible."
        + _why_slow(result),
    )


@zb.criterion("the schedule is valid, and has only F, I and W", points=1)
def valid(trial: Trial) -> None:
    for case, result in _zero_bubbles(trial):
        full = [a for row in result.schedule.rows for (a,) in row if a.kind == "B"]
        expect(not full, f"{case}: it has a B. Use I and W for every backward.")


@zb.criterion("the bubble is a third of 1F1B's", points=2, after=valid)
def fast(trial: Trial) -> None:
    for case, result in _zero_bubbles(trial):
        _expect_third_of_the_bubble(case, result)


@zb.criterion("at most p microbatches are in flight", points=1, after=fast)
def small(trial: Trial) -> None:
    for case, result in _zero_bubbles(trial):
        peak, p = max(result.peak_in_flight), result.schedule.ranks
        message = f"{case}: a rank holds {peak} microbatches. Each stays in flight until its W."
        expect(peak <= p, message)


@zb.criterion("it works with fewer microbatches than ranks", points=1, after=fast)
def few(trial: Trial) -> None:
    shapes = [(3, 1), (trial.vary(4, 6), 2), (4, 3)]
    for case, result in one_stage_per_rank(trial, shapes, warmup_too_long):
        _expect_third_of_the_bubble(case, result)


dual = Check(name="dualpipe_phases", lesson=LESSON)
_DUAL_COSTS = Costs(F=2, I=2, W=1, FB=4)
_WORDS = {"W", "Fn;Bf", "Ff;Bn", *(kind + way for kind in "FBI" for way in "nf")}


def _numbered(words: list[str], rank: int, p: int, m: int, case: str) -> list[str]:
    """Like the lesson's `numbered`, but it explains each way in which the codes can be invalid."""
    down, up = (rank, 0), (p - 1 - rank, m // 2)
    copies = dict(zip("nf", (down, up) if rank < p // 2 else (up, down)))
    counters = {(f, way): count(copies[way][1]) for f in (True, False) for way in "nf"}
    row: list[str] = []
    owed: deque[str] = deque()
    for word in words:
        expect(word in _WORDS, f"{case}: {brief(word)} is not one of {', '.join(sorted(_WORDS))}.")
        if word == "W":
            expect(owed, f"{case}: rank {rank} has a W with no I before it to finish.")
            row.append(owed.popleft())
            continue
        halves = [
            f"{copies[w][0]}{k}{next(counters[k == 'F', w])}" for k, w in map(list, word.split(";"))
        ]
        owed.extend(half.replace("I", "W") for half in halves if "I" in half)
        row.append(halves[0] if len(halves) == 1 else f"({';'.join(halves)})OVERLAP_F_B")
    return row


def _pairs(schedule: Schedule) -> int:
    return sum(len(slot) == 2 for row in schedule.rows for slot in row)


def _missed_refinement(got: str, wanted: str) -> str:
    if got.startswith(f"({wanted};"):
        return "\nOn the middle ranks, the very first pair runs as two separate codes."
    if got != wanted and got.replace("I", "B") == wanted.replace("I", "B"):
        return "\nCheck which backward passes use I: those of phases 3 and 7, and half of phase 6."
    return ""


def _dualpipes(trial: Trial) -> Iterator[tuple[str, Simulation]]:
    shapes = [(4, 8), (2, 4), (6, trial.vary(14, 12, 16)), (8, 20)]
    cases = [(d, p // 2, m // 2) for p, m in shapes for d in range(p // 2)]
    answers = dict(zip(cases, trial.call(cases)))
    for p, m in shapes:
        case, rows = f"p = {p}, m = {m}", []
        for rank in range(p):
            words = answers[min(rank, p - 1 - rank), p // 2, m // 2]
            message = f"{case}: it returned {brief(words)}, not a list of codes."
            expect(is_sequence(words, of=str), message)
            rows.append(_numbered(words, rank, p, m, case))
        yield case, simulated(rows, case, m, p, "Each copy needs n forward and n backward passes.")


@dual.criterion("the schedule is valid", points=2)
def dual_valid(trial: Trial) -> None:
    list(_dualpipes(trial))


@dual.criterion("the order, makespan and memory are DualPipe's", points=2, after=dual_valid)
def dual_fast(trial: Trial) -> None:
    for case, result in _dualpipes(trial):
        p, m = result.schedule.ranks, result.schedule.microbatches
        took = simulate(result.schedule, _DUAL_COSTS).makespan
        reference = generate("dualpipe", p, m)
        best = simulate(reference, _DUAL_COSTS).makespan
        expect(
            took <= best,
            f"{case}: with F = I = 2, W = 1 and pairs of 4 the step takes {took}, not {best}."
            + "\nCheck which actions are paired in phases 4 and 5."
            * (_pairs(result.schedule) != _pairs(reference)),
        )
        peak = max(result.peak_in_flight)
        expect(peak <= p + 1, f"{case}: a rank holds {peak} microbatches, not {p + 1}.")
        for rank, (row, wanted) in enumerate(zip(result.schedule.order, reference.order)):
            for place, (got, action) in enumerate(zip(row, wanted)):
                expect(
                    got == action,
                    f"{case}: rank {rank} differs from the table at code {place}: it runs {got}."
                    + _missed_refinement(got, action),
                )


class Uneven(NamedTuple):
    """Three stages and six microbatches. CP-SAT proved each optimum, and a test repeats that."""

    costs: Costs
    limit: int
    optimum: int


UNEVEN = [
    Uneven(Costs(F=(16, 19, 19), I=(27, 24, 13), W=(15, 11, 19), p2p=4), 5, 375),
    Uneven(Costs(F=(17, 18, 13), I=(17, 23, 21), W=(9, 10, 10), p2p=3), 4, 330),
    Uneven(Costs(F=(10, 17, 24), I=(27, 19, 23), W=(11, 18, 11), p2p=4), 5, 393),
    Uneven(Costs(F=(10, 23, 13), I=(17, 21, 15), W=(19, 13, 19), p2p=4), 4, 359),
    Uneven(Costs(F=(15, 18, 19), I=(26, 22, 27), W=(15, 9, 8), p2p=3), 5, 392),
    Uneven(Costs(F=(20, 23, 16), I=(20, 15, 20), W=(19, 16, 11), p2p=4), 4, 384),
    Uneven(Costs(F=(15, 15, 12), I=(20, 13, 14), W=(9, 8, 15), p2p=1), 5, 278),
    Uneven(Costs(F=(14, 16, 23), I=(13, 27, 23), W=(17, 16, 11), p2p=4), 4, 401),
]
uneven = Check(
    name="uneven_schedule", lesson=LESSON, forbid=["shardlab.schedule.search", "ortools"]
)


def _designs(trial: Trial) -> Iterator[tuple[str, Uneven, Simulation]]:
    problems = trial.vary(UNEVEN[:2], UNEVEN[2:4], UNEVEN[4:6], UNEVEN[6:])
    for problem, rows in zip(problems, trial.call([(c, 3, 6, limit) for c, limit, _ in problems])):
        costs = problem.costs
        case = f"F = {costs.F}, I = {costs.I}, W = {costs.W}, p2p = {costs.p2p}"
        expect(is_sequence(rows), f"{case}: it returned {brief(rows)}, not one list per rank.")
        schedule = simulated(rows, case, 6, 3).schedule
        expect(schedule.placement == ((0,), (1,), (2,)), f"{case}: stage r belongs on rank r.")
        yield case, problem, simulate(schedule, costs)


@uneven.criterion("the schedule is valid, and within the memory limit", points=1)
def within(trial: Trial) -> None:
    for case, problem, result in _designs(trial):
        peak = max(result.peak_in_flight)
        message = f"{case}: {peak} are in flight, over the limit of {problem.limit}."
        expect(peak <= problem.limit, message)


@uneven.criterion("the schedule is faster than ZB-1P", points=1, after=within)
def beats(trial: Trial) -> None:
    for case, problem, result in _designs(trial):
        known = simulate(generate("zb1p", 3, 6), problem.costs).makespan
        advice = " ZB-1P looks at neither the costs nor the spare memory."
        advice *= result.makespan == known
        message = f"{case}: it takes {result.makespan}, ZB-1P {known}.{advice}"
        expect(result.makespan < known, message)


@uneven.criterion("the makespan is within 2% of the proven optimum", points=2, after=beats)
def nearly_best(trial: Trial) -> None:
    for case, problem, result in _designs(trial):
        expect(
            result.makespan <= 1.02 * problem.optimum,
            f"{case}: it takes {result.makespan}, {result.makespan / problem.optimum - 1:.1%} over "
            f"the optimum of {problem.optimum}.",
        )


# Warm-up: the score that a local search over schedules minimizes.
warm_up = Check(name="schedule_score", lesson=LESSON)


def _expect_scores(trial: Trial, cases: list[tuple[str, int, int, float]], advice: str) -> None:
    """Each case has the ranks' kinds, the time of every action, the limit and the score."""
    calls = [
        ([*map(list, kinds.split())], Costs(F=t, I=t, W=t), limit) for kinds, t, limit, _ in cases
    ]
    for (kinds, time, limit, expected), got in zip(cases, trial.call(calls)):
        case = f"Kinds {kinds.split()}, F = I = W = {time}, limit {limit}"
        expect(got == expected, f"{case}: the score is {brief(got)}, not {expected}.\n{advice}")


@warm_up.criterion("a valid schedule's score is its makespan", points=0)
def scores_valid(trial: Trial) -> None:
    cases: list[tuple[str, int, int, float]] = [
        ("FFIWIW FIWFIW", 1, 2, 8),
        ("FFIWIW FIFIWW", 3, 2, 21),
        ("FIWFIW FIWFIW", 1, 1, 10),
    ]
    advice = "Number each kind from 0, and simulate with `costs`. A peak may equal the limit."
    _expect_scores(trial, cases, advice)


@warm_up.criterion("an invalid schedule's score is infinity", points=0, after=scores_valid)
def invalid(trial: Trial) -> None:
    cases = [("FFIWIW IFWFIW", 1, 2, math.inf), ("FIWFIW FFIWIW", 1, 2, math.inf)]
    _expect_scores(trial, cases, "Return math.inf when you catch a ScheduleError.")


@warm_up.criterion(
    "the score is infinity if any rank exceeds the limit", points=0, after=scores_valid
)
def too_large(trial: Trial) -> None:
    cases = [("FFIWIW FIWFIW", 1, 1, math.inf), ("FIWFIW FIFWIW", 1, 1, math.inf)]
    _expect_scores(trial, cases, "Compare every rank's peak_in_flight with the limit.")
