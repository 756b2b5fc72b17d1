"""Two changes to Formgrader for which nbgrader has no setting.

Its totals include the late penalty, and Generate Feedback skips the students who have no score.
"""

from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

from nbgrader.api import SubmittedNotebook
from nbgrader.apps.api import NbGraderAPI
from nbgrader.converters import GenerateFeedback

from shardgrade.classroom import lateness, marks
from shardgrade.classroom.course import SETTINGS, Course
from shardgrade.classroom.opening import open_course

# The methods behind its tables. Each returns a row or a list of rows, with an `id` and a `score`.
_TABLES = ("get_submissions", "get_submission", "get_students", "get_student")
_TABLES_OF_NOTEBOOKS = ("get_notebook_submissions", "get_student_notebook_submissions")


def _deductions(course: Course) -> dict[str, float]:
    """Return the late penalties by notebook, submission and student id, up to the score."""
    found: dict[str, float] = {}
    with course.gradebook() as gradebook:
        late = SubmittedNotebook.late_submission_penalty > 0
        for notebook in gradebook.db.query(SubmittedNotebook).filter(late):
            points = min(notebook.late_submission_penalty, notebook.score)
            for key in notebook.id, notebook.assignment_id, notebook.assignment.student_id:
                found[key] = found.get(key, 0) + points
    return found


def _with_penalties(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def table(api: Any, *args: Any, **kwargs: Any) -> Any:
        root = Path(api.coursedir.root)
        if vars(api).get("in_a_table") or not (root / SETTINGS).exists():
            return method(api, *args, **kwargs)
        course = open_course(root)
        if method.__name__ == "get_submissions" and args and args[0] in course.chosen(()):
            lateness.update_all(course, args[:1])  # its own dialog may have moved the due date
        api.in_a_table = True  # they call each other, for names and not for scores
        try:
            rows = method(api, *args, **kwargs)
        finally:
            api.in_a_table = False
        deductions = _deductions(course)
        for row in rows if isinstance(rows, list) else filter(None, [rows]):
            row["score"] = round(row["score"] - deductions.get(row["id"], 0), 4)
        return rows

    return table


def _only_with_a_score(method: Callable[..., bool]) -> Callable[..., bool]:
    """Skip students with no score. nbgrader's method would delete their old feedback."""

    @wraps(method)
    def init_destination(converter: Any, assignment_id: str, student_id: str) -> bool:
        root, excluded = Path(converter.coursedir.root), converter.coursedir.student_id_exclude
        if (root / SETTINGS).exists() and student_id not in excluded.split(","):
            rows = marks.for_lesson(open_course(root), assignment_id, student_id)
            if not rows or rows[0].score is None:
                why = rows[0].status if rows else "dropped"
                converter.log.warning("No feedback for %s: %s", student_id, why)
                return False
        return method(converter, assignment_id, student_id)

    return init_destination


@cache
def adapt() -> None:
    for name in *_TABLES, *_TABLES_OF_NOTEBOOKS:
        setattr(NbGraderAPI, name, _with_penalties(getattr(NbGraderAPI, name)))
    GenerateFeedback.init_destination = _only_with_a_score(GenerateFeedback.init_destination)
