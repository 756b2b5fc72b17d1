"""Parsing the file names in a learning platform's download, for the student and the time."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import PurePosixPath

from shardgrade.classroom import receipts
from shardgrade.classroom.course import Course
from shardgrade.classroom.roster import Directory
from shardlab.errors import InputError

CANVAS = re.compile(
    r"(?P<name>[^_]*)_(?P<late>(?i:late)_)?(?P<id>\d+)_(?P<attachment>\d+)_(?P<file>.+)"
)
MOODLE = re.compile(r"(?P<name>.+?)_(?P<id>\d+)_assignsubmission_[a-z]+_?(?P<file>.*)")
BLACKBOARD = re.compile(
    r"(?P<before>.+)_attempt_(?P<day>\d{4}-\d\d-\d\d)-(?P<clock>\d\d-\d\d-\d\d)_?(?P<file>.*)"
)
BRIGHTSPACE = re.compile(
    r"(?P<id>\d+)-\d+ - (?P<name>.+?) ?- (?P<day>[^-]*\d{4}),? (?P<hour>\d\d?)(?P<minute>\d\d)"
    r"(?P<half> ?[AP]M)?(?: - (?P<file>.+))?"
)


@dataclass(frozen=True)
class Label:
    student: str | None
    name: str  # that the student gave the file
    source: str = receipts.FOLDER
    attempt: datetime | None = None  # when it was handed in
    late: bool | None = None  # only Canvas says
    origin: dict[str, str] = field(default_factory=dict)  # for the names of feedback files


def label(
    path: PurePosixPath, course: Course, directory: Directory, participants: Mapping[str, str]
) -> Label:
    for part in path.parts:

        def own_name(match: re.Match[str], is_file: bool = part == path.name) -> str:
            return match["file"] if is_file and match["file"] else path.name

        if match := MOODLE.fullmatch(part):
            student = participants.get(match["id"]) or directory.named(match["name"], match["id"])
            return Label(student, own_name(match), "Moodle", origin={"participant": match["id"]})
        if match := BLACKBOARD.fullmatch(part):  # the assignment's title may have underscores too
            words = match["before"].split("_")
            endings = ("_".join(words[at:]) for at in range(1, len(words)))
            known = next(filter(None, (directory.by("id", ending) for ending in endings)), None)
            time = _time(course, f"{match['day']} {match['clock'].replace('-', ':')}")
            return Label(known or directory.login(words[-1]), own_name(match), "Blackboard", time)
        if match := BRIGHTSPACE.fullmatch(part):
            clock = f"{match['hour']}:{match['minute']}{match['half'] or ''}"
            student = directory.named(match["name"], match["id"])
            time = _time(course, f"{match['day']} {clock}")
            return Label(student, own_name(match), "Brightspace", time)
        if (match := CANVAS.fullmatch(part)) and (part == path.name or part.endswith(".zip")):
            name, number = match["name"], match["id"]
            student = directory.by("lms", number) or directory.named(name, number)
            if student or part == path.name:
                origin = {"canvas_user": number, "canvas_file": match["attachment"]}
                is_late = bool(match["late"])
                return Label(student, own_name(match), receipts.CANVAS, None, is_late, origin)
    words = [*(part.removesuffix(".zip") for part in path.parts[:-1]), path.stem]
    return Label(next(filter(None, map(directory.login, words)), None), path.name)


def _time(course: Course, text: str) -> datetime | None:
    """Parse a time, or return None. `import` later lists the students who have no time."""
    with suppress(InputError):
        return course.utc(text)
    return None
