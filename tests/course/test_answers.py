"""Every wrong answer loses points and is told why; every right one gets full marks."""

import json
import re
import shutil

import pytest

from shardgrade import check, markup, submission
from shardgrade.classroom.sandbox import sandboxed_fork_server
from shardgrade.grading import Grader, released_lessons
from shardlab.ranks.fork_client import ForkServer
from tests.answers import as_in_a_kernel, equivalents_of, solved, variants_of
from tests.mutants import mutants
from tests.support import ROOT

LESSONS = sorted(path.stem for path in (ROOT / "solutions").glob("*.ipynb"))
VARIANTS = [
    pytest.param(lesson, variant, id=f"{lesson}-{variant.exercise}-{variant.title}")
    for lesson in LESSONS
    for variant in variants_of(lesson)
]


@pytest.fixture(scope="module")
def grader():
    with Grader(sandboxed_fork_server if shutil.which("bwrap") else ForkServer) as grader:
        yield grader


@pytest.mark.parametrize("lesson", LESSONS)
def test_each_exercise_has_three_wrong_answers_and_another_right_one(lesson):
    for cell in filter(markup.is_answer, solved(lesson)["cells"]):
        variants = [v for v in variants_of(lesson) if v.exercise == markup.grade_id(cell)]
        assert sum(v.says is not None for v in variants) >= (1 if markup.is_warm_up(cell) else 3), (
            markup.grade_id(cell)
        )
        assert markup.is_warm_up(cell) or any(v.says is None for v in variants), cell["id"]


@pytest.mark.parametrize("lesson", LESSONS)
def test_each_solution_has_mutants_and_those_listed_as_equivalent_are_among_them(lesson):
    for cell in filter(markup.is_exercise, solved(lesson)["cells"]):
        name, lines = markup.grade_id(cell), {line for line, _ in mutants(markup.source(cell))}
        assert set(equivalents_of(lesson, name)) < lines, name


@pytest.mark.slow
@pytest.mark.parametrize(("lesson", "variant"), VARIANTS)
def test_an_answer_is_judged_rightly_and_alike_in_notebook_and_class(
    lesson, variant, grader, tmp_path
):
    notebook, name = solved(lesson, variant), variant.exercise
    report = check(name, as_in_a_kernel(notebook, name))
    print(report)
    assert report.passed == (variant.says is None)
    assert "could not read" not in str(report) or "could not read" in variant.says
    if variant.says is not None:
        feedback = [verdict.detail for verdict in report.verdicts if verdict.mark == "FAIL"]
        assert re.search(variant.says, "\n".join([*feedback, *report.notes]))
        assert not (variant.without and re.search(variant.without, str(report)))
    if not report.max_score:  # a class does not grade a warm-up
        return

    (tmp_path / "work.ipynb").write_text(json.dumps(notebook))
    handed_in = submission.read(tmp_path / "work.ipynb", {lesson: released_lessons()[lesson]})
    in_class = grader.grade(handed_in, secret=20261225, only=name).reports[name]
    print(in_class)
    assert in_class.score == report.score
