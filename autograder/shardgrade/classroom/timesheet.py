"""`import --times`: a table of when each student submitted, such as Moodle's grading worksheet."""

import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from shardgrade.classroom import tables, times
from shardgrade.classroom.course import Course
from shardgrade.classroom.files import write_atomically
from shardgrade.classroom.roster import Directory
from shardlab.errors import InputError

COLUMNS = {
    "login": ("username", "login", "sisloginid"),
    "id": ("id", "student"),
    "email": ("email", "emailaddress"),
    "name": ("fullname", "name"),
    "time": ("submitted", "submittedat", "lastmodifiedsubmission", "timestamp", "datesubmitted"),
    # The rest are the worksheet's, which `export --for moodle` gives back.
    "participant": ("identifier",),
    "grade": ("grade",),
    "maximum": ("maximumgrade",),
    "graded": ("lastmodifiedgrade",),
}


@dataclass
class Timesheet:
    times: dict[str, datetime] = field(default_factory=dict)  # by student
    participants: dict[str, str] = field(default_factory=dict)  # Moodle's number: the student
    worksheet: dict[str, Any] | None = None  # its `headings`, and its `rows` by student

    def keep_worksheet(self, course: Course, lesson: str) -> None:
        if self.worksheet:
            write_atomically(_kept(course, lesson), json.dumps(self.worksheet, indent=1))


def _kept(course: Course, lesson: str) -> Path:
    return course.root / "worksheets" / f"{lesson}.json"


def kept_worksheet(course: Course, lesson: str) -> dict[str, Any] | None:
    path = _kept(course, lesson)
    return json.loads(path.read_bytes()) if path.exists() else None


def _as_moodle_has_them(rows: list[list[str]]) -> tables.Places:
    """Find the worksheet's columns by position: student, grade, maximum, and then two times."""
    columns = list(zip(*rows))

    def like(pattern: str, after: int) -> list[int]:
        fits = re.compile(pattern).fullmatch
        return [at for at, cells in enumerate(columns) if at > after and all(map(fits, cells))]

    maxima = [at for at in like(r"\d+[.,]\d+", 2) if len(set(columns[at])) == 1]
    dates = like(r"-|.*\d{4}.*\d:\d\d.*", maxima[-1]) if maxima else []
    if 0 not in like(r"\D+\d+", -1) or len(dates) < 2:
        return {}
    places = {"participant": 0, "name": 1, "grade": maxima[-1] - 1, "maximum": maxima[-1]}
    places |= {"time": dates[0], "graded": dates[-1]}
    email = tables.email_column(rows)
    return places if email is None else places | {"email": email}


def _whose(row: dict[str, str], directory: Directory) -> set[str]:
    """Return the students that a row names. An `id` column may hold logins, emails or numbers."""
    words = [row[name] for name in ("login", "email", "id") if row.get(name)]
    found = {directory.by(kind, word) for word in words for kind in ("id", "email")} - {None}
    if not found and directory.is_roster:
        by_number = directory.by("lms", row.get("id", ""))
        found = {by_number or directory.by("name", row.get("name", ""))}
    elif not found and "participant" in row:
        found = {directory.named(row.get("name", ""), re.sub(r"\D", "", row["participant"]))}
    elif not found:
        found = {directory.login(words[0]) if words else None}
    return {student for student in found if student}


def read(
    path: Path,
    course: Course,
    directory: Directory,
    options: tables.ReadOptions,
    order: times.Order,
) -> Timesheet:
    table, sheet = tables.read_table(path, COLUMNS, _as_moodle_has_them, options), Timesheet()
    if "time" not in table.headings:
        raise InputError(f"{path} has no column of times: call it `submitted`, or see --columns.")
    if {"participant", "grade", "graded"} <= table.headings.keys():
        sheet.worksheet = {"headings": table.headings, "rows": {}}
    for line, row in table.rows:
        where, students = f"{path}, line {line}", _whose(row, directory)
        if len(students) > 1:
            raise InputError(f"{where} names both {' and '.join(sorted(students))}: fix it.")
        if not students:
            text = ", ".join(filter(None, map(row.get, ("login", "id", "email", "name"))))
            options.notify(f"{where} is not used: {text!r} fits no one student on the roster.")
            continue
        (student,) = students
        sheet.participants[re.sub(r"\D", "", row.get("participant", ""))] = student
        if sheet.worksheet:
            sheet.worksheet["rows"][student] = row
        if not row["time"].strip("-"):
            continue
        try:
            time = course.utc(row["time"], order)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        if student in sheet.times:
            options.notify(f"{where} is a second attempt of {student}'s: the latest time counts.")
        sheet.times[student] = max(time, sheet.times.get(student, time))
    return sheet
