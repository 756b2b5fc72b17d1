"""Each lesson from top to bottom, alone in a folder as it is on Colab. It needs no nbgrader."""

import json

import nbformat
import pytest

from shardgrade import markup
from shardgrade.catalogue import find
from shardlab.notebook import lessons
from tests import kernels
from tests.support import ROOT

pytestmark = [pytest.mark.lessons, pytest.mark.parametrize("lesson", lessons.shipped())]


def executed(folder, lesson, where):
    notebook = nbformat.reads(json.dumps(lessons.standalone(ROOT / folder / f"{lesson}.ipynb")), 4)
    kernels.execute(notebook, where, timeout=900)
    nbformat.write(notebook, where / f"{folder}-{lesson}.ipynb")  # to look at, if this fails
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert "deprecated" not in json.dumps(outputs)  # what ranks warn of comes as plain output
    return notebook


def shown_scores(notebook):
    tests = filter(markup.is_test, notebook.cells)
    return {markup.exercise_of(c): float(c.outputs[-1].data["text/plain"]) for c in tests}


def test_the_solution_runs_and_scores_full_marks(lesson, tmp_path):
    notebook = executed("solutions", lesson, tmp_path)
    scores = shown_scores(notebook)
    assert scores == {name: find(name).points for name in scores}
    assert "not correct yet" not in json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert "Finish the exercise" not in json.dumps([cell.get("outputs") for cell in notebook.cells])


def test_the_untouched_lesson_runs_and_scores_nothing(lesson, tmp_path):
    notebook = executed("lessons", lesson, tmp_path)
    assert set(shown_scores(notebook).values()) == {0}
    for cell in filter(markup.is_test, notebook.cells):
        assert "not attempted" in cell.outputs[-1].data["text/html"]
