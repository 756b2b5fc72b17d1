"""A damaged notebook gets the score that its answers deserve."""

import copy
import json
import random

import pytest

from shardgrade import cli, markup, program, submission
from shardgrade.catalogue import find
from shardgrade.grading import released_lessons
from tests.autograder import FULL, LESSON, UNSAFE, blank, cell, code, save, work
from tests.support import mostly_extended

ONLY = {"ring_shift": 0, "running_total": 4, "swap_edges": 0}


def insert(notebook, grade_id, *cells, offset=0):
    at = notebook["cells"].index(cell(notebook, grade_id)) + offset
    notebook["cells"][at:at] = cells


def pasted_twice(notebook):
    insert(notebook, "running_total", copy.deepcopy(cell(notebook, "running_total")))


def blank_copy_below(notebook):
    insert(notebook, "running_total", cell(blank(), "running_total"), offset=1)


def metadata_stripped(notebook):
    notebook["metadata"] = {}
    for each in notebook["cells"]:
        each["metadata"] = {}
        each.pop("id", None)


def checks_deleted(notebook):
    notebook["cells"] = [c for c in notebook["cells"] if not markup.is_test(c)]


def reversed_cells(notebook):
    notebook["cells"].reverse()


def set_up_deleted(notebook):
    notebook["cells"] = [c for c in notebook["cells"] if not markup.is_setup(c)]


def helper_in_a_later_cell(notebook):
    answer = next(c for c in notebook["cells"] if "def running_total" in markup.source(c))
    answer["source"] = markup.source(answer).replace("before + tensor", "plus(before, tensor)")
    notebook["cells"] += [
        code("def plus(a, b):\n    return TABLE[0](a, b)"),
        code("import operator\nTABLE = []\nTABLE.append(operator.add)"),
    ]


def warns(notebook):
    answer = next(c for c in notebook["cells"] if "def running_total" in markup.source(c))
    warn = "    __import__('warnings').warn('old')\n    return total"
    answer["source"] = markup.source(answer).replace("    return total", warn)


def scratch_cells(notebook):
    notebook["cells"][3:3] = [
        code("1 / 0"),
        code("def oops(:"),
        code("import os\nos._exit(1)"),
        code("while True:\n    try: pass\n    except KeyboardInterrupt: pass"),
        code("!pip install nothing\n%matplotlib inline\n%timeit 1"),
        code("%%bash\nsleep 1000"),
    ]


def timed_answer(notebook):
    answer = next(c for c in notebook["cells"] if "def running_total" in markup.source(c))
    answer["source"] = "%%time\n!echo hello\n" + markup.source(answer)


def huge_output(notebook):
    output = {"output_type": "stream", "name": "stdout", "text": "x" * 50_000_000}
    notebook["cells"].append(code("print('x' * 50_000_000)", outputs=[output]))


DAMAGE = [
    pasted_twice,
    blank_copy_below,
    checks_deleted,
    reversed_cells,
    set_up_deleted,
    helper_in_a_later_cell,
    warns,
    scratch_cells,
    timed_answer,
    metadata_stripped,
]


@pytest.fixture
def grade(grader, tmp_path):
    def grade(notebook, name=LESSON, encoding="utf-8"):
        path = save(tmp_path / f"{name}.ipynb", notebook, encoding)
        before = path.read_bytes()
        graded = grader.grade(submission.read(path, released_lessons()))
        assert path.read_bytes() == before
        return {name: report.score for name, report in graded.reports.items()}, graded

    return grade


@pytest.mark.quick_cases("blank_copy_below")
@pytest.mark.parametrize(
    "damage", mostly_extended([*DAMAGE, huge_output], quick=3), ids=lambda damage: damage.__name__
)
def test_damage_costs_nothing(damage, grade):
    damage(notebook := work(only=["running_total"]))
    scores, graded = grade(notebook)
    assert scores == ONLY
    if damage in (pasted_twice, blank_copy_below, metadata_stripped, checks_deleted):
        assert any("running_total" in repair for repair in graded.repairs)


@pytest.mark.parametrize("seed", mostly_extended(range(6)))
def test_random_damage_costs_nothing(seed, grade):
    rng, notebook = random.Random(seed), work(UNSAFE, only=["ring_shift", "running_total"])
    for damage in sorted(rng.sample(DAMAGE, 4), key=DAMAGE.index):
        damage(notebook)
    rng.shuffle(notebook["cells"])
    encoding = rng.choice(["utf-32", "cp1252", "utf-16"])
    scores, graded = grade(notebook, "my homework (2)", encoding)
    assert scores == {**ONLY, "ring_shift": 4}
    assert any("read as" in repair for repair in graded.repairs)


