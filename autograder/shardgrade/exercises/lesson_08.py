"""Lesson 08: interleaving several model chunks per rank: their placement, order and number."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from shardgrade.criteria import Check
from shardgrade.exercises.common import is_sequence
from shardgrade.exercises.pipelines import brief, leading_forwards, rows_of, simulated
from shardgrade.expect import Failure, expect
from shardgrade.trial import Trial
from shardlab.schedule import Costs, Simulation, generate, simulate

LESSON = "08_interleaving"


def _as_lists(value: Any) -> Any:
    """Convert tuples and ranges to lists, because an answer may return any of them."""
    return [_as_lists(item) for item in value] if isinstance(value, (list, tuple, range)) else value


place = Check(name="place_layers", lesson=LESSON)


def _expect_placed(trial: Trial, shapes: list[tuple[int, int, int]]) -> None:
    for (p, v, layers), rows in zip(shapes, rows_of(trial, shapes)):
        size = layers // (p * v)
        stages = [list(range(s * size, (s + 1) * size)) for s in range(p * v)]
        for rank, got in enumerate(map(_as_lists, rows)):
            advice = "Chunk j of rank r is stage j × ranks + r, and all stages have the same size."
            if got == stages[rank * v : (rank + 1) * v]:
                advice = "Those chunks are contiguous. Assign the stages round-robin."
            elif is_sequence(got, of=int):
                advice = "Return one list for each chunk."
            expect(
                got == stages[rank::p],
                f"{layers} layers, p = {p}, v = {v}: rank {rank} has {brief(got)}, expected "
                f"{brief(stages[rank::p])}.\n{advice}",
            )


@place.criterion("the stages are assigned to the ranks round-robin", points=1)
def places(trial: Trial) -> None:
    shapes = [(2, 2, 8), (2, 4, 8), (3, 2, 6 * trial.vary(3, 2, 4)), (4, 1, 8), (1, 3, 6)]
    _expect_placed(trial, shapes)


table = Check(name="microbatch_table", lesson=LESSON)


def _expect_tables(trial: Trial, cases: list[tuple[int, int, int]]) -> None:
    for (m, v, g), got in zip(cases, map(_as_lists, trial.call(cases))):
        pairs = [[microbatch, chunk] for chunk in range(v) for microbatch in range(m)]
        expected = sorted(pairs, key=lambda pair: pair[0] // g)
        advice = "One group goes through every chunk before the next group starts."
        if got == [pair[::-1] for pair in expected]:
            advice = "A pair is (microbatch, chunk), in that order."
        elif isinstance(got, list) and len(got) != m * v:
            advice = f"It has {len(got)} entries, not {m * v}."
            if m % g and len(got) in (m // g * g * v, (m // g + 1) * g * v):
                advice += " The last group may be short."
        case = f"m = {m}, v = {v}, groups of {g}"
        expect(got == expected, f"{case}: the table is {brief(got)}.\n{advice}")


@table.criterion("the table is right when all groups are full", points=1)
def tables(trial: Trial) -> None:
    _expect_tables(trial, [(4, 2, 2), (3 * trial.vary(2, 3), 3, 3), (3, 1, 1), (4, 2, 4)])


@table.criterion("a short last group works", points=1, after=tables)
def short_tables(trial: Trial) -> None:
    _expect_tables(trial, [(5, 2, 3), (trial.vary(7, 9, 10), 3, 4), (2, 2, 5)])


row = Check(name="interleaved_row", lesson=LESSON)
_SLOW_LINK = Costs(F=1, B=2, p2p=0.5)


def _why_invalid(v: int, group: int, rows: Sequence[Sequence[str]], m: int) -> str:
    p = len(rows)
    for rank, actions in enumerate(rows):
        forwards = sum("F" in action for action in actions)
        if m % group and forwards in (m // group * group * v, (m // group + 1) * group * v):
            return "The last group may be short."
        first_backward = next((action for action in actions if "B" in action), "")
        if v > 1 and first_backward.startswith(f"{rank}B"):
            return "The backward passes must take the chunks in reverse order."
    last_chunks = (v - 1) * min(group, m)
    if any(0 < leading_forwards(rows[rank]) <= last_chunks < len(rows[rank]) for rank in range(p)):
        return "The warm-up is too short: it ends before a microbatch reaches the last chunk."
    return ""


def _longer_warmup(first: Simulation, second: Simulation) -> bool:
    """Whether any rank's warm-up is longer in `first` than in `second`."""
    rows = zip(first.schedule.order, second.schedule.order)
    return any(leading_forwards(one) > leading_forwards(other) for one, other in rows)


