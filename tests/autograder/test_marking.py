"""What markers and students see, and what one submission's trouble does to the others."""

import base64
import json
import os
import subprocess
import sys
import threading
import time

import pytest
from nbconvert.filters import markdown2html

from shardgrade.classroom import files, nbgrader_api, results, safe_markdown, sandbox
from shardgrade.classroom.opening import open_course
from tests.autograder import LESSON, cell, save, work
from tests.autograder.classroom import (
    ROSTER,
    WRITTEN,
    answered,
    exported,
    feedback_of,
    hand_in,
    mark,
    needs_sandbox,
    shardgrade,
)
from tests.support import ROOT
from tests.system import needs

PNG = base64.b64encode(b"\x89PNG pasted").decode()


def in_formgrader(course, student):
    return open_course(course).autograded(LESSON, student).read_text()


@pytest.mark.extended
def test_a_changed_answer_is_marked_again_with_the_old_mark_in_sight(small):
    hand_in(small, "ada", answered(small, prose="First."))
    assert shardgrade(small, "grade") == 0
    mark(small, "ada", 1.5, comment="Nearly.")
    hand_in(small, "ada", answered(small, 4, prose="First.  \n"))
    assert shardgrade(small, "grade") == 0
    assert exported(small)["ada"]["score"] == "5.5" and "Nearly." in feedback_of(small, "ada")
    hand_in(small, "ada", answered(small, 4, prose="Second."))
    assert nbgrader_api.connect(open_course(small)).autograde(LESSON, "ada")[
        "success"
    ]  # the button
    row = exported(small)["ada"]
    assert "not marked yet" in row["status"] and "marked 1.5" in row["flags"]
    assert "marked 1.5" in in_formgrader(small, "ada") and "Nearly." in in_formgrader(small, "ada")
    page = feedback_of(small, "ada")
    assert f"{WRITTEN}</a>: not marked yet" in page and "Nearly." not in page


def test_the_rubric_is_for_markers_and_feedback_names_each_exercise(small):
    hand_in(small, "ada", answered(small))
    assert shardgrade(small, "grade") == 0 == shardgrade(small, "export")
    page = feedback_of(small, "ada")
    assert "Rubric" in in_formgrader(small, "ada") and "Rubric" not in page
    assert "ring_shift</a>: 5.0 / 5.0" in page and "Test cell" not in page


def test_an_installed_package_takes_its_rubrics_from_a_checkout(small):
    source = json.loads((path := small / "source" / LESSON / f"{LESSON}.ipynb").read_text())
    cell(source, WRITTEN)["source"] = "*Your answer here.*"
    save(path, source)
    hand_in(small, "ada", answered(small))
    assert shardgrade(small, "grade") == 0 and "No rubric" in in_formgrader(small, "ada")
    assert shardgrade(small, "init", "--solutions", ROOT / "solutions") == 0
    assert shardgrade(small, "grade", "--regrade") == 0 and "Rubric" in in_formgrader(small, "ada")


@pytest.mark.parametrize(
    "text",
    ["![x](attachment:a%20b.png)", '<img src="attachment:a b.png">', "![x](attachment:gone)"],
)
def test_a_pasted_image_reaches_the_marker_and_the_feedback(text, small):
    notebook = answered(small, prose=text)
    cell(notebook, WRITTEN)["attachments"] = {"a b.png": {"image/png": PNG}, "odd": 3}
    hand_in(small, "ada", notebook)
    assert shardgrade(small, "grade") == 0 == shardgrade(small, "export")
    assert PNG in in_formgrader(small, "ada") and f"base64,{PNG}" in feedback_of(small, "ada")


@pytest.mark.parametrize(
    "text",
    [
        "[x](javascript:alert(1))",
        "[x](JaVa&#115;cript:alert(1))",
        "[x][1]\n\n[1]: javascript:alert(1)",
        "<javascript:alert(1)>",
        '<a href="javascript:alert(1)">x</a>',
        "![x](data:image/svg+xml;base64,AAAA)",
        "```\n\n</div>\n\n[x](javascript:alert(1))\n```",
        '```"><script>\nx\n```',
        "```mermaid\n<script>\n```",
        "$$\n\n<script>alert(1)</script>\n\n$$",
        "\\begin{a}<script>\\end{a}",
        "$\\href{javascript:alert(1)}{x}$",
    ],
)
def test_nothing_in_an_answer_stays_live(text):
    html = markdown2html(safe_markdown.as_html(text, {}))  # as Formgrader renders it
    assert not any(live in html for live in ("<a ", "<img", "<script", "\\href"))


def test_prose_keeps_its_links_and_formulas():
    html = markdown2html(
        safe_markdown.as_html("**See** [this](https://a.example), $a_1 < b_1$.", {})
    )
    assert (
        '<a href="https://a.example">' in html and "$a_1 &lt; b_1$" in html and "<strong>" in html
    )


def test_whatever_goes_wrong_with_one_submission_is_its_status(small, capsys):
    hand_in(small, "ada", answered(small, points="None"))  # on which the quick judge breaks
    for student in "bo", "cy":
        hand_in(small, student, answered(small))
    (small / "submitted" / "cy" / LESSON / "timestamp.txt").write_text("at teatime")
    assert shardgrade(small, "grade") == 0
    assert "ada: cannot be graded: TypeError" in capsys.readouterr().out
    rows = exported(small)
    assert [rows[name]["score"] for name in ("ada", "bo", "cy")] == ["", "5", ""]
    assert "teatime" in rows["cy"]["status"] and "5.0 / 7.0" in feedback_of(small, "bo")


