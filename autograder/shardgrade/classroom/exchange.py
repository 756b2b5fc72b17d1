"""Our versions of nbgrader's exchange classes. Our commands and Formgrader both use them."""

import os
import shutil
import tempfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from nbgrader.exchange.default import (
    ExchangeCollect,
    ExchangeReleaseAssignment,
    ExchangeReleaseFeedback,
)

from shardgrade.classroom import exam_dates, exams, feedback, pickup, receipts, resubmissions, times
from shardgrade.classroom.accounts import account_name
from shardgrade.classroom.course import Course
from shardgrade.classroom.files import write_atomically
from shardgrade.classroom.opening import open_course
from shardgrade.classroom.receipts import Receipt
from shardlab.errors import InputError
from shardlab.notebook import lessons

NOTE = "Collect: "  # begins each line of nbgrader's log that `shardgrade import` shows
_NOT_WORK = ("exercises.py", "feedback", receipts.TIMESTAMP)  # these come back with the notebook


def _last_change(status: os.stat_result) -> datetime:
    """A student can set a file's mtime, but only the system sets its ctime."""
    return times.from_epoch(status.st_ctime)


def _copy_plain_file(source: Path, target: Path) -> datetime:
    """Copy a file and return its ctime. A symlink is refused: it could point to private files."""
    with open(os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        with target.open("wb") as copy:
            shutil.copyfileobj(file, copy)
        status = os.fstat(file.fileno())  # after the copy, so that it covers a change meanwhile
    os.utime(target, (status.st_atime, status.st_mtime))
    return _last_change(status)


class Collect(ExchangeCollect):
    """Imports every submission that the course has not seen yet, oldest first."""

    def _tell(self, note: str) -> None:
        self.log.warning("%s%s", NOTE, note)

    def _path_to_record(self, path: str) -> dict[str, Any]:
        with suppress(ValueError, OverflowError, KeyError):  # the last: its owner has no account
            record, folder = super()._path_to_record(path), Path(path)
            is_plain = folder.is_dir() and not folder.is_symlink()
            if is_plain and (
                folder.stat().st_uid == os.getuid() or folder.owner() == record["username"]
            ):
                self._records.append(record)
                return record
        self._tell(f"Left in the exchange: {Path(path).name} is not that student's submission")
        return {"username": "", "filename": "", "timestamp": datetime.min}

    def init_src(self) -> None:
        self._records: list[dict[str, Any]] = []
        super().init_src()
        # nbgrader has chosen one for each student: the latest, or with --before-duedate another.
        last = {record["username"]: record["timestamp"] for record in self.src_records}
        wanted = [r for r in self._records if r["timestamp"] <= last[r["username"]]]
        self.src_records: list[Any] = sorted(wanted, key=lambda record: record["timestamp"])

    def copy_files(self) -> None:
        course, lesson = open_course(Path(self.coursedir.root)), self.coursedir.assignment_id
        ids = {account_name(student.id): student.id for student in course.students()}
        have_submitted = set(course.submitters(lesson))
        for record in self.src_records:
            student = ids.get(record["username"], record["username"])
            if student in course.dropped:
                self._tell(f"Left in the exchange: {student} was dropped")
            elif self.update or self.before_duedate or student not in have_submitted:
                try:
                    self._collect(course, lesson, student, record)
                except (PermissionError, FileNotFoundError, InputError) as error:
                    why = f"{student}'s submission cannot be read: {error}"
                    self._tell(f"Left in the exchange: {why}")

    def _collect(self, course: Course, lesson: str, student: str, record: dict[str, Any]) -> None:
        source = Path(self.inbound_path, record["filename"])
        files = [path for path in source.iterdir() if path.is_file() and not path.is_symlink()]
        wanted = [path for path in files if path.suffix == ".ipynb" or path.name == feedback.SECRET]
        # A folder that Submit was still filling at the last collect is taken again.
        name = source.name if source / feedback.SECRET in wanted else f"{source.name}, unfinished"
        if any(receipt.name == name for receipt in receipts.history(course, lesson, student)):
            return
        with tempfile.TemporaryDirectory(dir=course.root) as drafts:
            (draft := Path(drafts, "draft")).mkdir()
            changes = [_copy_plain_file(path, draft / path.name) for path in wanted]
            changed = max([_last_change(source.stat()), *changes])
            receipt = Receipt(draft, receipts.EXCHANGE, name, file_date=changed)
            receipt.set_time(record["timestamp"])
            for left in sorted({*os.listdir(source)} - {*os.listdir(draft), *_NOT_WORK}):
                self._tell(f"Left in the exchange: {student}'s {left} is not a notebook")
            self.log.info("Collecting submission: %s %s", student, lesson)
            for note in resubmissions.offer(course, lesson, student, receipt):
                self._tell(note)


class ReleaseWithPapers(ExchangeReleaseAssignment):
    """For an exam, posts each student's paper before the cover, which is released as usual."""

    def copy_files(self) -> None:
        course, name = open_course(Path(self.coursedir.root)), self.coursedir.assignment_id
        if course.is_exam(name):
            exam_dates.record(course, name, exam_dates.RELEASED)
            cover = Path(self.src_path, f"{name}.ipynb").read_bytes()
            for paper in exams.all_papers(course, name):
                folder = pickup.place(Path(self.course_path), course.ticket(paper.login), cover)
                folder.parent.mkdir(mode=0o700, exist_ok=True)
                folder.parent.chmod(0o711)  # a student can open the name that they know
                write_atomically(folder / f"{name}.ipynb", lessons.as_file(paper.notebook()), 0o644)
                folder.chmod(0o755)
        super().copy_files()


class ReleaseFeedback(ExchangeReleaseFeedback):
    def copy_files(self) -> None:
        course, student = open_course(Path(self.coursedir.root)), self.coursedir.student_id
        only = None if student in ("", "*") else student
        count = feedback.post(course, self.coursedir.assignment_id, self.log.warning, only)
        self.log.info("Posted feedback for %d.", count)
