"""Each control of each explorer in the course, moved as far as it goes."""

import inspect
import pkgutil
import random
import re
from importlib import import_module
from types import SimpleNamespace

import ipywidgets
import pytest

import shardlab.show
from shardlab.errors import InputError
from shardlab.show import plans, schedule, stepper, style
from shardlab.show.widgets import explorer

EXPLORERS = [stepper.stepper] + [
    function
    for found in pkgutil.iter_modules(shardlab.show.__path__, "shardlab.show.")
    for name, function in inspect.getmembers(import_module(found.name), inspect.isfunction)
    if name.endswith("_explorer") and function.__module__ == found.name
]


def extremes(control):
    if isinstance(control, ipywidgets.Checkbox):
        return [False, True]
    if isinstance(control, ipywidgets.Dropdown):
        return control.options
    if isinstance(control, ipywidgets.SelectionSlider):
        return [control.options[0], control.options[-1]]
    if isinstance(control, ipywidgets.FloatLogSlider):
        return [control.base**control.min, control.base**control.max]
    return [control.min, control.max]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("build", EXPLORERS, ids=lambda build: build.__name__)
def test_every_control_changes_the_picture_and_none_breaks_it(build):
    box = build()
    for name, control in box.controls.items():
        if control.disabled:
            continue
        start, views = control.value, {box.view.value}
        for value in extremes(control):
            control.value = value
            views.add(box.view.value)
        control.value = start
        assert len(views) > 1, f"{name} changes nothing"


@pytest.mark.slow
@pytest.mark.parametrize("build", EXPLORERS, ids=lambda build: build.__name__)
def test_no_setting_gets_a_message_about_the_command_line(build, monkeypatch):
    def skip_drawing(*_args, **_kwargs):
        raise InputError("a picture")

    monkeypatch.setattr(style, "Figure", skip_drawing)
    box, views = build(), set()
    moves = [(control, value) for control in box.controls.values() for value in extremes(control)]
    for control, value in moves:  # each alone
        start, control.value = control.value, value
        views.add(box.view.value)
        control.value = start
    for control, value in random.Random(0).choices(moves, k=4 * len(moves)):  # and together
        control.value = value
        views.add(box.view.value)
    print(*sorted(views), sep="\n")
    assert [view for view in views if re.search(r"--\w|\bflags?\b|shardlab ", view)] == []


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("too long: use --seq 64 or less", "too long: set <b>tokens</b> to 64 or less"),
        ("shorten --seq, or raise --max-size", "shorten <b>tokens</b>, or raise <b>max size</b>"),
        ("--time-limit must be < 5", "time limit must be &lt; 5"),
    ],
)
def test_a_message_names_the_controls_in_place_of_flags(message, shown):
    def refuse(**_values):
        raise InputError(message)

    box = explorer(refuse, seq=ipywidgets.IntSlider(description="tokens"), max_size=(1, 1, 2))
    assert box.view.value == f"<p>{shown}</p>"


def test_a_slider_that_neither_schedule_uses_is_disabled():
    controls = schedule.schedule_explorer().controls
    assert controls["v"].disabled and controls["overlap"].disabled
    controls["second"].value = "interleaved-overlap"
    assert not controls["v"].disabled and not controls["overlap"].disabled


@pytest.mark.extended
def test_choosing_a_model_with_few_positions_shortens_the_sequence():
    box = plans.plan_explorer()
    box.controls["model"].value = "gpt2"
    assert box.controls["seq"].value == 1024 and box.view.value.startswith("<img")


def test_an_error_in_the_learners_function_replaces_the_picture():
    def draw(ranks):
        return SimpleNamespace(_repr_html_=lambda: f"<img alt={12 // (ranks - 3)}>")

    box = explorer(draw, ranks=(2, 1, 4))
    box.controls["ranks"].value = 3
    assert "<img" not in box.view.value and "ZeroDivisionError" in box.view.value
    box.controls["ranks"].value = 4
    assert box.view.value == "<img alt=12>"
