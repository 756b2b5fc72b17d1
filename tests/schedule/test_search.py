import json
import sys

import pytest

from shardlab.errors import InputError
from shardlab.schedule import Costs, generate, simulate
from shardlab.schedule.search import search
from tests.support import shared

pytest.importorskip("ortools")
UNEVEN = Costs(F=(18, 16, 21, 15), I=(19, 21, 23, 18), W=(12, 18, 14, 18))


@pytest.mark.slow
def test_every_reference_optimum_is_reached_and_proved():
    for case in json.loads(shared("search.json").read_text()):
        costs, limit = Costs(**case["costs"]), case["max_in_flight"]
        found = search(case["ranks"], case["microbatches"], costs, limit, time_limit=120)
        result = simulate(found.schedule, costs)
        assert (result.makespan, found.proved) == (case["optimum"], True), case
        assert max(result.peak_in_flight) <= limit


@pytest.mark.extended
def test_uneven_stages_beat_zb1p_in_any_unit():
    found = search(4, 8, UNEVEN, 4)
    assert (found.makespan, found.lower_bound, found.proved) == (509, 509, True)
    assert simulate(generate("zb1p", 4, 8), UNEVEN).makespan > 509
    assert search(4, 8, UNEVEN.scaled(0.25), 4).makespan == 509 / 4


@pytest.mark.parametrize("limit", [1, 2, 4, 8])
def test_with_no_time_it_returns_no_worse_than_a_generator_that_fits(limit):
    found = search(4, 8, UNEVEN, limit, time_limit=0)
    results = [simulate(generate(n, 4, 8), UNEVEN) for n in ("naive", "gpipe", "1f1b", "zb1p")]
    assert not found.proved
    assert max(simulate(found.schedule).peak_in_flight) <= limit
    fitting = [result.makespan for result in results if max(result.peak_in_flight) <= limit]
    assert found.lower_bound <= found.makespan <= min(fitting)


def test_a_generator_wins_where_a_whole_backward_is_cheaper_than_its_halves():
    found = search(2, 4, Costs(F=1, B=1, I=1, W=1), 2)
    assert (found.schedule.name, found.makespan) == ("1f1b", 10)


def test_actions_that_take_no_time_still_give_a_valid_order():
    found = search(3, 4, Costs(F=1, I=0, W=0), 2)
    assert max(simulate(found.schedule).peak_in_flight) <= 2


def test_costs_that_had_to_be_rounded_prove_nothing():
    assert not search(2, 2, Costs(F=1 / 3)).proved


def test_a_search_that_cannot_start_says_why(monkeypatch):
    with pytest.raises(InputError, match="no room for a forward"):
        search(2, 2, max_in_flight=0)
    with pytest.raises(InputError, match="at most 20,000 actions"):
        search(64, 512)
    monkeypatch.setitem(sys.modules, "ortools.sat.python", None)
    with pytest.raises(InputError, match=r"shardlab\[search\]"):
        search(2, 2)


@pytest.mark.slow
def test_the_optima_that_lesson_09_is_scored_against_are_the_proved_ones():
    from shardgrade.exercises.lesson_09 import UNEVEN as problems

    for costs, limit, optimum in problems:
        found = search(3, 6, costs, limit)
        assert (found.makespan, found.proved) == (optimum, True)
