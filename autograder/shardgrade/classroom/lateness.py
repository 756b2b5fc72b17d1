"""How late a submission is, from its time, the due date and any extension."""

import math
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from shardgrade.classroom import receipts
from shardgrade.classroom.course import Course
from shardgrade.classroom.receipts import Receipt
from shardlab.errors import InputError

# nbgrader reads the clock before it copies the files, and a file server's clock may differ.
COPYING_TAKES = timedelta(minutes=1)


class Lateness(NamedTuple):
    days: int | None  # None if it cannot be determined
    why_unknown: str = ""


def changed_after_claim(receipt: Receipt) -> datetime | None:
    """Return when the files in the exchange last changed, if that is after their claimed time."""
    if receipt.source != receipts.EXCHANGE or receipt.time_is_confirmed or not receipt.time:
        return None
    return receipt.file_date if receipt.file_date > receipt.time + COPYING_TAKES else None


def _lateness(course: Course, receipt: Receipt, due: datetime | None) -> Lateness:
    if due is None or (receipt.time is None and receipt.late is False):
        return Lateness(0)
    if receipt.time is None:
        known = "Canvas says that it is late, but not how late"
        return Lateness(None, known if receipt.late else "the time of the submission is not known")

    def days_at(time: datetime) -> int:
        return max(0, math.ceil((time - due) / timedelta(days=1)))

    changed = changed_after_claim(receipt)
    if changed and days_at(changed) != days_at(receipt.time):
        return Lateness(
            None,
            f"the submission claims the time {course.local(receipt.time)}, but its files in the "
            f"exchange were changed at {course.local(changed)}",
        )
    return Lateness(days_at(receipt.time))


def of(course: Course, lesson: str, student: str, receipt: Receipt) -> Lateness:
    due, extended = course.due(lesson), course.extensions.get(lesson, {})
    if due and student in extended:
        due = max(due, datetime.fromisoformat(extended[student]))
    return _lateness(course, receipt, due)


def unknown(course: Course, lesson: str) -> list[str]:
    """Return the students whose late penalty cannot be computed."""
    found = []
    for student in course.submitters(lesson) if course.late_penalty else ():
        with suppress(InputError):  # a damaged time is that row's status in `export`
            receipt = receipts.counted(course, lesson, student)
            found += (
                [student] if receipt and of(course, lesson, student, receipt).why_unknown else []
            )
    return found


def update(course: Course, lesson: str, submitted: Any) -> None:
    """Bring a gradebook submission's time, extension and penalty up to date."""
    extended, due = course.extensions.get(lesson, {}), submitted.assignment.duedate
    if not (receipt := receipts.counted(course, lesson, submitted.student_id)):
        return
    submitted.timestamp = receipt.time
    if submitted.student_id in extended:  # never earlier than everyone else's
        until = datetime.fromisoformat(extended[submitted.student_id])
        submitted.extension = max(until - due, timedelta()) if due else None
    days = _lateness(course, receipt, submitted.duedate).days
    share = min(1, (days or 0) * course.late_penalty / 100)
    for notebook in submitted.notebooks:
        notebook.late_submission_penalty = share * notebook.max_score if share else None


def update_all(course: Course, lessons: Iterable[str]) -> None:
    """Update every submission of these lessons, because Formgrader reads only the gradebook."""
    with course.gradebook() as gradebook:
        for lesson in lessons:
            for submitted in gradebook.find_assignment(lesson).submissions:
                if course.autograded(lesson, submitted.student_id).exists():
                    with suppress(InputError):  # a damaged time is that row's status in `export`
                        update(course, lesson, submitted)
        gradebook.db.commit()
