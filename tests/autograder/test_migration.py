"""Data that earlier releases wrote. tests/fixtures/make_courses.py made the archives."""

import json

import pytest

from shardgrade import markup, submission
from shardgrade.classroom import exams, receipts
from shardgrade.classroom.course import FORMAT, Course
from shardgrade.classroom.opening import open_course
from shardgrade.grading import released_lessons
from shardgrade.learner import links, pages, start_page
from shardgrade.learner.folder import Folder
from tests.answers import as_in_a_kernel, solved
from tests.autograder import LESSON, cell, save
from tests.autograder.classroom import (
    answered,
    exported,
    hand_in,
    moved_here,
    needs_sandbox,
    shardgrade,
)
from tests.fixtures.make_courses import MY_LAYOUT
from tests.support import fixture_folder, mostly_extended

FIFTEEN, OLD_IMPORT = "15_all_together", b"from shardlab.train.planner import"


def old_course(version, folder):
    course = moved_here(fixture_folder(f"course_format_{version}", folder) / "course")
    assert Course.read(course)[1] == version
    return course


def contents(folder, pattern):
    return {path: path.read_bytes() for path in folder.glob(pattern)}


@pytest.mark.extended
def test_format_2_loses_its_guessed_times_and_its_blank_resubmissions_wait(small):
    guessed = hand_in(small, "ada", answered(small, prose="")).parent
    (guessed / "flags.txt").write_text("Canvas marks it late without a time: counted as one day")
    (guessed / "origin.json").write_text('{"canvas_user": "11", "canvas_file": "901"}')
    save(small / "superseded" / "bo" / LESSON / "1" / "work.ipynb", answered(small, prose=""))
    hand_in(small, "bo", answered(small, None, prose=""))
    hand_in(small, "cy", answered(small, prose=""))
    settings = json.loads((small / "course.json").read_text())
    (small / "course.json").write_text(json.dumps(settings | {"format": 2}))

    assert shardgrade(small, "grade") == 0
    rows = exported(small)
    assert json.loads((small / "course.json").read_text())["format"] == FORMAT
    assert "not how late" in rows["ada"]["status"] and "lacks answers" in rows["bo"]["status"]
    assert receipts.counted(open_course(small), LESSON, "ada").origin["canvas_file"] == "901"
    assert (rows["cy"]["score"], rows["cy"]["status"]) == ("5", "graded")
    assert shardgrade(small, "decide", "00", "bo", "--use", 1, "--on-time") == 0
    assert shardgrade(small, "grade") == 0
    assert [exported(small)["bo"][key] for key in ("score", "status")] == ["5", "graded"]


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_course_exports_the_same_marks_and_no_submission_changes(version, tmp_path):
    course = old_course(version, tmp_path)
    patterns = "export/*.csv", "submitted/*/*/*.ipynb", "results/*/*", "keys/*/papers/*"
    before = [contents(course, pattern) for pattern in patterns]
    # Those releases took work with no time to be on time. Now the instructor must say so.
    assert shardgrade(course, "decide", "15", "cy", "--on-time") == 0
    assert shardgrade(course, "export") == 0
    assert [contents(course, pattern) for pattern in patterns] == before
    assert "Nearly." in (course / f"feedback/bo/{FIFTEEN}/{FIFTEEN}.html").read_text()


def test_the_first_releases_lesson_15_is_rewritten_and_its_originals_are_kept(tmp_path):
    course = old_course(1, tmp_path)
    before = contents(tmp_path, f"**/{FIFTEEN}.ipynb")
    assert all(OLD_IMPORT in content for content in before.values())
    open_course(course)
    changed = {path for path in before if path.read_bytes() != before[path]}
    assert {path.parts[-3] for path in changed} == {"source", "release", "outbound"}
    for path in changed:
        assert before[path] in contents(course, "originals/**/*.ipynb").values()
        assert callable(as_in_a_kernel(json.loads(path.read_bytes()), "my_layout"))


@pytest.mark.extended
@needs_sandbox
@pytest.mark.parametrize("version", mostly_extended([1, 2]))
def test_old_and_new_submissions_of_an_old_notebook_are_graded(version, tmp_path):
    course = old_course(version, tmp_path)
    notebook = json.loads((course / f"submitted/ada/{FIFTEEN}/{FIFTEEN}.ipynb").read_bytes())
    save(tmp_path / "in" / "di.ipynb", notebook)
    assert shardgrade(course, "import", "15", tmp_path / "in") == 0
    next(filter(markup.is_written, notebook["cells"]))["source"] = "changed"
    save(course / f"submitted/ada/{FIFTEEN}/{FIFTEEN}.ipynb", notebook)
    assert shardgrade(course, "grade", "15", "--jobs", 1) == 0
    rows = [row for row in exported(course, "exercises.csv") if row["exercise"] == "my_layout"]
    scores = {row["student"]: float(row["score"]) for row in rows}
    assert scores["ada"] == scores["di"] >= 1 and scores["bo"] >= 1
    assert "marked 1.5" in (course / "export" / "lessons.csv").read_text()


@pytest.mark.extended
@needs_sandbox
def test_an_old_exam_keeps_its_papers_and_is_graded_against_its_key(tmp_path, capsys):
    course = old_course(2, tmp_path)
    problems = exams.paper_of(open_course(course), "quiz", "ada").problems.values()
    assert {type(p).__name__ for p in problems} == {"Calculation", "MultipleChoice", "BugHunt"}
    paper = json.loads((course / "exams/quiz/bo/quiz.ipynb").read_bytes())
    assert as_in_a_kernel(paper, "quiz_1") == ""  # its set-up cell still runs
    assert shardgrade(course, "replay", "ada", "quiz_1") == 0
    assert "2 of 2 points" in capsys.readouterr().out


@pytest.mark.extended
def test_an_old_working_folder_runs_and_can_be_updated(tmp_path, grader):
    path = fixture_folder("working_folder_80535e9", tmp_path) / f"{FIFTEEN}.ipynb"
    notebook, folder = json.loads(path.read_bytes()), Folder(tmp_path)
    cell(notebook, "my_layout")["source"] = MY_LAYOUT
    original = save(path, notebook).read_bytes()
    elsewhere = save(tmp_path / ".handed_in" / path.name, notebook)
    (notice,) = pages.refresh(folder)
    assert (tmp_path / notice.split()[-1].removesuffix(".")).read_bytes() == original
    assert pages.refresh(folder) == []
    updated = tmp_path / links.find(folder, path.name, start_page.UPDATE).path
    for runnable in path, updated:
        assert as_in_a_kernel(json.loads(runnable.read_bytes()), "my_layout")().pp == 4
    graded = grader.grade(submission.read(elsewhere, released_lessons()), only="my_layout")
    assert graded.score >= 1, graded


def test_an_answer_may_use_an_import_that_only_its_own_set_up_cell_has(tmp_path, grader):
    """Earlier releases imported `time` in this lesson, for example."""
    notebook = solved("02_data_parallel")
    setup, answer = next(filter(markup.is_setup, notebook["cells"])), cell(notebook, "epoch_shard")
    assert "import time" not in markup.source(setup).splitlines()
    setup["source"] = f"import time\n{markup.source(setup)}"
    answer["source"] = markup.source(answer).replace("### BEGIN SOLUTION", "time.time()")
    saved = submission.read(save(tmp_path / "work.ipynb", notebook), released_lessons())
    graded = grader.grade(saved, secret=1, only="epoch_shard")
    assert graded.score == graded.max_score and graded.repairs[1:] == []
