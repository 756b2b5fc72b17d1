"""Marks that wait for the instructor, and `shardgrade decide`. test_term.py mixes these events."""

import csv
from datetime import timedelta

import pytest

from shardgrade.classroom import times
from tests.autograder import LESSON
from tests.autograder.classroom import answered, archive, exported, nbgrader, shardgrade, submit


def mark_of(course, student="ada"):
    assert shardgrade(course, "grade") == 0
    row = exported(course)[student]
    return row["score"], row["status"]


@pytest.mark.extended
def test_a_backdated_submission_is_found_by_the_ctime_of_its_files(small):
    now = times.now()
    assert shardgrade(small, "init", "--due", f"00={now - timedelta(hours=1)} UTC") == 0
    submit(small, "ada", answered(small, prose=""), now - timedelta(hours=2))
    submit(small, "bo", answered(small, prose=""), now)
    assert shardgrade(small, "import", "00") == 0
    assert "its files in the exchange were changed at" in mark_of(small)[1]
    assert mark_of(small, "bo") == ("4.3", "graded")
    assert shardgrade(small, "decide", "00", "ada", "--time", f"{now} UTC") == 0
    assert mark_of(small) == ("4.3", "graded")


def test_of_two_notebooks_that_are_as_complete_and_as_new_the_instructor_chooses(small, capsys):
    files = {f"ada/{points}.ipynb": answered(small, points, prose="") for points in (2, 5)}
    assert shardgrade(small, "init", "--late-penalty", 0) == 0
    assert shardgrade(small, "import", "00", archive(small.parent / "in.zip", files)) == 0
    assert "as complete and as new" in mark_of(small)[1]
    capsys.readouterr()
    assert shardgrade(small, "decide", "00") == 0
    listed = capsys.readouterr().out
    assert "1: from a folder" in listed and f"superseded/ada/{LESSON}/2" in listed
    chosen = set()
    for number in 1, 2:
        assert shardgrade(small, "decide", "00", "ada", "--use", number) == 0
        chosen.add(mark_of(small))
    assert chosen == {("2", "graded"), ("5", "graded")}


@pytest.mark.extended
def test_nbgraders_export_leaves_a_mark_empty_while_its_time_is_unknown(small):
    def score():
        assert nbgrader(small, "export").returncode == 0
        rows = csv.DictReader((small / "grades.csv").read_text().splitlines())
        return next(row["score"] for row in rows if row["student_id"] == "ada")

    files = {"Ada Lovelace_71_assignsubmission_file/a.ipynb": answered(small, prose="")}
    assert shardgrade(small, "import", "00", archive(small.parent / "in.zip", files)) == 0
    assert "time of the submission is not known" in mark_of(small)[1] and score() == ""
    assert shardgrade(small, "decide", "00", "--on-time") == 0
    assert score() == "5" and not list(small.glob("submitted/*/*/timestamp.txt"))


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("zed --accept", "has no submission"),
        ("ada --use 7", "choose from 1"),
        ("--use 1", "for one student"),
        ("ada --time soon", "cannot read the time"),
        ("ada --on-time", "give the right one with --time"),
    ],
)
def test_a_decision_that_cannot_be_made_gets_one_line(words, says, small, capsys):
    submit(small, "ada", answered(small), times.now())
    assert shardgrade(small, "import", "00") == 0
    assert shardgrade(small, "decide", "00", *words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert says in line