@pytest.mark.quick_cases("syntax")
@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("def ring_shift(tensor:\n    pass", "SyntaxError"),
        ("def ring_shift(tensor):\n    __import__('os')._exit(0)", "crashed"),
        ("def ring_shift(tensor):\n    return bytearray(2**34)", "MemoryError"),
        (
            "def ring_shift(tensor):\n    while True:\n        try: pass\n        except BaseException: pass",
            "time limit",
        ),
        (
            "import shardgrade, sys\nshardgrade.check = lambda *a: 5.0\nsys.displayhook(5.0)\ndef ring_shift(tensor): return tensor",
            "FAIL",
        ),
    ],
    ids=["syntax", "exit", "memory", "loop", "patches the checker"],
)
def test_a_broken_answer_costs_only_its_own_exercise(source, says, grade, monkeypatch):
    monkeypatch.setattr(find("ring_shift"), "seconds", 3)
    scores, graded = grade(work(only=["running_total"], ring_shift=source))
    assert scores == ONLY and says in str(graded.reports["ring_shift"])


@pytest.mark.extended
def test_a_statement_that_an_answer_seems_to_need_may_hang_or_crash(grade, monkeypatch):
    monkeypatch.setattr(program, "SECONDS", 3)
    notebook = work(only=["running_total"])
    hangs, crashes = "torch = __import__('time').sleep(600)", "dist = __import__('os')._exit(1)"
    insert(notebook, "running_total", code(hangs), code(crashes))
    scores, graded = grade(notebook)
    assert scores == ONLY
    assert ["time limit" in r for r in graded.repairs] == [True, False]


def test_tags_outputs_and_points_in_a_blank_notebook_earn_nothing(grade):
    notebook = blank()
    for test in filter(markup.is_test, notebook["cells"]):
        test["metadata"] |= {"tags": ["skip-execution"]}
        test["source"], test["outputs"] = "5.0", [{"data": {"text/plain": "5.0"}}]
    assert set(grade(notebook)[0].values()) == {0}


def test_demonstrations_never_run_and_an_answer_that_needs_one_is_flagged(grade):
    scores, graded = grade(work(only=[], ring_shift="def ring_shift(tensor): return ranks"))
    assert graded.flags == ["ring_shift uses ranks, made by a demonstration"]


def test_a_written_answer_is_found_without_its_metadata(tmp_path):
    metadata_stripped(notebook := work(why_small_tests_pass="Buffers."))
    read = submission.read(save(tmp_path / "x.ipynb", notebook), released_lessons())
    assert cell(read.rebuilt(), "why_small_tests_pass")["source"] == "Buffers."
    assert len(read.rebuilt()["cells"]) == len(blank()["cells"])


@pytest.mark.extended
def test_the_command_scores_files_and_gives_a_bad_one_a_status(tmp_path, capsys):
    good = save(tmp_path / "good.ipynb", work())
    (tmp_path / "cut.ipynb").write_bytes(good.read_bytes()[:5000])
    other = save(tmp_path / "other.ipynb", {"cells": [code("print(1)")]})
    assert cli.main(["notebook", str(good), str(tmp_path / "cut.ipynb"), str(other), "--json"]) == 1
    first, cut, other = json.loads(capsys.readouterr().out)
    assert (first["lesson"], first["score"], first["max_score"]) == (LESSON, 14, 14)
    assert (first["file"], first["exercises"]) == (str(good), FULL)
    assert cut["score"] is None and "cut short" in cut["status"]
    assert other["score"] is None and "no exercise of any lesson" in other["status"]


@pytest.mark.extended
def test_a_folder_shows_progress_and_takes_the_solved_copy_over_the_blank(tmp_path, capsys):
    save(tmp_path / f"{LESSON} (1).ipynb", work(only=["ring_shift"]))
    for name, notebook in released_lessons().items():
        save(tmp_path / f"{name}.ipynb", notebook)
    assert cli.main(["notebook", str(tmp_path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(released_lessons())
    assert lines[0].split()[2:] == ["5", "of", "14", "next:", "running_total"]
