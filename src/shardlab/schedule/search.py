"""Searching for the best order of F, I and W, with one stage per rank, by OR-Tools' CP-SAT."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise, product

from shardlab.errors import InputError
from shardlab.schedule.actions import Action, Schedule, Slot
from shardlab.schedule.costs import Costs
from shardlab.schedule.generators import generate
from shardlab.schedule.simulator import simulate

MAX_SEARCH_ACTIONS = 20_000
_BASELINES = ("zb1p", "1f1b", "gpipe", "1f1b-overlap", "naive")


@dataclass(frozen=True)
class SearchResult:
    """If `proved`, no order of F, I and W that keeps the microbatches in order is faster."""

    schedule: Schedule
    makespan: float
    proved: bool
    lower_bound: float


def search(
    ranks: int,
    microbatches: int,
    costs: Costs | None = None,
    max_in_flight: int | None = None,
    time_limit: float = 30,
) -> SearchResult:
    """Return the best schedule that is found within `time_limit` seconds.

    No rank holds more than `max_in_flight` microbatches. The result is never worse than the best
    generator within that limit. A generator can even beat the search, if B costs less than I + W,
    or if an overlapped pair costs less than F + B.
    """
    costs, limit = costs or Costs(), microbatches if max_in_flight is None else max_in_flight
    if (actions := 3 * ranks * microbatches) > MAX_SEARCH_ACTIONS:
        raise InputError(
            f"a search takes at most {MAX_SEARCH_ACTIONS:,} actions, not {actions:,}: "
            "use fewer ranks or microbatches, or zb1p"
        )
    baselines = [simulate(generate(name, ranks, microbatches), costs) for name in _BASELINES]
    if limit < 1:
        raise InputError(
            f"a limit of {limit} in flight leaves no room for a forward: use 1 or more"
        )
    if not time_limit >= 0:
        raise InputError(f"the time limit must be 0 seconds or more, not {time_limit}")

    start = _starting_point(ranks, microbatches, limit)
    solved, proved, bound = _solve(start, costs, limit, time_limit)
    fitting = [result for result in baselines if max(result.peak_in_flight) <= limit]
    best = min([simulate(solved, costs), *fitting], key=lambda result: round(result.makespan, 9))
    return SearchResult(best.schedule, best.makespan, proved, min(bound, best.makespan))


def _starting_point(p: int, m: int, limit: int) -> Schedule:
    """Return ZB-1P, with its warm-up and its delay of W shortened to respect the limit."""

    def row(rank: int) -> Iterator[Action]:
        warmup, w_delay = min(p - rank, limit) - 1, min(p, limit) - 1
        for tick in range(m + w_delay):
            due = {"F": tick, "I": tick - warmup, "W": tick - w_delay}
            yield from (Action(rank, kind, i) for kind, i in due.items() if 0 <= i < m)

    return Schedule(tuple(tuple((a,) for a in row(rank)) for rank in range(p)), "search")


def _integer_costs(costs: Costs, stages: int) -> tuple[Costs, float, bool]:
    """CP-SAT needs integers. Return the costs in ticks, the ticks per unit, and if it is exact."""
    table = costs.table(stages)
    values = [costs.p2p, *table["F"], *table["I"], *table["W"]]
    scale: float = math.lcm(*(Fraction(str(value)).denominator for value in values))
    exact = scale * Fraction(max(values)) <= 10**9
    if not exact:
        scale = 10**6 / max(values)
    F, I, W = ([round(value * scale) for value in table[kind]] for kind in "FIW")
    return Costs(F=F, I=I, W=W, p2p=round(costs.p2p * scale)), scale, exact


def _solve(
    start: Schedule, costs: Costs, limit: int, time_limit: float
) -> tuple[Schedule, bool, float]:
    try:
        from ortools.sat.python import cp_model
    except ImportError:
        raise InputError('a search needs OR-Tools: pip install "shardlab[search]"') from None

    p, m = start.ranks, start.microbatches
    ticks, scale, exact = _integer_costs(costs, p)
    table, first = ticks.table(p), simulate(start, ticks)
    length = {a: int(table[a.kind][a.stage]) for r in range(p) for a in start.actions(r)}

    model = cp_model.CpModel()
    makespan = model.new_int_var(0, int(first.makespan), "makespan")
    begins = {action: model.new_int_var(0, int(first.makespan), str(action)) for action in length}
    for before, after in _precedences(p, m, limit):
        latency = int(ticks.p2p) if before.stage != after.stage else 0
        model.add(begins[after] >= begins[before] + length[before] + latency)
    for rank in range(p):
        model.add_no_overlap(
            model.new_fixed_size_interval_var(begins[a], length[a], "") for a in start.actions(rank)
        )
        last = Action(rank, "W", m - 1)
        model.add(makespan >= begins[last] + length[last])
    model.minimize(makespan)
    model.add_hint(makespan, int(first.makespan))
    for rank in range(p):
        for action, time in zip(start.actions(rank), first.starts[rank]):
            model.add_hint(begins[action], int(time))

    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds = time_limit
    # Its workers use different methods, so several of them help even on two cores.
    solver.parameters.num_workers = min(16, max(8, os.cpu_count() or 1))
    status = solver.solve(model)
    if status not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return start, False, max(first.busy) / scale

    def sort_key(slot: Slot) -> tuple[int, int, int, int]:
        (action,) = slot
        # Actions of zero duration can start together. This order respects their dependencies.
        begin = solver.value(begins[action])
        return begin, length[action], action.microbatch, "FIW".index(action.kind)

    rows = tuple(tuple(sorted(row, key=sort_key)) for row in start.rows)
    proved = exact and status == cp_model.OPTIMAL
    return Schedule(rows, "search"), proved, solver.best_objective_bound / scale


def _precedences(p: int, m: int, limit: int) -> Iterator[tuple[Action, Action]]:
    """Yield pairs of actions in which the first must end before the second starts."""
    for i in range(m):
        forwards = [Action(stage, "F", i) for stage in range(p)]
        backwards = [Action(stage, "I", i) for stage in reversed(range(p))]
        yield from pairwise(forwards + backwards)
    for stage, i in product(range(p), range(m)):
        yield Action(stage, "I", i), Action(stage, "W", i)
        if i + 1 < m:
            yield from ((Action(stage, kind, i), Action(stage, kind, i + 1)) for kind in "FIW")
        if i + limit < m:  # the memory limit: a later F must wait for this W
            yield Action(stage, "W", i), Action(stage, "F", i + limit)
