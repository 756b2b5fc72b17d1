import json
import re
from itertools import product

import pytest

from shardlab.errors import InputError
from shardlab.schedule import GENERATORS, Costs, Schedule, generate, simulate, validate
from shardlab.schedule.generators import CHUNKED, GROUPED
from tests.support import shared


def references():
    return json.loads(shared("schedules.json").read_text())


def test_generators_equal_the_reference_orders_action_for_action():
    cases = [case for case in references() if case["name"] in GENERATORS]
    assert {case["name"] for case in cases} == set(GENERATORS) - {"naive"}
    for case in cases:
        shape = case["name"], case["ranks"], case["microbatches"], case["chunks"]
        assert generate(*shape).order == case["order"], shape
        if "group" in case:
            assert generate(*shape, group=case["group"]).order == case["order"], shape


def test_simulator_gives_the_reference_makespans_and_peaks():
    for case in references():
        result = simulate(Schedule.parse(case["order"]), Costs(**case["costs"]))
        assert result.makespan == case["makespan"], case["name"]
        assert result.peak_in_flight == case["peak_in_flight"], case["name"]


@pytest.mark.quick_cases("naive", "gpipe")
@pytest.mark.parametrize("name", GENERATORS)
def test_generator_is_valid_on_its_whole_range_and_refuses_the_rest(name):
    for p, m, v in product(range(1, 9), range(1, 21), range(1, 5) if name in CHUNKED else [None]):
        too_few = name.startswith("dualpipe") and m < 2 * p
        if too_few or (name == "dualpipe" and (p % 2 or m % 2)):
            with pytest.raises(InputError, match="nearest shape") as refusal:
                generate(name, p, m)
            nearest = re.search(r"(\d+) ranks and (\d+) microbatches", str(refusal.value))
            validate(generate(name, *map(int, nearest.groups())))
        else:
            schedule = validate(generate(name, p, m, v))
            assert (schedule.ranks, schedule.microbatches) == (p, m)
            assert v is None or schedule.stages == p * v


def test_naive_runs_one_microbatch_at_a_time():
    result = simulate(generate("naive", 4, 3))
    assert result.makespan == 3 * 4 * 3
    assert result.peak_in_flight == [1] * 4


@pytest.mark.parametrize("name", GROUPED)
def test_a_group_that_deadlocks_is_refused_with_one_that_works(name):
    refusals = 0
    for p, m, g in product([2, 4, 5], [5, 9], range(1, 11)):
        try:
            validate(generate(name, p, m, 3, g))
        except InputError as error:
            refusals += 1
            validate(generate(name, p, m, 3, int(re.search(r"use groups of (\d+)", str(error))[1])))
    assert refusals


@pytest.mark.parametrize(
    ("shape", "says"),
    [
        (("2f2b", 2, 2), "choose from naive, gpipe"),
        (("gpipe", 0, 2), "ranks must be 1 or more"),
        (("gpipe", 2, -1), "microbatches must be 1 or more"),
        (("1f1b", 2, 2, 2), "1 chunk per rank, not 2"),
        (("zbv", 2, 2, 3), "2 chunks per rank, not 3"),
        (("gpipe", 2, 2, None, 2), "no microbatch groups"),
        (("interleaved", 10**6, 10**6), "limit is 1,000,000"),
    ],
)
def test_a_bad_shape_is_refused_in_one_line(shape, says):
    with pytest.raises(InputError, match=says):
        generate(*shape)


@pytest.mark.parametrize(("p", "m"), [(2, 4), (4, 8), (8, 24)])
def test_bubbles_follow_the_formulas(p, m):
    for name in "gpipe", "1f1b":
        result = simulate(generate(name, p, m))
        assert result.bubble == pytest.approx((p - 1) / m)
        assert result.idle_share == pytest.approx((p - 1) / (m + p - 1))
    assert simulate(generate("interleaved", p, m, 3)).bubble == pytest.approx((p - 1) / (3 * m))


@pytest.mark.parametrize(("p", "m"), [(2, 8), (4, 16), (6, 18)])
def test_the_manuals_table_of_bubbles_and_memory_holds(p, m):
    table = {  # the bubble times m/(p − 1), and the microbatches in flight
        "naive": (m, 1),
        "gpipe": (1, m),
        "1f1b": (1, p),
        "1f1b-overlap": (1, 2 * p),
        "interleaved": (1 / 2, p + (p - 1) / 2),
        "interleaved-overlap": (1 / 2, p + p / 2),
        "looped-bfs": (1 / 2, m),
        "zb1p": (1 / 3, p),
        "zbv": (1 / 6, p),
    }
    for name, expected in table.items():
        result = simulate(generate(name, p, m))
        memory = max(result.peak_in_flight) * p / result.schedule.stages
        assert (result.bubble * m / (p - 1), memory) == pytest.approx(expected), name


@pytest.mark.parametrize(("p", "m"), [(4, 8), (8, 20), (6, 30)])
def test_dualpipes_published_idle_time_and_memory_are_reproduced(p, m):
    f, w, fb = 4, 3, 9
    for name, ranks in ("dualpipe", p), ("dualpipev", p // 2):
        result = simulate(generate(name, ranks, m), Costs(F=f, I=f, W=w, FB=fb))
        assert result.makespan - min(result.busy) == (p // 2 - 1) * (fb + (f + w) - 3 * w)
        assert max(result.peak_in_flight) == p + 1


@pytest.mark.parametrize("rank", range(4))
def test_1f1b_waits_for_its_first_gradient_and_in_the_cool_down_but_not_between(rank):
    result, warmup = simulate(generate("1f1b", 4, 8)), 3 - rank
    starts, ends = result.starts[rank], result.ends[rank]
    late = [place for place in range(1, 16) if starts[place] > ends[place - 1]]
    assert late == ([warmup + 1, *range(16 - warmup, 16)] if warmup else [])
