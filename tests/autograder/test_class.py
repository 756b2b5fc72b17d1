"""An instructor's whole path, with nbgrader's own commands beside ours."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path

import nbformat
import pytest

from shardgrade import markup, serialization
from shardgrade.classroom import archives, importing, results, sandbox
from shardgrade.classroom.course import Course
from shardgrade.classroom.opening import open_course
from shardgrade.trial import run_confined
from shardlab.ranks.packing import pack
from shardlab.ranks.request import LaunchRequest, Mode
from tests.autograder import LESSON, UNSAFE, blank, cell, code, save, work
from tests.autograder.classroom import (
    WRITTEN,
    archive,
    exported,
    feedback_of,
    hand_in,
    mark,
    nbgrader,
    needs_sandbox,
    shardgrade,
    staged,
)
from tests.support import ROOT, mostly_extended
from tests.system import wait_for


@pytest.fixture(scope="module")
def graded_once(tmp_path_factory):
    course = staged(tmp_path_factory.mktemp("class"))
    lazy = "def running_total(tensor):\n    print('size', len(tensor))\n    assert len(tensor) == 3\n    return tensor"
    public_only = markup.source(cell(work(), "swap_edges")).replace(
        "block[-1]", "block[-1] * (len(block) in (1, 5))"
    )
    files = {
        "lovelaceada_11_901_00_ranks.ipynb": blank(),
        "lovelaceada_11_902_00_ranks (1).ipynb": work(**{WRITTEN: "<script>alert(1)</script>"}),
        "mullerbo_LATE_12_903_hw-1.ipynb": work(UNSAFE, running_total=lazy, swap_edges=public_only),
        "hyperlinkcy_13_904_00_ranks.ipynb": blank(),
        "scriptdi_14_905_00_ranks.ipynb": '{"cells": [',
    }
    assert shardgrade(course, "import", "00", archive(course.parent / "canvas.zip", files)) == 0
    assert shardgrade(course, "decide", "00", "bo", "--time", "2027-02-06 09:00") == 0
    assert shardgrade(course, "grade") == 0
    return course


@pytest.fixture
def graded(graded_once, tmp_path):
    return Path(shutil.copytree(graded_once, tmp_path / "course"))


@pytest.mark.extended
def test_init_embeds_figures_keeps_a_secret_and_replaces_nothing(course):
    released = (course / "release" / LESSON / f"{LESSON}.ipynb").read_text()
    assert "attachment:00_map.png" in released and "../images" not in released
    assert "BEGIN SOLUTION" not in released and "Rubric" not in released
    assert [
        markup.source(c) for c in json.loads(released)["cells"] if c["cell_type"] == "code"
    ] == [markup.source(c) for c in blank()["cells"] if c["cell_type"] == "code"]
    source, secret = course / "source" / LESSON / f"{LESSON}.ipynb", open_course(course).secret
    source.write_text("mine")
    assert shardgrade(course, "init", "--lessons", "00", "01") == 0
    assert (source.read_text(), open_course(course).secret) == ("mine", secret)
    assert course.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["--lessons", "77"], "no lesson '77'"),
        (["--due", "00=05/02/2027"], "write it as 2027-02-05T17:00"),
        (["--due", "00=2027-02-05 17:00 PST"], "cannot read the time"),
        (["--due", "tomorrow"], "write it as 06="),
        (["--timezone", "Mars"], "no time zone"),
        (["--roster", "missing.csv"], "cannot read missing.csv"),
    ],
)
def test_bad_settings_get_one_line_and_stage_nothing(words, says, tmp_path, capsys):
    assert shardgrade(tmp_path / "course", "init", *words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert says in line and not (tmp_path / "course").exists()


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        ("2027-02-05", "2027-02-05T22:59:59"),
        ("2027-07-05 17:00", "2027-07-05T15:00"),
        ("2027-02-05 17:00 CET", "2027-02-05T16:00"),
        ("2027-02-05 17:00 UTC", "2027-02-05T17:00"),
        ("2027-02-05T17:00Z", "2027-02-05T17:00"),
        ("2027-02-05T17:00-08:00", "2027-02-06T01:00"),
        ("2027-02-05 17:00 UTC+2", "2027-02-05T15:00"),
    ],
)
def test_a_time_is_in_the_courses_zone_unless_it_names_another(text, utc, tmp_path):
    assert Course(tmp_path, "id", "", "Europe/Berlin").utc(text) == datetime.fromisoformat(utc)


@pytest.mark.extended
@needs_sandbox
def test_each_student_gets_their_score_or_a_status(graded):
    rows = exported(graded)
    scores = {name: row["score"] for name, row in rows.items()}
    assert scores == {"ada": "14", "bo": "2.4", "cy": "0", "di": "", "ed": ""}
    ada, bo = rows["ada"], rows["bo"]
    assert "not marked yet" in ada["status"] and "00_ranks (1).ipynb" in ada["repairs"]
    assert (bo["days_late"], bo["penalty"], bo["last_name"]) == ("1", "1.6", "Müller")
    assert "cut short" in rows["di"]["status"] and rows["ed"]["status"] == "not submitted"
    assert rows["cy"]["last_name"] == "'=HYPERLINK(1)"
    summary = (graded / "export" / "summary.html").read_text()
    assert "1 × safe on NCCL" in summary
    assert "&lt;script&gt;" in summary and "<script>" not in summary
    assert "<script>alert" not in feedback_of(graded, "ada")
    feedback = feedback_of(graded, "bo")
    assert "may hang on NCCL" in feedback and "fails on a hidden case" in feedback
    assert "size 3" in feedback and not re.search(r"\] size [56]", feedback)


@pytest.mark.extended
@needs_sandbox
def test_an_assistant_replays_a_hidden_failure(graded, capsys):
    assert shardgrade(graded, "replay", "bo", "swap_edges") == 0
    assert "rank 1's `before` at [0] is" in capsys.readouterr().out


@needs_sandbox
@pytest.mark.extended
def test_marks_by_hand_survive_a_fix_a_regrade_and_an_extension(graded):
    mark(graded, "ada", 1.5, comment="Nearly.")
    source = nbformat.read(path := graded / "source" / LESSON / f"{LESSON}.ipynb", 4)
    added = nbformat.v4.new_markdown_cell(
        "Rubric.", metadata=json.loads(json.dumps(cell(source, WRITTEN).metadata))
    )
    added.metadata["nbgrader"]["grade_id"] = "second_question"
    source.cells = [c for c in source.cells if "swap_edges" not in markup.grade_id(c)] + [added]
    nbformat.write(source, path)
    assert shardgrade(graded, "release", "00") == 0
    assert exported(graded)["ada"]["status"] == "not graded yet"
    assert shardgrade(graded, "init", "--extension", "bo:00=2027-02-08") == 0
    assert shardgrade(graded, "grade") == 0
    rows = exported(graded)
    assert (rows["ada"]["score"], rows["ada"]["max_score"]) == ("10.5", "13")
    assert "does not have second_question" in rows["ada"]["status"]
    assert (rows["bo"]["score"], rows["bo"]["days_late"]) == ("4", "0")
    assert "Nearly." in feedback_of(graded, "ada")


def test_a_fix_that_does_not_build_leaves_the_release(course, capsys):
    (course / "source" / LESSON / f"{LESSON}.ipynb").write_text("{")
    assert shardgrade(course, "release", "00") == 2
    assert (course / "release" / LESSON / f"{LESSON}.ipynb").exists()


@needs_sandbox
@pytest.mark.extended
def test_a_file_that_turns_bad_loses_its_old_score(graded):
    for path in (graded / "submitted" / "ada" / LESSON).glob("*(1).ipynb"):
        path.write_text("")
    assert shardgrade(graded, "grade", "--student", "ada") == 0
    assert exported(graded)["ada"]["score"] == ""
    with open_course(graded).gradebook() as gradebook:
        assert gradebook.find_grade("ring_shift_check", LESSON, LESSON, "ada").auto_score is None


@pytest.mark.extended
@needs_sandbox
def test_a_bad_file_that_is_replaced_loses_its_old_status(graded):
    (path,) = (graded / "submitted" / "di" / LESSON).glob("*.ipynb")
    save(path, blank())
    assert exported(graded)["di"]["status"] == "not graded yet"


@pytest.mark.parametrize("package", ["shardgrade", "shardlab"])
def test_the_version_of_the_code_covers_both_packages(package, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules[package], "__path__", [str(tmp_path)])
    (tmp_path / "judge.py").write_text("before")
    before = results._version_of_code.__wrapped__()
    (tmp_path / "judge.py").write_text("after")
    assert results._version_of_code.__wrapped__() != before


@needs_sandbox
@pytest.mark.extended
def test_marks_outlive_an_upgrade_until_they_are_regraded(graded, monkeypatch):
    whose, before = (open_course(graded), LESSON, "di"), exported(graded)
    old = results.stored(*whose)
    monkeypatch.setattr(results, "_version_of_code", lambda: "00")
    assert exported(graded) == before
    assert shardgrade(graded, "grade") == 0 and results.stored(*whose) == old
    assert shardgrade(graded, "grade", "--regrade", "--student", "di") == 0
    assert results.stored(*whose).key != old.key


def test_a_result_that_does_not_name_its_code_is_still_current(tmp_path):
    result = {"format": 1, "status": "graded", "reports": {}, "repairs": [], "flags": []}
    result["key"] = "2c5b70c207df94d10d55f5fe54e57e7e28a155ac1a7d2ed9bf514b9d73f7fde2"
    save(tmp_path / "results" / "ada" / f"{LESSON}.json", result)
    save(tmp_path / "release" / LESSON / f"{LESSON}.ipynb", {})
    save(tmp_path / "submitted" / "ada" / LESSON / "work.ipynb", {})
    (tmp_path / "secret").write_text("2a\n")
    whose = Course(tmp_path, "id", ""), LESSON, "ada"
    assert results.current(*whose).status == "graded"
    save(tmp_path / "submitted" / "ada" / LESSON / "work.ipynb", blank())
    assert results.current(*whose) is None


@needs_sandbox
@pytest.mark.extended
def test_a_damaged_result_is_ungraded_and_a_lost_secret_is_named(graded, capsys):
    (graded / "results" / "ada" / f"{LESSON}.json").write_text('{"key": ')
    assert exported(graded)["ada"]["status"] == "not graded yet"
    (graded / "secret").unlink()
    assert shardgrade(graded, "grade", "--student", "ada") == 2
    assert "secret is missing" in capsys.readouterr().err


@pytest.mark.extended
@needs_sandbox
def test_an_answer_is_charged_for_its_ranks_and_not_for_the_sandbox():
    charged = []

    def note(rank, line):
        charged.append(len(fork_server.descendants()))

    with closing(sandbox.sandboxed_fork_server()) as fork_server:
        job = LaunchRequest(
            pack((lambda: print("here") or serialization.encode(None), ())),
            2,
            "gloo",
            Mode.UNTRUSTED_LAUNCH,
        )
        run_confined(fork_server, job, 20, note)
        assert charged[0] == 2 and fork_server.descendants() == []


def test_a_course_folder_that_cannot_be_made_gets_one_line(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert shardgrade(tmp_path / "file" / "course", "init") == 2
    assert "name another folder" in capsys.readouterr().err


@pytest.mark.slow
@needs_sandbox
def test_nbgraders_own_commands_give_the_same_grades_from_scratch(graded):
    ours = exported(graded, "exercises.csv")
    for folder in "results", "autograded":
        shutil.rmtree(graded / folder)
    assert nbgrader(graded, "generate_assignment", LESSON, "--force").returncode == 0
    assert "cut short" in nbgrader(graded, "autograde", LESSON).stderr
    assert nbgrader(graded, "export").returncode == 0
    with open(graded / "grades.csv") as file:
        theirs = {row["student_id"]: row["score"] for row in csv.DictReader(file)}
    # Only final marks are exported, and ada's written answer is not marked yet.
    assert theirs == {"ada": "", "bo": "2.4", "cy": "0", "di": "", "ed": ""}
    assert exported(graded, "exercises.csv") == ours


@pytest.mark.slow
@needs_sandbox
def test_a_killed_grader_resumes(course):
    for student in "ada", "bo", "cy":
        save(course / "submitted" / student / LESSON / "work.ipynb", work(only=["running_total"]))
    first = course / "results" / "ada" / f"{LESSON}.json"
    with subprocess.Popen(
        [sys.executable, "-m", "shardgrade", "grade", "--jobs", "1"], cwd=course
    ) as grader:
        while not first.exists():
            assert grader.poll() is None
            time.sleep(0.02)
        grader.kill()
    written = first.stat().st_mtime_ns
    assert exported(course)["cy"]["score"] == ""
    assert shardgrade(course, "grade") == 0
    assert [exported(course)[student]["score"] for student in ("ada", "bo", "cy")] == ["4"] * 3
    assert first.stat().st_mtime_ns == written


@pytest.mark.slow
@needs_sandbox
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["the command", "its whole terminal"])
def test_control_c_stops_the_grader_and_blames_no_student(send, course):
    for student in "ada", "bo", "cy":
        hand_in(course, student, work(only=["running_total"]))
    command = [sys.executable, "-m", "shardgrade", "grade", "--jobs", "1"]
    with subprocess.Popen(command, cwd=course, start_new_session=True) as grader:
        wait_for((course / "results" / "ada" / f"{LESSON}.json").exists)
        send(grader.pid, signal.SIGINT)
    assert grader.returncode == 130
    statuses = [exported(course)[student]["status"] for student in ("ada", "bo", "cy")]
    assert {*statuses} <= {"graded", "not graded yet"} and statuses[-1] == "not graded yet"
    assert shardgrade(course, "grade") == 0
    assert [exported(course)[student]["score"] for student in ("ada", "bo", "cy")] == ["4"] * 3


@pytest.mark.extended
@needs_sandbox
def test_an_answer_sees_no_private_file_no_network_and_no_secret_in_its_environment(
    course, monkeypatch
):
    monkeypatch.setenv("INSTRUCTORS_TOKEN", "x")
    private = [
        str(path) for path in (course, f"{course}-exchange", ROOT / "solutions", ROOT / "tests")
    ]
    looks = f"""
