"""Keeping manual marks and comments attached to the answer that they were given for.

The gradebook stores them by cell, so a ledger records which answer each cell held. When an answer
changes, its marks are set aside. They are restored if that answer comes back.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shardgrade import markup
from shardgrade.classroom.course import Course
from shardgrade.classroom.files import write_atomically

Marks = dict[str, Any]  # "score", "extra" and "comment"


@dataclass
class Ledger:
    answers: dict[str, str] = field(default_factory=dict)  # by `grade_id`: a fingerprint
    aside: dict[str, dict[str, Marks]] = field(default_factory=dict)  # by question and fingerprint
    reopened: list[str] = field(default_factory=list)  # tests whose mark by hand was set aside
    entered: str = ""  # the stamp of the result that the gradebook has; empty if not known

    def earlier(self, name: str) -> str:
        """Describe the marks that were last set aside for this question, or return ""."""
        for marks in list(self.aside.get(name, {}).values())[-1:]:
            parts = [f"was marked {marks['score']:g}"] if marks["score"] is not None else []
            parts += [f"had {marks['extra']:g} extra"] if marks["extra"] is not None else []
            parts += [f"had the comment {marks['comment']!r}"] if marks["comment"] else []
            return f"{name} has changed: an earlier answer {' and '.join(parts)}"
        return ""


def _path(course: Course, lesson: str, student: str) -> Path:
    return course.root / "marked" / student / f"{lesson}.json"


def load(course: Course, lesson: str, student: str) -> Ledger | None:
    path = _path(course, lesson, student)
    return Ledger(**json.loads(path.read_bytes())) if path.exists() else None


def save(course: Course, lesson: str, student: str, ledger: Ledger) -> None:
    write_atomically(_path(course, lesson, student), json.dumps(asdict(ledger), indent=1))


def fingerprints(notebook: dict[str, Any]) -> dict[str, str]:
    """Hash each answer. Blank lines and trailing spaces do not count as changes."""

    def of(cell: markup.Cell) -> str:
        lines = markup.source(cell).replace("\u200b", "").splitlines()
        content = [line.rstrip() for line in lines if line.strip()], cell.get("attachments") or {}
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    cells = (c for c in notebook["cells"] if markup.is_answer(c) or markup.is_written(c))
    return {markup.grade_id(cell): of(cell) for cell in cells}


def remember(course: Course, lesson: str, student: str) -> None:
    """Start a ledger from the notebook that Formgrader shows. A course of format 1 has none."""
    shown = course.autograded(lesson, student)
    if shown.exists() and not _path(course, lesson, student).exists():
        save(course, lesson, student, Ledger(fingerprints(json.loads(shown.read_bytes()))))


def note_resolved(course: Course, lesson: str, student: str, grades: Iterable[Any]) -> None:
    """Formgrader's Resolve button accepts the automatic score, and a regrade must not undo that."""
    if (ledger := load(course, lesson, student)) and ledger.reopened:
        still_open = {grade.name for grade in grades if grade.needs_manual_grade}
        ledger.reopened = [test for test in ledger.reopened if test in still_open]
        save(course, lesson, student, ledger)


def follow(course: Course, lesson: str, student: str, answers: dict[str, str]) -> Ledger:
    """Set aside or restore the gradebook's manual marks, to match these answers' fingerprints."""
    ledger = load(course, lesson, student) or Ledger()
    with course.gradebook() as gradebook:
        notebook = gradebook.find_submission_notebook(lesson, lesson, student)
        grades = {grade.name: grade for grade in notebook.grades}
        comments = {comment.name: comment for comment in notebook.comments}
        for name, answer in answers.items():
            grade = grades.get(name) or grades.get(f"{name}_check")
            if grade is None or ledger.answers.get(name) == answer:
                continue
            aside, comment = ledger.aside.setdefault(name, {}), comments[name]
            marks = {"score": grade.manual_score, "extra": grade.extra_credit}
            marks["comment"] = comment.manual_comment or None
            if any(value is not None for value in marks.values()):
                aside[ledger.answers.get(name, "")] = marks
            back = aside.get(answer, {})
            grade.manual_score, grade.extra_credit = back.get("score"), back.get("extra")
            comment.manual_comment = back.get("comment")
            had_points = any(m["score"] is not None or m["extra"] for m in aside.values())
            ledger.reopened = [test for test in ledger.reopened if test != grade.name]
            if had_points and not back and grade.name != name:
                ledger.reopened.append(grade.name)
        ledger.entered = "not yet"
        save(course, lesson, student, ledger)  # before the gradebook forgets them
        gradebook.db.commit()
    for name, answer in answers.items():
        ledger.aside.get(name, {}).pop(answer, None)
    ledger.answers |= answers
    save(course, lesson, student, ledger)
    return ledger
