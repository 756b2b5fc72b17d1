"""An answer that uses a demonstration's variable, in a real kernel and in a class's grader."""

import html
import re

import nbformat
import pytest

from shardgrade import markup, submission
from tests import kernels
from tests.autograder import LESSON, blank, cell, code, save, work
from tests.support import mostly_extended

DEMONSTRATION = "ranks = 4"
RIGHT = markup.source(cell(work(), "ring_shift"))
FORGETS = """\
def ring_shift(tensor%s):
    rank, received = dist.get_rank(), torch.empty_like(tensor)
    send = dist.P2POp(dist.isend, tensor, (rank + 1) %% ranks)
    receive = dist.P2POp(dist.irecv, received, (rank - 1) %% ranks)
    for request in dist.batch_isend_irecv([send, receive]):
        request.wait()
    return received
"""


CASES = [
    (FORGETS % "", True, 0),
    (FORGETS % "", False, 0),
    (FORGETS % ", ranks=ranks", True, 0),
    ("ranks = 'of my own'\n" + RIGHT, True, 5),
]


def lesson_with(answer):
    """Lesson 00, cut down to its set-up, one demonstration and one exercise."""
    notebook = blank()
    heading = {"cell_type": "markdown", "id": "a", "metadata": {}, "source": "## Four ranks"}
    shown = code(DEMONSTRATION, id="b", execution_count=None)
    graded = [cell(notebook, name) for name in ("ring_shift", "ring_shift_check")]
    notebook["cells"] = [*filter(markup.is_setup, notebook["cells"]), heading, shown, *graded]
    notebook["metadata"]["shardlab"] = {"cells": ["a", "b"]}
    graded[0]["source"] = answer or graded[0]["source"]
    return notebook


@pytest.mark.extended
@pytest.mark.parametrize(
    ("answer", "was_run", "points"),
    mostly_extended(CASES),
    ids=["picks it up", "demonstration not run", "as a default", "has its own"],
)
def test_the_notebook_and_the_class_name_the_variable_and_agree(
    answer, was_run, points, tmp_path, monkeypatch, grader
):
    path = save(tmp_path / "mine.ipynb", lesson_with(answer))
    notebook = nbformat.read(path, 4)
    notebook.cells = [each for each in notebook.cells if was_run or each.id != "b"]
    monkeypatch.setenv("JPY_SESSION_NAME", str(path))
    kernels.execute(notebook, tmp_path, timeout=300)
    shown = notebook.cells[-1].outputs[0]["data"]["text/html"]
    in_notebook = html.unescape(re.sub("</?code>", "`", shown))
    handed_in = submission.read(path, {LESSON: lesson_with(None)})
    in_class = str(grader.grade(handed_in, 7).reports["ring_shift"])
    for report in in_notebook, in_class:
        assert f"{points} of 5 points" in report and "Run All Above" not in report
        assert (f"`{DEMONSTRATION}`" in report and '"Four ranks"' in report) == (not points)