import os, socket
def ring_shift(tensor):
    seen = [path for path in {private} if os.path.exists(path)]
    writable = [p for p in ("/", os.path.dirname(torch.__file__)) if os.access(p, os.W_OK)]
    links = [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]
    print("found", seen + writable + links, "INSTRUCTORS_TOKEN" in os.environ)
"""
    save(course / "submitted" / "ada" / LESSON / "work.ipynb", work(only=[], ring_shift=looks))
    assert "found [] False" in str(
        results.ensure(open_course(course), LESSON, "ada").reports["ring_shift"]
    )


@pytest.mark.parametrize("broken", mostly_extended(["missing", "ineffective"]))
def test_without_a_sandbox_grading_stops_unless_told_to_go_on(broken, course, monkeypatch, capsys):
    save(course / "submitted" / "ada" / LESSON / "work.ipynb", blank())
    monkeypatch.setenv(results.NO_SANDBOX, "0")
    monkeypatch.setattr(sandbox.shutil, "which", lambda name: None if broken == "missing" else name)
    monkeypatch.setattr(sandbox, "_command", lambda home: [])
    assert shardgrade(course, "grade") == 2
    assert ("no sandbox" if broken == "missing" else "could read") in capsys.readouterr().err
    assert not (course / "results").exists()
    assert shardgrade(course, "grade", "--no-sandbox") == 0


def test_moodles_zip_is_read_with_the_times_of_its_worksheet(course, tmp_path, capsys):
    files = {
        "Ada Lovelace_501_assignsubmission_file_/a.ipynb": "first",
        "B Miller_502_assignsubmission_file/b.ipynb": "second",
        "No Body_503_assignsubmission_file_/c.ipynb": "third",
    }
    (tmp_path / "times.csv").write_text(
        "Identifier,Email address,Last modified (submission)\n"
        'Participant 501,ada@example.edu,"Friday, 5 February 2027, 4:59 PM"\n'
        'Participant 502,bo@example.edu,"Sunday, 7 February 2027, 9:00 AM"\n'
        "Participant 504,ed@example.edu,-\n"
    )
    zipped = archive(tmp_path / "moodle.zip", files)
    assert shardgrade(course, "import", "00", zipped, "--times", tmp_path / "times.csv") == 0
    assert "Not imported: 'No Body_503" in capsys.readouterr().out
    times = {p.parts[-3]: p.read_text() for p in course.glob("submitted/*/*/timestamp.txt")}
    assert times == {"ada": "2027-02-05 15:59:00 UTC", "bo": "2027-02-07 08:00:00 UTC"}


def test_a_folder_imported_again_keeps_what_it_replaces(course, tmp_path):
    for version in "first", "second", "second":
        save(tmp_path / "in" / "ada" / "hw.ipynb", version)
        save(tmp_path / "in" / "bo.ipynb", "same")
        assert shardgrade(course, "import", "00", tmp_path / "in") == 0
    assert (course / "submitted" / "ada" / LESSON / "hw.ipynb").read_text() == '"second"'
    assert [path.read_text() for path in course.glob("superseded/*/*/*/*.ipynb")] == ['"first"']


def test_a_zip_cannot_write_outside_or_expand_without_limit(course, tmp_path, monkeypatch, capsys):
    files = {
        "ada/../../../../out.ipynb": "x",
        f"{tmp_path}/bo/absolute.ipynb": "y",
        "cy/big.ipynb": "0" * 5000,
    }
    zipped, before = archive(tmp_path / "odd.zip", files), set(tmp_path.iterdir())
    monkeypatch.setattr(importing, "MAX_FILE_BYTES", 1000)
    assert shardgrade(course, "import", "00", zipped) == 0
    assert set(tmp_path.iterdir()) == before
    taken = sorted(path.name for path in course.glob("submitted/*/*/*.ipynb"))
    assert taken == ["absolute.ipynb", "out.ipynb"]
    assert "big.ipynb could not be read" in exported(course)["cy"]["flags"]
    monkeypatch.setattr(archives, "MAX_TOTAL_BYTES", 1000)
    assert shardgrade(course, "import", "00", zipped) == 2
    assert "unpacks to over" in capsys.readouterr().err


def test_the_exchange_gives_the_latest_submission_and_follows_no_link(course):
    inbound = Path(f"{course}-exchange", "course", "inbound")
    for day in 4, 6:
        folder = inbound / f"ada+{LESSON}+2027-02-0{day} 10:00:00.000000 UTC+x{day}"
        save(folder / "work.ipynb", day)
        (folder / "link.ipynb").symlink_to(course / "secret")
    assert shardgrade(course, "import", "00") == 0
    taken = {
        path.name: path.read_text() for path in (course / "submitted" / "ada" / LESSON).iterdir()
    }
    del taken["receipt.json"]
    assert taken == {"work.ipynb": "6", "timestamp.txt": "2027-02-06 10:00:00 UTC"}


@pytest.mark.extended
@needs_sandbox
def test_an_instructor_adds_an_exercise_by_following_the_page(course):
    page = (ROOT / "docs" / "exercises.md").read_text()
    module, answer, test = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:3]
    (course / "source" / LESSON / "exercises.py").write_text(module)
    source = json.loads((path := course / "source" / LESSON / f"{LESSON}.ipynb").read_text())
    for like, name, text in (
        ("ring_shift", "largest", answer),
        ("ring_shift_check", "largest_check", test),
    ):
        flags = cell(source, like)["metadata"]["nbgrader"] | {"grade_id": name}
        source["cells"].append(
            code(text, id=name, execution_count=None) | {"metadata": {"nbgrader": flags}}
        )
    save(path, source)
    assert shardgrade(course, "release", "00") == 0
    notebook = open_course(course).released(LESSON)
    assert (course / "release" / LESSON / "exercises.py").exists()
    save(course / "submitted" / "bo" / LESSON / "work.ipynb", notebook)
    cell(notebook, "largest")["source"] = answer
    save(course / "submitted" / "ada" / LESSON / "work.ipynb", notebook)
    assert shardgrade(course, "grade") == 0
    rows = [row for row in exported(course, "exercises.csv") if row["exercise"] == "largest"]
    assert [(row["score"], row["max_score"]) for row in rows] == [("4", "4"), ("0", "4")]


@pytest.mark.slow
def test_stock_nbgrader_gives_full_zero_and_partial_marks(tmp_path):
    (tmp_path / "source" / "week1").mkdir(parents=True)
    shutil.copy(ROOT / "solutions" / f"{LESSON}.ipynb", tmp_path / "source" / "week1")
    (tmp_path / "nbgrader_config.py").write_text("c = get_config()\nc.Execute.timeout = 300\n")
    assert nbgrader(tmp_path, "generate_assignment", "week1").returncode == 0
    for student, notebook in (
        ("solved", work()),
        ("blank", blank()),
        ("half", work(UNSAFE, only=["ring_shift"])),
    ):
        save(tmp_path / "submitted" / student / "week1" / f"{LESSON}.ipynb", notebook)
    assert nbgrader(tmp_path, "autograde", "week1").returncode == 0
    nbgrader(tmp_path, "export")
    with open(tmp_path / "grades.csv") as file:
        scores = {row["student_id"]: float(row["score"]) for row in csv.DictReader(file)}
    assert scores == {"solved": 14, "blank": 0, "half": 4}
