import pytest
from matplotlib.colors import to_hex

from shardlab.errors import InputError
from shardlab.schedule import GENERATORS, Costs, Schedule, generate, simulate
from shardlab.show.schedule import compare, schedule_explorer, side_by_side, timeline
from shardlab.show.stepper import megatron_calls, replay, snapshots, stepper
from shardlab.show.steps import step_through
from shardlab.show.versions import version_timeline


@pytest.mark.parametrize("name", GENERATORS)
def test_a_timeline_has_a_box_for_every_action(name):
    schedule = generate(name, 2, 4)
    boxes = timeline(schedule).figure.axes[0].collections[0].get_paths()
    assert len(boxes) == sum(len(slot) for row in schedule.rows for slot in row)


def test_a_deadlock_is_drawn_with_its_waits_even_when_nothing_ran():
    picture = timeline(Schedule.parse(["1F0 0F0 1B0 0B0"]))
    assert "1F0 needs 0F0 from rank 0" in [t.get_text() for t in picture.figure.axes[0].texts]
    assert "deadlock" in picture.alt and picture.png()


def test_free_actions_draw_without_error():
    assert timeline(generate("gpipe", 2, 2), Costs(F=0, B=0)).png()


def test_two_schedules_of_one_name_are_both_compared():
    picture = compare([simulate(generate("interleaved", 2, 4, chunks)) for chunks in (2, 3)])
    assert len(picture.figure.axes) == picture.alt.count("interleaved: makespan") == 2


def test_the_legend_has_the_kinds_that_only_later_ranks_run():
    (legend,) = timeline(Schedule.parse(["0F0 0B0", "1F0 1I0 1W0"])).figure.legends
    assert [text.get_text()[0] for text in legend.get_texts()] == list("FBIW")


def test_a_comparison_holds_the_model_fixed():
    alt = side_by_side("1f1b", "interleaved", p=4, m=8, v=2).alt
    assert "1f1b: makespan 33, bubble 0.375, at most 4 in flight" in alt
    assert "interleaved: makespan 28.5, bubble 0.188, at most 5.5 in flight" in alt


def test_the_explorer_redraws_and_explains_a_shape_that_is_refused():
    box = schedule_explorer()
    assert {"p", "m", "v", "F", "I", "W", "latency"} <= set(box.controls)
    box.controls["m"].value = 4
    assert "1f1b: makespan 21" in box.view.value
    box.controls["second"].value = "dualpipe"
    assert "nearest shape is 4 ranks and 8 microbatches" in box.view.value


def numbered_share(axes):
    boxes, *labels = axes.collections
    return sum(len(each.get_paths()) for each in labels) / len(boxes.get_paths())


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize(("p", "m"), [(2, 4), (4, 16), (8, 32)])
def test_the_boxes_are_numbered_in_the_step_or_else_in_a_close_up(name, p, m):
    picture = side_by_side(name, name, p=p, m=m, v=4, close_up=0.5)
    assert numbered_share(picture.figure.axes[-1]) > 0.8  # the ends of a close-up cut a few
    assert to_hex(picture.figure.get_facecolor(), keep_alpha=True) == "#ffffffff"  # in any theme


def test_a_white_edge_never_hides_a_thin_box():
    boxes = timeline(generate("naive", 8, 32)).figure.axes[0].collections[0]
    assert not any(boxes.get_linewidths())


def test_the_close_up_appears_when_it_is_needed_and_reaches_both_ends():
    box = schedule_explorer("zbv", "dualpipev")
    assert box.controls["close_up"].disabled
    box.controls["m"].value = 32
    assert not box.controls["close_up"].disabled and "close-up from time 0 to" in box.view.value
    box.controls["close_up"].value = 1
    assert "zbv: makespan 97.5" in box.view.value and " to 97.5;" in box.view.value


def test_the_worked_case_has_three_sends_and_three_receives_per_rank():
    for rank in range(2):
        messages = [message for call in megatron_calls(rank, 2, 3) for message in call.messages]
        assert sorted(source == rank for source, _, _ in messages) == [False] * 3 + [True] * 3


@pytest.mark.parametrize(("p", "m"), [(1, 2), (2, 3), (4, 2), (3, 5)])
def test_stepping_through_the_calls_ends_with_every_rank_finished(p, m):
    last = snapshots([megatron_calls(rank, p, m) for rank in range(p)])[-1]
    assert (last.time, last.states) == (3 * (m + p - 1), ["finished"] * p)


def test_the_stepper_says_who_is_blocked_and_what_is_saved():
    box = stepper()
    box.controls["step"].value = 3
    assert "Rank 0 is blocked at send_forward_recv_backward(1, 0)" in box.view.value
    assert "saved microbatches: 0, 1" in box.view.value


def test_versions_are_drawn_with_those_held_and_a_wrong_one_is_refused():
    picture = version_timeline(lambda i, rank: max(0, i - (1 - rank)), 2, 6, until=9)
    assert [text.get_text().split() for text in picture.figure.axes[0].texts[2:]] == [
        ["holds", "1", "2"],
        ["holds", "2"],
    ]
    with pytest.raises(InputError, match="not None"):
        version_timeline(lambda i, rank: None, 2, 2)


@pytest.mark.extended
def test_a_replay_sends_each_result_and_keeps_a_microbatch_in_flight_until_its_w():
    schedule = Schedule.parse(["0F0 0I0 0W0", "1F0 1I0 1W0"])
    steps = step_through(replay, schedule, Costs(F=1, I=1, W=1), {0: "Start."}, ranks=2).steps
    assert [step.caption for step in steps[:2]] == ["Time 0 to 1. Start.", "Time 1 to 2."]
    assert [[t.ranks for t in step.transfers] for step in steps] == [[(0, 1)], [], [(1, 0)], [], []]
    first = [step.held[0] for step in steps]
    assert [held["runs now"] for held in first] == [["0F0"], ["idle"], ["idle"], ["0I0"], ["0W0"]]
    assert [held["in flight afterwards"] for held in first] == [["0F0"]] * 4 + [[]]