def _interleavings(trial: Trial, short: bool) -> Iterator[tuple[str, Simulation, Simulation]]:
    """Yield each case's name, with the simulations of the answer and of Megatron-LM's schedule."""
    shapes = [(2, 4, 2, 2), (4, trial.vary(16, 12, 20), 2, 4), (3, 9, 3, 3), (2, 8, 4, 4)]
    if short:
        shapes = [(2, 5, 2, 3), (4, trial.vary(7, 11), 2, 4), (4, 2, 2, 2), (1, 1, 3, 1)]
    for (p, m, v, g), rows in zip(shapes, rows_of(trial, shapes)):
        case = f"p = {p}, m = {m}, v = {v}, groups of {g}"
        result = simulated(rows, case, m, p * v, partial(_why_invalid, v, g))
        for rank, held in enumerate(result.schedule.placement):
            wanted = tuple(range(rank, p * v, p))
            expect(held == wanted, f"{case}: rank {rank} runs stages {held}, not {wanted}.")
        yield case, result, simulate(generate("interleaved", p, m, v, g))


def _expect_on_time(case: str, result: Simulation, reference: Simulation) -> None:
    expect(
        result.makespan <= reference.makespan,
        f"{case}: the bubble is {result.bubble:.3f}, and {reference.bubble:.3f} is possible."
        + "\nThe warm-up is too short." * _longer_warmup(reference, result),
    )


@row.criterion("the schedule is valid", points=2)
def valid(trial: Trial) -> None:
    list(_interleavings(trial, short=False))


@row.criterion("the bubble is (p − 1)/(v·m)", points=1, after=valid)
def fast(trial: Trial) -> None:
    for found in _interleavings(trial, short=False):
        _expect_on_time(*found)


@row.criterion("memory, and time with latency, match Megatron-LM's", points=1, after=fast)
def small(trial: Trial) -> None:
    for case, result, reference in _interleavings(trial, short=False):
        for rank, (peak, limit) in enumerate(zip(result.peak_in_flight, reference.peak_in_flight)):
            advice = " The warm-up is too long." * _longer_warmup(result, reference)
            expect(peak <= limit, f"{case}: rank {rank} holds {peak} chunks, not {limit}.{advice}")
        took, best = (simulate(s.schedule, _SLOW_LINK).makespan for s in (result, reference))
        expect(
            took <= best,
            f"{case}: with a latency of half a forward the step takes {took:g}, and Megatron-LM's "
            f"takes {best:g}."
            + "\nA longer warm-up gives each message time to travel."
            * _longer_warmup(reference, result),
        )


@row.criterion("a short last group, few microbatches and a single rank work", points=1, after=fast)
def awkward(trial: Trial) -> None:
    for found in _interleavings(trial, short=True):
        _expect_on_time(*found)


chunks = Check(name="best_chunks", lesson=LESSON)


def _makespans(p: int, m: int, costs: dict[int, tuple[float, float]]) -> dict[int, float]:
    """Return the makespan for each v. `costs[v]` is the times of a forward pass and a message."""
    return {
        v: simulate(generate("interleaved", p, m, v, p), Costs(F=f, B=2 * f, p2p=latency)).makespan
        for v, (f, latency) in costs.items()
    }


def _why_not_best(p: int, m: int, own: int, latency: float, got: int) -> str:
    """A question for each known mistake that would choose `got`."""
    legal = [v for v in range(1, own + 1) if own % v == 0]
    mistakes = {
        "Does the latency reach the simulator?": {v: (own / v, 0.0) for v in legal},
        "Does the latency stay the same for every v?": {v: (own / v, latency / v) for v in legal},
        "Does a chunk cost 1/v of a rank's layers?": dict.fromkeys(legal, (1.0 * own, latency)),
        "Is the largest v tried too?": {v: (own / v, latency) for v in legal[:-1]},
    }
    times = {text: _makespans(p, m, costs) for text, costs in mistakes.items()}
    return " ".join(text for text, by_v in times.items() if by_v.get(got) == min(by_v.values()))


def _expect_best(trial: Trial, latencies: list[float]) -> None:
    shapes = [(4, 8, 48), (trial.vary(2, 3), 6, 24), (4, 4, 4 * trial.vary(10, 9, 14))]
    cases = [(*shape, latency) for shape in shapes for latency in latencies]
    if any(latencies):  # either side of where the best v changes, so that the costs must be right
        cases += [(4, 4, 48, 5), (4, 4, 48, 8)]
    for (p, m, layers, latency), got in zip(cases, trial.call(cases)):
        case, own = f"p = {p}, m = {m}, {layers} layers, latency {latency}", layers // p
        costs = {v: (own / v, latency) for v in range(1, own + 1) if own % v == 0}
        makespans = _makespans(p, m, costs)
        legal = isinstance(got, int) and got in makespans
        expect(legal, f"{case}: it returned {brief(got)}, and v must divide a rank's {own} layers.")
        took, best = makespans[got], min(makespans.values())
        if took > 1.01 * best:
            found = f"{case}: v = {got} takes {took:g}, and another takes {best:g}."
            raise Failure(f"{found}\n{_why_not_best(p, m, own, latency, got)}".strip())


@chunks.criterion("the choice is right with no latency", points=1)
def free_link(trial: Trial) -> None:
    _expect_best(trial, [0])


@chunks.criterion("the choice is right for small and large latencies", points=2, after=free_link)
def slow_links(trial: Trial) -> None:
    _expect_best(trial, [0.5, 2, trial.vary(4, 3, 5), 30])
