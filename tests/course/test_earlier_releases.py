"""Each solution of an earlier release, as a working folder migrates it, on today's checks."""

import nbformat
import pytest

from shardgrade import markup
from shardlab.notebook.lessons import with_current_imports
from tests import kernels
from tests.course.test_lesson_runs import shown_scores
from tests.support import RELEASED_LESSONS, released


@pytest.mark.slow
@pytest.mark.parametrize(("commit", "lesson"), RELEASED_LESSONS)
def test_it_runs_and_keeps_the_points_that_it_had(commit, lesson, tmp_path):
    notebook, blank = (
        nbformat.reads(with_current_imports(released(f"{folder}/{lesson}.ipynb", commit)), 4)
        for folder in ("solutions", "lessons")
    )
    tests = filter(markup.is_test, blank.cells)
    points = {markup.exercise_of(cell): cell.metadata.nbgrader.points for cell in tests}
    kernels.execute(notebook, tmp_path, timeout=900)
    assert shown_scores(notebook) == points and points
