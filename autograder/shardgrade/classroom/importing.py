"""`shardgrade import` of a folder, or of a learning platform's zip. Every file is used or named."""

import json
import re
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path

from shardgrade import markup
from shardgrade.classroom import archives, downloads, lateness, shelving, tables, times, timesheet
from shardgrade.classroom.archives import Entry
from shardgrade.classroom.course import FLAGS, ORIGIN, Course
from shardgrade.classroom.downloads import Label
from shardgrade.classroom.files import write_atomically
from shardgrade.classroom.roster import Directory
from shardgrade.submission import MAX_FILE_BYTES
from shardlab import lessons
from shardlab.encoding import Tell
from shardlab.errors import InputError
from shardlab.renamed import moved

__getattr__ = moved(
    __name__,
    CANVAS="shardgrade.classroom.downloads:CANVAS",
    MOODLE="shardgrade.classroom.downloads:MOODLE",
    MAX_ENTRIES="shardgrade.classroom.archives:MAX_ENTRIES",
    MAX_TOTAL_BYTES="shardgrade.classroom.archives:MAX_TOTAL_BYTES",
    TIMES="shardgrade.classroom.released:TIMES",
    Identifier="shardgrade.classroom.released:Identifier",
    Upload="shardgrade.classroom.released:Upload",
    import_files="shardgrade.classroom.released:import_files",
)

_NOTEBOOKS = (".ipynb", ".ipynb.json", ".ipynb.txt")
_LATE = "Canvas marks it late without a time"


@dataclass
class Attempt:
    """One student's latest attempt, unpacked into `draft`."""

    draft: Path
    time: datetime | None = None
    marked_late: bool = False
    origin: dict[str, str] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    lessons: list[str | None] = field(default_factory=list)  # of each notebook, where it shows


class _Recogniser:
    """Which lesson a notebook is, by the names of its test cells, without parsing it."""

    def __init__(self, course: Course, lesson: str) -> None:
        self.lesson, self._own = lesson, self._marks(course.released(lesson))
        exams = filter(course.is_exam, course.chosen(()))
        self._exams = {name: self._marks(course.released(name)) for name in exams}

    @staticmethod
    def _marks(notebook: dict) -> list[bytes]:
        tests = filter(markup.is_test, notebook["cells"])
        return [f'check(\\"{markup.exercise_of(cell)}\\"'.encode() for cell in tests]

    @cached_property
    def _others(self) -> dict[str, list[bytes]]:
        shipped = lessons.shipped().items()
        return self._exams | {n: self._marks(json.loads(p.read_bytes())) for n, p in shipped}

    def __call__(self, raw: bytes) -> str | None:
        if any(mark in raw for mark in self._own):
            return self.lesson
        return next((n for n, marks in self._others.items() if any(m in raw for m in marks)), None)


def _few(students: list[str]) -> str:
    more = f" and {len(students) - 20} more" if len(students) > 20 else ""
    return ", ".join(students[:20]) + more


def _unpack(
    files: list[tuple[Label, Entry]],
    draft: Path,
    course: Course,
    recognise: _Recogniser,
    tell: Tell,
) -> Attempt:
    draft.mkdir()
    upload = Attempt(
        draft, max((label.attempt for label, _ in files if label.attempt), default=None)
    )
    for label, entry in files:
        shown = repr(str(entry.path))
        if label.attempt and label.attempt != upload.time:
            tell(f"Not imported: {shown} is of an earlier attempt.")
            continue
        upload.marked_late |= label.marked_late
        upload.origin |= label.origin
        is_time = label.name == lateness.TIMESTAMP and not (label.origin or label.attempt)
        if not is_time and not label.name.lower().endswith(_NOTEBOOKS):
            is_zip = label.name.lower().endswith(".zip")
            why = "could not be opened: unpack it" if is_zip else "is not a notebook"
            tell(f"Not imported: {shown} {why}.")
            continue
        try:
            if entry.size > MAX_FILE_BYTES:
                raise ValueError(f"it is over {MAX_FILE_BYTES >> 20} MiB")
            raw = entry.read()
            if is_time:  # as nbgrader leaves them
                upload.time = course.utc(raw[:100].decode(errors="replace"))
                continue
        except (ValueError, InputError, *archives.UNPACKING_ERRORS) as error:
            upload.flags.append(f"{label.name} could not be read: {error}")
            tell(f"Not imported: {shown} could not be read: {error}")
            continue
        stem = re.sub(r"[^\w ().-]", "_", re.sub(r"(?i)\.ipynb.*", "", label.name)).lstrip(".")[:60]
        while (draft / f"{stem}.ipynb").exists() or not stem:
            stem += "_"
        (draft / f"{stem}.ipynb").write_bytes(raw)
        upload.lessons.append(recognise(raw))
    return upload


def _other_lesson(upload: Attempt, lesson: str) -> str | None:
    return None if lesson in upload.lessons else next(filter(None, upload.lessons), None)


