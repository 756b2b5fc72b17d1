"""Running a class's commands, and a small lesson with a quick judge in place of the real one."""

import csv
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import zipfile
from contextlib import nullcontext
from datetime import UTC
from pathlib import Path
from types import SimpleNamespace

import pytest

from shardgrade import cli, markup
from shardgrade.classroom.opening import open_course
from shardgrade.grading import Graded
from shardgrade.report import Report, Verdict
from tests.answers import solved
from tests.autograder import LESSON, cell, save

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
ROSTER = """Student;ID;SIS Login ID;Email
Points Possible;;;
"Lovelace, Ada";11;ada;ada@example.edu
"Müller, Bo";12;bo;bo@example.edu
"=HYPERLINK(1), Cy";13;cy;cy@example.edu
"<script>, Di";14;di;di@example.edu
"Absent, Ed";15;ed;ed@example.edu
"""
WRITTEN = "why_small_tests_pass"
_TEMPLATES = {}


def shardgrade(course, command, *words):
    where = [str(course)] if command == "init" else ["--course", str(course)]
    return cli.main([command, *where, *map(str, words)])


def nbgrader(course, *words):
    command = [sys.executable, "-m", "nbgrader", *words]
    return subprocess.run(
        command, cwd=course, env=os.environ | {"PATH": PATH}, capture_output=True, text=True
    )


def staged(folder, release=True):
    (folder / "roster.csv").write_text(ROSTER, encoding="cp1252")
    course = folder / "course"
    settings = ["--due", "00=2027-02-05T17:00", "--timezone", "Europe/Berlin", "--late-penalty", 10]
    settings += ["--lessons", "0", "--roster", folder / "roster.csv"]
    assert shardgrade(course, "init", *settings) == 0
    assert not release or shardgrade(course, "release", "00") == 0
    return course


def moved_here(course):
    """Point a copied course at the exchange beside it."""
    settings = json.loads((course / "course.json").read_bytes())
    (course / "course.json").write_text(json.dumps(settings | {"exchange": f"{course}-exchange"}))
    return course


def copy_of(stage, folder, tmp_path_factory):
    """What `stage(folder)` would give. Staging takes seconds, so it is done once and copied."""
    if stage not in _TEMPLATES:
        _TEMPLATES[stage] = stage(tmp_path_factory.mktemp("template")).parent
    shutil.copytree(_TEMPLATES[stage], folder, dirs_exist_ok=True)
    return moved_here(folder / "course")


def archive(path, files, dates=None):
    """`dates` has a time in UTC for any file that is not to be dated now."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in files.items():
            if name in (dates or ()):
                local = dates[name].replace(tzinfo=UTC).astimezone()
                name = zipfile.ZipInfo(name, local.timetuple()[:6])
            zipped.writestr(name, content if isinstance(content, str) else json.dumps(content))
    return path


def hand_in(course, student, notebook, name="work.ipynb"):
    """Put it in submitted/ by hand, with a time before the due date."""
    path = save(course / "submitted" / student / LESSON / name, notebook)
    path.with_name("timestamp.txt").write_text("2027-02-01 12:00:00 UTC")
    return path


def submit(course, student, notebook, time, lesson=LESSON):
    """Put it in the exchange as nbgrader's Submit does, and return its folder."""
    opened, secret = open_course(course), secrets.token_hex(8)
    folder = Path(opened.exchange, opened.id, "inbound", f"{student}+{lesson}+{time} UTC+{secret}")
    save(folder / "renamed.ipynb", notebook)
    (folder / "submission_secret.txt").write_text(secret)
    return folder


def into_canvas(folder, points, grades):
    """The grades after uploading each canvas*.csv, by the rules in Canvas's source.

    An assignment that exists keeps its `points`, and an empty cell clears a grade.
    """
    grades = dict(grades)
    for path in folder.glob("canvas*.csv"):
        header, possible, *rows = csv.reader(path.read_text().splitlines())
        for row in rows:
            for name, most, text in list(zip(header, possible, row))[5:]:
                scale = points.get(name, float(most)) / 100 if text.endswith("%") else 1
                grades[row[3], name] = round(float(text.rstrip("%")) * scale, 6) if text else None
    return grades


def exported(course, name="lessons.csv"):
    assert shardgrade(course, "export") == 0
    with open(course / "export" / name, encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    return {row["student"]: row for row in rows} if name == "lessons.csv" else rows


def staged_small(folder):
    """The lesson is one exercise of 5 points, and a written answer of 2."""
    course, notebook = staged(folder, release=False), solved(LESSON)
    graded = [cell(notebook, name) for name in ("ring_shift", "ring_shift_check", WRITTEN)]
    question = {"cell_type": "markdown", "id": "question", "metadata": {}, "source": "Shift it."}
    notebook["cells"] = [question, *graded]
    save(course / "source" / LESSON / f"{LESSON}.ipynb", notebook)
    assert shardgrade(course, "release", "00") == 0
    return course


def reword(course, question):
    """Change the small lesson's question, and release the lesson again."""
    notebook = json.loads((path := course / "source" / LESSON / f"{LESSON}.ipynb").read_text())
    notebook["cells"][0]["source"] = question
    save(path, notebook)
    assert shardgrade(course, "release", "00") == 0


def answered(course, points=5, prose="Because."):
    notebook = open_course(course).released(LESSON)
    if points is not None:
        cell(notebook, "ring_shift")["source"] = f"def ring_shift(tensor): return {points}"
    if prose:
        cell(notebook, WRITTEN)["source"] = prose
    return notebook


def quick_grader(course, stricter=0):
    """An answer earns the number that it returns, less `stricter`."""

    def grade(submission, secret, only=None):
        source = markup.source(cell(submission.rebuilt(), "ring_shift"))
        points = 0 if markup.STUB in source else int(re.search(r"return (\d)", source)[1])
        points = max(0, points - stricter)
        verdicts = Verdict("some", points, "ok"), Verdict("the rest", 5 - points, "FAIL")
        return Graded(
            {"ring_shift": Report("ring_shift", 5.0, verdicts)}, {}, submission.repairs, []
        )

    return nullcontext(SimpleNamespace(fork_server=lambda: None, grade=grade))


def mark(course, student, score, name=WRITTEN, comment=None):
    """As Formgrader does."""
    with open_course(course).gradebook() as gradebook:
        grade = gradebook.find_grade(name, LESSON, LESSON, student)
        grade.manual_score, grade.needs_manual_grade = score, False
        if comment:
            gradebook.find_comment(name, LESSON, LESSON, student).manual_comment = comment
        gradebook.db.commit()


def feedback_of(course, student):
    return (course / "feedback" / student / LESSON / f"{LESSON}.html").read_text()
