"""What only the capstone has: bringing earlier answers, and a race that a class's summary ranks."""

import json
import re
from types import SimpleNamespace

import pytest

from shardgrade import bring, markup, submission
from shardgrade.classroom import export, results
from shardgrade.classroom.course import Course
from shardgrade.classroom.marks import LessonMark
from shardgrade.classroom.roster import Student
from shardgrade.exercises.capstone import race
from shardgrade.exercises.capstone.race import GOALS
from shardgrade.grading import released_lessons
from shardgrade.report import Report
from shardlab.errors import InputError
from shardlab.notebook import lessons
from tests.answers import solved
from tests.autograder import save

CAPSTONE = "21_capstone"


def cell_of(notebook, cell_id):
    return next(cell for cell in notebook["cells"] if cell["id"] == cell_id)


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """In a working folder where lessons 10 and 15 are solved. `typed` is the cell that runs."""
    lessons.copy_missing(tmp_path)
    for lesson in "10_tensor_parallel", "15_all_together":
        text = re.sub(r' *"[^"]*### (BEGIN|END) SOLUTION[^"]*"', '""', json.dumps(solved(lesson)))
        (tmp_path / f"{lesson}.ipynb").write_text(text)
    (tmp_path / ".shardlab").mkdir()
    monkeypatch.chdir(tmp_path)
    written = []
    shell = SimpleNamespace(
        user_ns=dict.fromkeys(["torch", "dist", "F", "IGNORE"]),
        history_manager=SimpleNamespace(input_hist_raw=[]),
        set_next_input=lambda text, replace: written.append((text, replace)),
    )
    monkeypatch.setattr("shardgrade.earlier_answers.get_ipython", lambda: shell)

    def run(typed):
        shell.history_manager.input_hist_raw.append(typed)
        exec(typed, {"bring": bring})
        return written

    return run


def test_the_solution_is_built_from_what_bring_gives_of_the_earlier_solutions(kernel):
    ((text, replaces),) = kernel(markup.source(cell_of(released_lessons()[CAPSTONE], "brought")))
    assert replaces and text.split() == markup.source(cell_of(solved(CAPSTONE), "brought")).split()
    assert "def f_and_g" in text and "def qkv_shard" not in text


def test_bring_names_what_is_not_answered_and_writes_over_no_work(kernel, capsys):
    assert kernel('bring("ShardedAdam")') == []
    assert "No saved answer to ShardedAdam: write it in 14_zero" in capsys.readouterr().out
    ((text, replaces),) = kernel('mine = 1\nbring("load_box")')
    assert "def load_box" in text and not replaces


def test_a_renamed_capstone_with_all_of_a_lessons_answers_is_still_the_capstone(tmp_path):
    notebook = solved(CAPSTONE)
    notebook["cells"] += filter(markup.is_answer, solved("10_tensor_parallel")["cells"])
    path = save(tmp_path / "project.ipynb", notebook)
    assert submission.read(path, released_lessons()).lesson == CAPSTONE


def test_the_lesson_states_the_race_that_the_check_runs():
    sources = list(map(markup.source, released_lessons()[CAPSTONE]["cells"]))
    names = {"Config": type(race.MODEL), "Cluster": type(race.CLUSTER)}
    exec(next(source for source in sources if "def try_out" in source), names)
    assert (names["big"], names["cluster"]) == (race.MODEL, race.CLUSTER)
    goals = re.search(r"points for a step of (.*? s)\. ", "".join(sources))[1]
    assert tuple(map(float, re.findall(r"\d\.\d+", goals))) == GOALS


def test_the_summary_ranks_the_stored_entries_and_equal_times_share_a_place(tmp_path):
    course, rows = Course(tmp_path, "course", ""), []
    for login, seconds in ("ada", 2.4), ("bo", 1.8), ("cy", None), ("<di>", 1.8), ("ed", 9.0):
        reports = {"race_entry": Report("race_entry", 10, step_seconds=seconds)}
        results.save(course, CAPSTONE, login, results.Result("", results.GRADED, reports))
        result = results.stored(course, CAPSTONE, login)
        rows.append(LessonMark(Student(login), CAPSTONE, 10, results.GRADED, 0, result=result))
    export.write(course, {CAPSTONE: rows}, tmp_path)
    table = (tmp_path / "summary.html").read_text().partition("The race")[2]
    assert re.findall(r"<tr><td>(\d)</td><td>(.*?)</td>", table) == [
        ("1", "&lt;di&gt;"),
        ("1", "bo"),
        ("3", "ada"),
        ("4", "ed"),
    ]


def test_bring_takes_classes_and_lists_and_gives_one_line_for_anything_else(kernel):
    ((text, _),) = kernel('bring([type("load_box", (), {}), ["f_and_g"]])')
    assert "def load_box" in text and "def f_and_g" in text
    for wrong in "3", '"no_such_exercise"', "int":
        with pytest.raises(InputError) as caught:
            kernel(f"bring({wrong})")
        assert caught.value._render_traceback_() == [str(caught.value)]