def _refuse_another_lessons(source: Path, lesson: str, uploads: list[Attempt]) -> None:
    others = Counter(filter(None, (_other_lesson(upload, lesson) for upload in uploads)))
    for other, count in others.most_common(1):
        if count > max(1, len(uploads) / 2):
            raise InputError(
                f"{count} of the {len(uploads)} submissions in {source} are of {other}, not of "
                f"{lesson}. Nothing was imported: name that lesson, or the other download."
            )


def _describe(folder: Path, upload: Attempt, due: datetime | None) -> None:
    """Write what is known beside the notebooks. A time that is known already stays."""
    flags = list(upload.flags)
    if upload.time:
        lateness.set_time(folder, upload.time)
    elif upload.marked_late and not (folder / lateness.TIMESTAMP).exists():
        flags.append(f"{_LATE}: counted as one day" if due else f"{_LATE}: give --times")
        if due:
            lateness.set_time(folder, due + timedelta(minutes=1))
    if flags:
        (folder / FLAGS).write_text("\n".join(flags), encoding="utf-8")
    elif upload.time:
        _forget_the_guess(folder)
    if upload.origin:
        (folder / ORIGIN).write_text(json.dumps(upload.origin))


def _forget_the_guess(folder: Path) -> None:
    if (folder / FLAGS).exists():
        flags = (folder / FLAGS).read_text(encoding="utf-8").splitlines()
        write_atomically(folder / FLAGS, "\n".join(f for f in flags if not f.startswith(_LATE)))


def _shelve(course: Course, lesson: str, uploads: dict[str, Attempt], tell: Tell) -> None:
    due, replaced, untimed = course.due(lesson), [], []
    for student, upload in uploads.items():
        target, other = course.submitted(lesson, student), _other_lesson(upload, lesson)
        earlier = shelving.notebooks_in(target) if target.exists() else None
        if earlier and (other or not upload.lessons):
            what = f"a notebook of {other}" if other else "no notebook"
            tell(f"Not imported: {student} handed in {what}, so their earlier submission stays.")
            continue
        if other:
            tell(f"{student} handed in a notebook of {other}.")
        if earlier is not None and earlier == shelving.notebooks_in(upload.draft):
            _describe(target, upload, due)
        else:
            before = lateness.time_of(target) if upload.time and earlier else None
            is_older = before and upload.time and upload.time < before
            if earlier is not None:
                replaced.append(f"{student} (a later one)" if is_older else student)
            _describe(upload.draft, upload, due)
            shelving.place(course, lesson, student, upload.draft)
        untimed += [student] * (not (target / lateness.TIMESTAMP).exists())
    if replaced:
        tell(f"Moved to superseded/, the earlier submissions of: {_few(replaced)}.")
    if due and untimed:
        tell(
            f"{len(untimed)} came with no time and count as on time: {_few(untimed)}. "
            "--times gives the times."
        )


def _take_files(
    course: Course,
    lesson: str,
    source: Path,
    directory: Directory,
    sheet: timesheet.Timesheet,
    tell: Tell,
) -> list[str]:
    by_student: dict[str, list[tuple[Label, Entry]]] = defaultdict(list)
    with (
        archives.entries(source) as entries,
        tempfile.TemporaryDirectory(dir=course.root) as drafts,
    ):
        for entry in entries:
            label = downloads.label(entry.path, course, directory, sheet.participants)
            if label.student is None:
                tell(f"Not imported: {str(entry.path)!r} fits no one student on the roster.")
            elif label.student in course.dropped:
                tell(f"Not imported: {str(entry.path)!r} is by {label.student}, who was dropped.")
            else:
                by_student[label.student].append((label, entry))
        recognise = _Recogniser(course, lesson)
        uploads = {
            student: _unpack(files, Path(drafts, student), course, recognise, tell)
            for student, files in by_student.items()
        }
        _refuse_another_lessons(source, lesson, list(uploads.values()))
        for student, upload in uploads.items():
            upload.time = sheet.times.get(student, upload.time)
        _shelve(course, lesson, uploads, tell)
    return list(uploads)


def take_in(
    course: Course,
    lesson: str,
    source: Path | None,
    times_file: Path | None,
    hints: tables.Hints,
    order: times.Order = None,
) -> None:
    """Without a `source`, the times are for the submissions that are here."""
    directory = Directory(course.students())
    sheet = timesheet.Timesheet()
    if times_file:
        sheet = timesheet.read(times_file, course, directory, hints, order)
    if source:
        students = _take_files(course, lesson, source, directory, sheet, hints.tell)
    else:
        students = [student for student in course.submitters(lesson) if student in sheet.times]
        for student in students:
            lateness.set_time(course.submitted(lesson, student), sheet.times[student])
            _forget_the_guess(course.submitted(lesson, student))
    for student in sorted(sheet.times.keys() - set(students)):
        hints.tell(f"{times_file}: the time of {student} is not used, since it comes with no file.")
    sheet.keep_worksheet(course, lesson)
    if any(course.root.glob(f"autograded/*/{lesson}")):
        lateness.settle_all(course, [lesson])
