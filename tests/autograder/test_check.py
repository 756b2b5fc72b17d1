import os
import pickle
import re
import threading
import time

import numpy
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.formatters import DisplayFormatter

from shardgrade import attempted, check, serialization
from shardgrade.catalogue import find, load_local
from shardgrade.exercise import Exercise, expect
from shardlab.errors import InputError
from tests.answers import as_in_a_kernel, solved

doubling = Exercise(
    "double", "00_ranks", forbid=["torch.nn.functional.dropout", "colorsys"], seconds=2
)


@doubling.criterion("doubles", points=2)
def doubles(trial):
    expect(trial.call([(3,)]) == [6], "3 doubled is 6 <b>")


@doubling.criterion("again", points=1, after=doubles)
def again(trial):
    expect(trial.call([(3,)]) == [6] and len(trial.runs) == 1, "an equal launch is shared")


def test_a_report_shows_in_full_and_its_plain_text_is_the_score():
    assert str(check("double", lambda x: 2 * x)).startswith("double: 3 of 3 points")
    report = check("double", lambda x: print("seen", x))
    assert (report.passed, report.score, report.max_score) == (False, 0, 3)
    assert 'again: judged once "doubles" passes' in str(report) and "seen 3" in str(report)
    data, _ = DisplayFormatter().format(report)
    assert data["text/plain"] == "0.0" and "6 &lt;b&gt;" in data["text/html"]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the judge unpickled what an answer sent",)


def test_the_judge_runs_neither_the_answer_nor_what_it_returns():
    judge = os.getpid()
    assert check("double", lambda x: 2 * x * (os.getpid() != judge)).passed
    assert not check("double", lambda x: Trap()).passed

    def swaps_the_encoder(x):
        serialization.encode = lambda value: pickle.dumps(Trap())

    assert not check("double", swaps_the_encoder).passed


def spin(x):
    while True:
        pass


@pytest.mark.parametrize(
    ("answer", "says"),
    [
        (spin, "time limit of 2 s"),
        (lambda x: time.sleep(600), "time limit of 2 s"),
        (lambda x: os._exit(0), "crashed"),
        (lambda x: torch.ones(2**32), "allocate|memory"),
        (lambda x: x / 0, r"Your code raised ZeroDivisionError.*\n.*when called with \(3\)"),
        (lambda x: torch.nn.functional.dropout(x), "functional.dropout does this exercise's work"),
        (lambda x: __import__("colorsys").rgb_to_hsv(x, x, x), "colorsys.rgb_to_hsv does"),
        (3, "Pass the function or class itself"),
    ],
)
def test_an_answer_that_misbehaves_gets_a_report(answer, says):
    report = check("double", answer)
    assert report.score == 0 and re.search(says, str(report))
    assert "shardgrade/" not in str(report) and "Traceback" not in str(report)


def notebook(source):
    namespace = {"__name__": "__main__", "dist": dist, "torch": torch}
    exec(source, namespace)
    return namespace


def test_a_report_says_when_an_earlier_answer_is_what_fails(capsys):
    later = "def double(x): return ring_shift(x) * 2\n"
    cells = notebook(later + "def ring_shift(x): raise NotImplementedError('your code here')")
    assert "It uses ring_shift, not attempted yet" in str(check("double", cells["double"]))
    assert "not attempted" in str(check("ring_shift", cells["ring_shift"]))
    assert not attempted(cells["double"])
    assert "Finish the exercise ring_shift first" in capsys.readouterr().out
    cells = notebook(later + "def ring_shift(x): return 0 * x")
    assert attempted(cells["double"])
    assert "your ring_shift, which fails its own check" in str(check("double", cells["double"]))


def test_a_helper_is_not_blamed_for_having_the_name_of_another_lessons_exercise():
    assert find("exchange").lesson != doubling.lesson
    cells = notebook("def exchange(x): return x\ndef double(x): return exchange(x)")
    report = check("double", cells["double"])
    assert not report.passed and "exchange" not in str(report)


def test_no_thread_finds_an_exercise_before_it_has_its_criteria(tmp_path, monkeypatch):
    points = []
    other = threading.Thread(target=lambda: points.append(find("slow_to_load").points))
    monkeypatch.setattr(threading, "other", other, raising=False)
    (tmp_path / "exercises.py").write_text(
        "import threading\n"
        "from shardgrade.exercise import Exercise\n"
        "exercise = Exercise('slow_to_load', 'a test')\n"
        "threading.other.start()\n"
        "threading.other.join(0.2)\n"
        "exercise.criterion('anything', points=2)(print)\n"
    )
    load_local(tmp_path)
    other.join()
    assert points == [2]


def test_a_verdict_does_not_depend_on_the_generator_that_the_judges_threads_share():
    answer = as_in_a_kernel(solved("02_data_parallel"), "broadcast_model")

    def draw_meanwhile(*_):  # as another thread might, while the judge builds a model
        torch.rand(1)

    with torch.nn.modules.module.register_module_parameter_registration_hook(draw_meanwhile):
        assert check("broadcast_model", answer).passed


def test_an_unknown_exercise_is_refused_with_the_nearest():
    with pytest.raises(InputError, match="The nearest is 'ring_all_reduce'"):
        check("ring_allreduce", print)


LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.recursive(
        LEAVES,
        lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(st.integers(), v),
        max_leaves=8,
    )
)
def test_plain_data_comes_back_as_it_went(value):
    assert serialization.decode(serialization.encode(value)) == value


def test_numpys_values_come_back_as_pythons():
    values = [numpy.array(1.5), numpy.eye(2, dtype=int), numpy.True_, numpy.float32(2)]
    assert serialization.decode(serialization.encode(values)) == [1.5, [[1, 0], [0, 1]], True, 2.0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.bool, torch.float64])
def test_tensors_come_back_as_they_went(dtype):
    tensors = [
        t.to(dtype) for t in (torch.arange(6).view(2, 3).T, torch.ones(()), torch.ones(0, 2))
    ]
    torch.testing.assert_close(
        serialization.decode(serialization.encode(tensors)), tensors, rtol=0, atol=0
    )
