"""Recording when an exam's papers and worked solutions were given out."""

import json
from datetime import datetime
from pathlib import Path

from shardgrade.classroom import times
from shardgrade.classroom.course import Course
from shardgrade.classroom.files import write_atomically

RELEASED = "papers released"
POSTED = "solutions posted"  # to the exchange, or in a zip for a platform


def written_for(student: str) -> str:
    """The event of writing a student's feedback. It has the solutions, and may be sent any time."""
    return f"solutions written for {student}"


def _path(course: Course, exam: str) -> Path:
    return course.root / "keys" / exam / "dates.json"


def _load(course: Course, exam: str) -> dict[str, str]:
    path = _path(course, exam)
    return json.loads(path.read_bytes()) if path.exists() else {}


def first(course: Course, exam: str, *events: str) -> datetime | None:
    """Return the earliest time at which any of these events happened."""
    dates = _load(course, exam)
    return min((datetime.fromisoformat(dates[e]) for e in events if e in dates), default=None)


def record(course: Course, exam: str, *events: str, time: datetime | None = None) -> None:
    """Record events, and keep only the first time of each. It does nothing for a lesson."""
    if course.is_exam(exam):
        dates = dict.fromkeys(events, str(time or times.now())) | _load(course, exam)
        write_atomically(_path(course, exam), json.dumps(dates, indent=1))
