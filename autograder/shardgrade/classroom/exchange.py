"""Our ends of nbgrader's exchange, for our commands and Formgrader's buttons alike."""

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

from shardgrade.classroom import exams, feedback, lateness, pickup, shelving
from shardgrade.classroom.accounts import account_name
from shardgrade.classroom.course import Course
from shardgrade.classroom.files import write_atomically
from shardlab import lessons
from shardlab.errors import InputError

LEFT = "Left in the exchange"
_NOT_WORK = ("exercises.py", "feedback")  # what a student was given, and hands back with the rest


class Collect(ExchangeCollect):
    """Takes plain files only: a link would be followed with the instructor's permissions."""

    def _path_to_record(self, path: str) -> dict[str, Any]:
        with suppress(ValueError, OverflowError, KeyError):  # the last: its owner has no account
            record, folder = super()._path_to_record(path), Path(path)
            is_plain = folder.is_dir() and not folder.is_symlink()
            if is_plain and (
                folder.stat().st_uid == os.getuid() or folder.owner() == record["username"]
            ):
                return record
        self.log.warning("%s: %s is not that student's submission", LEFT, os.path.basename(path))
        return {"username": "", "filename": "", "timestamp": datetime.min}

    def init_src(self) -> None:
        super().init_src()
        self.src_records: list[Any] = [record for record in self.src_records if record["username"]]

    def do_copy(self, src: str, dest: str, log: Any = None) -> None:
        os.makedirs(dest)
        for path in Path(src).iterdir():
            wanted = path.suffix == ".ipynb" or path.name == feedback.SECRET
            if wanted and path.is_file() and not path.is_symlink():
                shutil.copy2(path, dest)
        Path(dest, lateness.TIMESTAMP).write_text(Path(src).name.split("+")[2])

    def copy_files(self) -> None:
        course, lesson = Course.open(Path(self.coursedir.root)), self.coursedir.assignment_id
        ids = {account_name(student.id): student.id for student in course.students()}
        for record in self.src_records:
            student = ids.get(record["username"], record["username"])
            if student in course.dropped:
                self.log.warning("%s: %s was dropped", LEFT, student)
                continue
            try:
                self._collect(course, lesson, student, record)
            except (PermissionError, FileNotFoundError, InputError) as error:
                self.log.warning("%s: %s's submission cannot be read: %s", LEFT, student, error)

    def _collect(self, course: Course, lesson: str, student: str, record: dict[str, Any]) -> None:
        target, source = (
            course.submitted(lesson, student),
            Path(self.inbound_path, record["filename"]),
        )
        if target.exists():
            known, time = lateness.time_of(target), record["timestamp"]
            is_newer = self.update and (known is None or time > known)
            secrets = [
                f.read_bytes()
                for f in (target / feedback.SECRET, source / feedback.SECRET)
                if f.is_file()
            ]
            is_taken = len(secrets) == 2 and secrets[0] == secrets[1]  # and its time was corrected
            if is_taken or not (is_newer or (self.before_duedate and time != known)):
                return
        with tempfile.TemporaryDirectory(dir=course.root) as drafts:
            draft = Path(drafts, "draft")
            self.do_copy(str(source), str(draft))
            for name in sorted({*os.listdir(source)} - {*os.listdir(draft), *_NOT_WORK}):
                self.log.warning("%s: %s's %s is not a notebook", LEFT, student, name)
            self.log.info("Collecting submission: %s %s", student, lesson)
            shelving.place(course, lesson, student, draft)


class ReleaseWithPapers(ExchangeReleaseAssignment):
    """Of an exam it posts the cover, as for a lesson, and first each student's paper."""

    def copy_files(self) -> None:
        course, name = Course.open(Path(self.coursedir.root)), self.coursedir.assignment_id
        if course.is_exam(name):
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
        course, student = Course.open(Path(self.coursedir.root)), self.coursedir.student_id
        only = None if student in ("", "*") else student
        count = feedback.post(course, self.coursedir.assignment_id, self.log.warning, only)
        self.log.info("Posted feedback for %d.", count)