def test_a_second_command_waits_for_the_first(small, capsys):
    hand_in(small, "ada", answered(small))
    second = threading.Thread(target=shardgrade, args=(small, "grade"))
    with files.locked(small):
        second.start()
        while "Waiting for another" not in capsys.readouterr().err:
            assert second.is_alive()
            time.sleep(0.01)
        assert not (small / "results").exists()
    second.join()
    assert exported(small)["ada"]["score"] == "5"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.extended
def test_what_sudo_makes_goes_to_the_instructor(tmp_path, monkeypatch):
    course = tmp_path / "course"
    monkeypatch.setenv("SUDO_UID", "4321")
    assert shardgrade(course, "init", "--lessons", "00") == 0
    monkeypatch.setenv("SUDO_UID", "5555")  # an administrator, later
    assert shardgrade(course, "init", "--lessons", "01", "--due", "01=2027-02-05") == 0
    assert {path.stat().st_uid for path in (course, *course.rglob("*"))} == {4321}


@needs_sandbox
@pytest.mark.extended
def test_a_killed_rank_is_tried_again_and_then_waits_for_a_person(course):
    kills = "import os\ndef ring_shift(tensor): os.kill(os.getpid(), 9)"
    deep = "def running_total(tensor):\n    if 0: pass\n" + "    elif 0: pass\n" * 200
    hand_in(course, "ada", work(ring_shift=kills, running_total=deep))
    assert shardgrade(course, "grade") == 0
    row = exported(course)["ada"]
    assert (row["score"], row["status"]) == ("5", "graded; an exercise waits for a mark")
    assert "ring_shift: Its processes were killed from outside" in row["flags"]
    assert results.stored(open_course(course), LESSON, "ada").retry
    mark(course, "ada", 3, "ring_shift_check")
    assert [exported(course)["ada"][key] for key in ("score", "status")] == ["8", "graded"]


OVERRIDE = """
from shardgrade.exercise import Exercise
own = Exercise("swap_edges", "00_ranks")
@own.criterion("the instructor's", points=5)
def test(trial):
    run = trial.launch(lambda answer: {}, ranks=1)
    %s
"""


@needs_sandbox
@pytest.mark.slow
@pytest.mark.parametrize(("line", "score"), [("pass", "5"), ("run.results[0]['typo']", "")])
def test_a_local_check_applies_to_everyone_and_its_bug_to_nobody(line, score, course):
    (course / "source" / LESSON / "exercises.py").write_text(OVERRIDE % line)
    for student in "ada", "bo":
        hand_in(course, student, work(only=[], swap_edges="def swap_edges(block): pass"))
    grade = [sys.executable, "-m", "shardgrade", "grade", "--jobs", "1"]  # with nothing loaded yet
    said = subprocess.run(grade, cwd=course, check=True, capture_output=True, text=True).stdout
    assert ("The check is at fault" in said) == (not score)
    rows = exported(course, "exercises.csv")
    assert [row["score"] for row in rows if row["exercise"] == "swap_edges"] == [score] * 2


@pytest.mark.parametrize(
    ("said", "cure"),
    [
        ("bwrap: setting up uid map: Permission denied", "/etc/apparmor.d/bwrap"),
        ("bwrap: No permissions to create new namespace", "seccomp=unconfined"),
    ],
)
@pytest.mark.extended
def test_a_refused_sandbox_is_given_its_fix(said, cure, course, monkeypatch, capsys):
    hand_in(course, "ada", work())
    monkeypatch.setattr(sandbox.shutil, "which", lambda name: name)
    monkeypatch.setattr(sandbox, "_command", lambda _: ["sh", "-c", f"echo {said} >&2; exit 1"])
    assert shardgrade(course, "grade") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line and cure in line and "--no-sandbox" not in line


@pytest.mark.slow
@needs("unshare", root=True)
@pytest.mark.parametrize("spoil", ["mount -o remount,ro {0}", "! cat /dev/zero > {0}/fill 2>&-"])
def test_a_disk_that_takes_no_more_gets_one_line_from_every_command(spoil, small, tmp_path):
    hand_in(small, "ada", answered(small))
    assert shardgrade(small, "grade") == 0
    hand_in(small, "bo", answered(small))
    (disk := tmp_path / "disk").mkdir()
    (tmp_path / "roster.csv").write_text(ROSTER)
    save(tmp_path / "in" / "cy.ipynb", answered(small))
    commands = ["init . --due 00=2027-03-01", "init ../new --lessons 00", "release 00"]
    commands += [
        f"import 00 {tmp_path}/in",
        "grade --no-sandbox",
        "export",
        "release 00 --feedback",
    ]
    script = [f"mount -t tmpfs -o size=4m none {disk}", f"cp -a {small} {disk}", spoil.format(disk)]
    script += [
        f"cd {disk}/course",
        *(f"{sys.executable} -m shardgrade {c}; echo $? >&2" for c in commands),
    ]
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", "\n".join(script)], capture_output=True, text=True
    )
    lines = done.stderr.splitlines()
    assert lines[1::2] == ["2"] * len(commands), done.stderr
    assert all(line.startswith("shardgrade ") for line in lines[::2])
