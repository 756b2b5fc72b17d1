import json
import pickle
import random
import subprocess
import sys

import pytest

from shardlab.errors import InputError
from shardlab.schedule import (
    GENERATORS,
    Costs,
    Deadlock,
    Schedule,
    ScheduleError,
    generate,
    simulate,
    validate,
)
from shardlab.schedule.messages import plan_messages
from tests.schedule.random_schedules import random_schedule
from tests.support import shared


@pytest.mark.parametrize(
    ("rows", "says"),
    [
        ([], "empty"),
        (["0F0 0B0", ""], "rank 1 has no actions"),
        (["0F0"], "0B0 is missing: rank 0 stops at 0F0"),
        (["0F0 0I0"], "0W0 is missing"),
        (["0F0 0W0"], "0I0 is missing"),
        (["0B0"], "0F0 is missing: 0B0 on rank 0 needs it"),
        (["0F1 0B1"], "0F0 is missing: every stage"),
        (["0F0 0F0 0B0"], "0F0 is repeated on rank 0"),
        (["0F0 0B0", "0F0 0B0"], "0F0 is repeated on ranks 0 and 1"),
        (["0B0 0F0"], "0B0 before its forward"),
        (["(0F0;0B0)OVERLAP_F_B"], "0B0 before its forward"),
        (["0F0 0W0 0I0"], "0W0 before its input gradient"),
        (["0F0 0B0 0W0"], "0B0 already includes 0W0"),
        (["0F0", "0B0"], "where its activations were saved"),
        (["0F0 0X0"], "'0X0' is not an action"),
        (["(0F0;0F1)OVERLAP_F_B"], "one F with one B"),
        (["999999F999999"], "the most that a schedule may have"),
        (["1F0 0F0 1B0 0B0"], "1F0, which needs 0F0 from later in its own schedule"),
    ],
)
def test_a_bad_schedule_is_explained(rows, says):
    with pytest.raises(ScheduleError, match=says):
        validate(Schedule.parse(rows))


def test_a_deadlock_names_the_cycle_and_no_bystander():
    rows = ["0F0 0F1 0B0 0B1", "1F0 1I0 1W0 1F1 1B1", "2F0 2F1 2I0 2W0 2B1"]
    with pytest.raises(Deadlock) as caught:
        validate(Schedule.parse(rows))
    deadlock = pickle.loads(pickle.dumps(caught.value))
    assert [(w.rank, str(w.needs), w.holder) for w in deadlock.cycle] == [
        (1, "2I0", 2),
        (2, "1F1", 1),
    ]
    assert [len(ends) for ends in deadlock.so_far.ends] == [2, 1, 1]


def test_costs_are_per_stage_and_latency_is_paid_only_between_ranks():
    costs = Costs.parse("F=1:2:3:4, b=10, p2p=0.5")
    assert simulate(Schedule.parse(["0F0 3F0 3B0 0B0", "1F0 2F0 2B0 1B0"]), costs).makespan == 52


def test_a_pair_costs_its_two_halves_unless_fb_is_given():
    schedule = Schedule.parse(["0F0 1F0 (0F1;1B0)OVERLAP_F_B 0B0 1F1 1B1 0B1"])
    assert simulate(schedule, Costs(F=(1, 2), B=(10, 20))).makespan == 66
    assert simulate(schedule, Costs(F=(1, 2), B=(10, 20), FB=20)).makespan == 65


@pytest.mark.parametrize(
    "text", ["F", "X=1", "F=a", "F=-1", "F=nan", "F=1,F=2", "p2p=1:2", "F=1,5", "F=1:2:3"]
)
def test_bad_costs_are_refused(text):
    with pytest.raises(InputError):
        simulate(generate("gpipe", 2, 2), Costs.parse(text))


@pytest.mark.extended
def test_zero_bubbles_published_rates_are_reproduced_to_four_decimals():
    for row in json.loads(shared("published.json").read_text())["zero_bubble"]["rows"]:
        costs = Costs(F=row["T_F"], I=row["T_B"], W=row["T_W"], p2p=row["T_comm"])
        for name, column in [("1f1b", "1F1B"), ("zb1p", "ZB-H1")]:
            result = simulate(generate(name, row["ranks"], row["microbatches"]), costs)
            assert round(1 - result.busy[0] / result.longest_span, 4) == row["bubble_rate"][column]


def finishes_unbuffered(plan):
    """Replay NCCL at its strictest: one queue a rank, and a message needs both ends at the head."""
    programs = [
        [x for t in instructions for x in [*t.posts, *[None] * t.waits]] for instructions in plan
    ]
    queues, credit = [[] for _ in plan], [0] * len(plan)
    moved = True
    while moved:
        moved = False
        for rank, program in enumerate(programs):
            while program and (program[0] or credit[rank]):
                if message := program.pop(0):
                    queues[rank].append(message)
                else:
                    credit[rank] -= 1
                moved = True
            for message in queues[rank][:1]:
                if all(queues[end][:1] == [message] for end in message[:2]):
                    for end in message[:2]:
                        queues[end].pop(0)
                        credit[end] += 1
                    moved = True
    return not any(programs) and not any(queues)


@pytest.mark.extended
def test_planned_messages_need_no_buffering():
    rng = random.Random(0)
    schedules = [generate(name, 4, m) for name in GENERATORS for m in (8, 10)]
    for schedule in schedules + [random_schedule(seed, 2 + seed % 4, 8, 6) for seed in range(300)]:
        costs = Costs(**{kind: rng.randint(0, 5) for kind in ("F", "I", "W", "p2p")})
        assert finishes_unbuffered(plan_messages(schedule, costs)), schedule.name


def test_the_replay_catches_messages_that_cross():
    plan = plan_messages(generate("1f1b", 2, 3))
    posts = [message for instruction in plan[0] for message in instruction.posts]
    plan[0] = [plan[0][0]._replace(posts=posts[::-1], waits=len(posts))]
    assert not finishes_unbuffered(plan)


def test_the_schedule_command_never_imports_torch():
    code = "import sys, shardlab.cli.schedule; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_schedule_may_be_forward_only_if_it_says_so():
    forwards = generate("1f1b", 4, 6).forwards()
    result = simulate(forwards)
    assert (result.makespan, result.peak_in_flight) == (6 + 4 - 1, [1] * 4)
    with pytest.raises(ScheduleError, match="0B0 is missing"):
        simulate(Schedule(forwards.rows))
    with pytest.raises(ScheduleError, match="forward only: remove 0B0"):
        simulate(Schedule(generate("1f1b", 4, 6).rows, forward_only=True))
