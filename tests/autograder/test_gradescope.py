"""`shardgrade gradescope`, with the zip's own scripts in Gradescope's folder layout.

Nothing is downloaded: a stand-in for uv links the packages that the tests already have.
"""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
import zipfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from shardgrade.classroom import results
from shardgrade.classroom.course import OTHER_USER
from shardgrade.classroom.opening import open_course
from shardgrade.gradescope import output, run
from shardgrade.report import Report, Verdict
from shardgrade.submission import read
from tests.answers import solved
from tests.autograder import LESSON, UNSAFE, cell, code, save, work
from tests.autograder.classroom import answered, archive, exported, hand_in, shardgrade
from tests.autograder.test_exams import answered_paper
from tests.support import ROOT
from tests.system import needs

# The keys that Gradescope's specification allows.
KEYS = "score execution_time output output_format test_output_format test_name_format visibility stdout_visibility extra_data tests leaderboard"
TEST_KEYS = (
    "score max_score status name name_format number output output_format tags visibility extra_data"
)
PYTHON = f"/usr/bin/python3.{sys.version_info.minor}"  # another user cannot run one in root's home
needs_container = needs("setpriv", "prlimit", PYTHON, root=True)


def unzipped(course, lesson, root):
    assert shardgrade(course, "gradescope", lesson) == 0
    (path,) = (course / "export").glob(f"gradescope-{lesson}*.zip")
    with zipfile.ZipFile(path) as zipped:
        zipped.extractall(root / "source")
        for name in "setup.sh", "run_autograder":
            assert zipped.getinfo(name).external_attr >> 16 & 0o111 == 0o111
    shutil.copy(root / "source" / "run_autograder", root)
    (root / "run_autograder").chmod(0o755)
    (root / "results").mkdir()
    return root


def upload(root, files, emails=("ada@example.edu",)):
    shutil.rmtree(root / "submission", ignore_errors=True)
    (root / "submission").mkdir()
    for name, content in files.items():
        if name.endswith(".zip"):
            archive(root / "submission" / name, content)
        else:
            save(root / "submission" / name, content)
    users = [{"email": email, "id": 1, "name": "A student"} for email in emails]
    (root / "submission_metadata.json").write_text(json.dumps({"users": users}))


def results_of(root):
    found = json.loads((root / "results" / "results.json").read_text())
    assert found.keys() <= set(KEYS.split()) and found["output_format"] == "text"
    for test in found["tests"]:
        assert test.keys() <= set(TEST_KEYS.split()) and ("score" in test or "score" in found)
    return found


def scores(found):
    return {test["name"]: test.get("score") for test in found["tests"]}


class Container:
    def __init__(self, folder):
        self.root, self.prefix, tools = folder / "autograder", folder / "opt", folder / "bin"
        packages = f"venv/lib/python3.{sys.version_info.minor}/site-packages"
        uv = f"{PYTHON} -m venv --without-pip venv; echo {site.getsitepackages()[0]} > {packages}/a.pth"
        for path, text in (tools / "python3", "true"), (self.prefix / "uv/bin/uv", uv):
            path.parent.mkdir(parents=True)
            path.write_text(f"#!/bin/sh\n{text}\n")
            path.chmod(0o755)
        self.environment = {"PATH": f"{tools}:/usr/bin:/bin", "HARNESS_TOKEN": "private"}
        self.environment |= {"AUTOGRADER": str(self.root), "SHARDLAB_PREFIX": str(self.prefix)}

    def script(self, *command):
        return subprocess.run(
            command, cwd=self.root, env=self.environment, capture_output=True, text=True
        )

    def build(self, course, lesson):
        done = self.script("bash", unzipped(course, lesson, self.root) / "source" / "setup.sh")
        assert done.returncode == 0, done.stderr

    def grade(self, files, **options):
        upload(self.root, files, **options)
        done = self.script("./run_autograder")
        assert done.returncode == 0, done.stderr
        return results_of(self.root)


@contextmanager
def new_container():
    """Skips if the container cannot work here. Answers run in it as another user."""
    packages = Path(site.getsitepackages()[0])
    if not all(folder.stat().st_mode & 1 for folder in (packages, *packages.parents)):
        pytest.skip("needs an environment that another user can read")
    if any(needs_container.args):
        pytest.skip(needs_container.kwargs["reason"])
    with tempfile.TemporaryDirectory() as folder:  # only we can enter pytest's own folders
        os.chmod(folder, 0o755)
        yield Container(Path(folder))


@pytest.fixture
def container():
    with new_container() as container:
        yield container


@pytest.fixture
def in_process(tmp_path, monkeypatch):
    """Grade an upload with `run.grade`, without the scripts."""
    monkeypatch.setenv(OTHER_USER, "")  # so that it is restored

    def grade(course, lesson, files, **options):
        if not (root := tmp_path / f"autograder-{lesson}").exists():
            unzipped(course, lesson, root)
        upload(root, files, **options)
        run.grade(root)
        return results_of(root)

    return grade


# An answer that reports what it can reach. It fails the check, so that its report is shown.
LOOKS_AROUND = """
def running_total(*args):
    import os, subprocess, sys
    reached = [name for name in os.environ if "TOKEN" in name] + ["root"] * (os.geteuid() == 0)
    for name, mode in {attempts}:
        try:
            open(name, mode).close()
            reached.append(name)
        except PermissionError:
            pass
    if os.path.exists(note := "/tmp/{tag}" + os.environ["RANK"]):
        reached.append("a file from the hidden cases")
    open(note, "a").close()
    subprocess.Popen(["sh", "-c", "sleep 600; true", "{tag}"], start_new_session=True)
    raise ValueError(f"<b>reached {{reached}}</b>")
"""
# This leaves a process behind, and kills the fork server that would have ended it.
OUTLIVES = """
def swap_edges(*args):
    import os, subprocess, time
    subprocess.Popen(["sh", "-c", "sleep 600; true", "{tag}"], start_new_session=True)
    if os.environ["RANK"] == "0" and os.geteuid() != 0:
        os.kill(os.getppid(), 9)
        time.sleep(5)  # or it may return before the launcher notices, and simply be wrong
"""


def survivors(tag):
    return [p for p in psutil.process_iter(["cmdline"]) if tag in (p.info["cmdline"] or ())]


@pytest.mark.extended
@needs_container
def test_the_scripts_give_the_scores_of_grade_and_an_answer_reaches_nothing_private(
    container, course, monkeypatch
):
    container.build(course, "00")
    root, tag = container.root, f"left-by-{container.root.parent.name}"
    private = (
        "source/course/secret",
        f"source/course/source/{LESSON}/{LESSON}.ipynb",
        "submission_metadata.json",
    )
    attempts = [(f"{root}/{name}", "r") for name in private]
    attempts += [(f"{root}/results/{name}", "a") for name in ("results.json", "new")]
    attempts += [(f"{container.prefix}/code/shardgrade/judge.py", "a")]
    notebook = work(UNSAFE, running_total=LOOKS_AROUND.format(attempts=attempts, tag=tag))
    found = container.grade(
        {"all.zip": {"a/blank.ipynb": work(only=()), "a/mine (1).ipynb": notebook}}
    )
    assert "<b>reached []</b>" in found["tests"][1]["output"]
    assert "graded mine (1).ipynb, not blank.ipynb" in found["output"]
    assert f"{open_course(course).secret:x}" not in json.dumps(found)
    assert not survivors(tag) and not list(Path("/tmp").glob(f"{tag}*"))

    hand_in(course, "ada", work(UNSAFE, running_total="def running_total(*args): raise ValueError"))
    monkeypatch.setenv("SHARDGRADE_NO_SANDBOX", "1")
    assert shardgrade(course, "grade") == 0
    in_class = {r["exercise"]: float(r["score"]) for r in exported(course, "exercises.csv")}
    del in_class["why_small_tests_pass"]
    assert scores(found) == in_class == {"ring_shift": 4, "running_total": 0, "swap_edges": 5}


@pytest.mark.slow
@needs_container
def test_no_process_outlives_the_grading_even_if_it_kills_the_fork_server(container, course):
    container.build(course, "00")
    tag = f"left-by-{container.root.parent.name}"
    found = container.grade({"a.ipynb": work(swap_edges=OUTLIVES.format(tag=tag))})
    assert not survivors(tag)
    assert "NOT FINAL" in found["output"] and scores(found)["ring_shift"] == 5


@pytest.mark.slow
@needs_container
def test_an_instructors_own_exercise_is_graded(container, course):
    page = (ROOT / "docs" / "exercises.md").read_text()
    module, answer, test = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:3]
    (course / "source" / LESSON / "exercises.py").write_text(module)
    source = json.loads((path := course / "source" / LESSON / f"{LESSON}.ipynb").read_text())
    for suffix, text in ("", answer), ("_check", test):
        flags = cell(source, f"ring_shift{suffix}")["metadata"]["nbgrader"] | {
            "grade_id": f"largest{suffix}"
        }
        source["cells"].append(
            code(text, id=f"largest{suffix}", execution_count=None, metadata={"nbgrader": flags})
        )
    save(path, source)
    assert shardgrade(course, "release", "00") == 0
    container.build(course, "00")
    assert scores(container.grade({"a.ipynb": source}))["largest"] == 4


@pytest.mark.slow
@needs_container
def test_the_capstones_solution_gets_full_marks_and_enters_the_race(container, course):
    assert shardgrade(course, "init", "--lessons", "21") == shardgrade(course, "release", "21") == 0
    container.build(course, "21")
    found = container.grade({"a.ipynb": solved("21_capstone")}, emails=["a@b.c", "d@e.f"])
    assert sum(scores(found).values()) == 55 and 1 < found["leaderboard"][0]["value"] < 1.85


@pytest.mark.slow
@needs_container
def test_a_drawn_paper_with_a_bug_hunt_gets_full_marks(container, course):
    assert shardgrade(course, "exam", "midterm", "--lessons", "06") == 0
    container.build(course, "midterm")
    tests = container.grade({"a.ipynb": answered_paper(course, "ada")})["tests"]
    assert [test["score"] for test in tests] == [test["max_score"] for test in tests] != []


def test_a_grader_that_is_killed_leaves_a_result_that_says_so(small, tmp_path):
    container = Container(tmp_path)
    upload(unzipped(small, "00", container.root), {})
    (python := container.prefix / "venv/bin/python").parent.mkdir(parents=True)
    python.write_text("#!/bin/sh\nkill -9 $$\n")
    python.chmod(0o755)
    assert container.script("./run_autograder").returncode != 0
    assert "the 0 is not your mark" in results_of(container.root)["output"]
    assert not list(container.root.glob("source/code/**/solutions"))


def test_a_bad_upload_and_a_fault_of_the_grader_are_told_apart(
    small, in_process, monkeypatch, capsys
):
    found = in_process(small, "00", {"a.ipynb": answered(small, 2), "b.pdf": ""})
    assert scores(found) == {"ring_shift": 2} and "b.pdf is not a notebook" in found["output"]
    assert "(2 points) is marked by hand. Your answer was received" in found["output"]
    for files, says in ({}, "no notebook was handed in"), ({"a.ipynb": "{"}, "was cut short"):
        text = in_process(small, "00", files)["output"]
        assert says in text and "not your mark" not in text
    monkeypatch.setattr(results, "examine", lambda *_: {}["hidden size 17"])
    found = in_process(small, "00", {"a.ipynb": answered(small)})
    assert "not your mark" in found["output"] and "hidden size" not in json.dumps(found)
    assert "hidden size 17" in capsys.readouterr().out


def test_the_race_is_a_leaderboard_and_an_unjudged_exercise_is_not_shown_as_a_plain_zero(tmp_path):
    entry = Report(output.RACE, 2, (Verdict("fits", 2, "ok"),), step_seconds=1.8123)
    reports = {output.RACE: entry, "other": Report.unjudged("other", 3, "")}
    handed_in = read(save(tmp_path / "a.ipynb", work()), {LESSON: work(only=())})
    found = output.graded(results.Result("", "graded", reports, code=""), handed_in, False, [])
    assert [(row["value"], row["order"]) for row in found["leaderboard"]] == [(1.812, "asc")]
    assert "NOT GRADED" in found["tests"][1]["name"] and "NOT FINAL" in found["output"]
    assert cell(solved("21_capstone"), output.RACE)


@pytest.mark.extended
def test_a_paper_is_found_by_the_accounts_email_and_its_scores_wait_for_publishing(
    small, in_process, monkeypatch, capsys
):
    from tests.autograder.test_term import one_calculation, quick_extract

    monkeypatch.setattr("shardgrade.program.extract", quick_extract)
    one_calculation(small, "midterm")
    adas = {"a.ipynb": answered_paper(small, "ada")}
    found = in_process(small, "midterm", adas, emails=["Ada@Example.edu"])
    (test,) = found["tests"]
    assert (test["score"], test["visibility"]) == (2, "after_published") and "score" not in found
    wrong = {"a.ipynb": answered_paper(small, "ada", midterm_1='midterm_1 = "1e30"')}
    assert in_process(small, "midterm", wrong)["output"] == found["output"]
    assert scores(in_process(small, "midterm", adas, emails=[])) == {"midterm_1": 2}

    found = in_process(small, "midterm", adas, emails=["bo@example.edu"])
    assert (
        "not the paper that was drawn for you" in found["output"] and "ada" not in found["output"]
    )
    for emails, says in (
        (["x@y.z"], "no student with your email"),
        (["ada@example.edu", "bo@example.edu"], "group"),
    ):
        assert says in in_process(small, "midterm", adas, emails=emails)["output"]

    (small.parent / "more.csv").write_text("id,name\nfi,Fi Late\n")
    assert shardgrade(small, "init", "--roster", small.parent / "more.csv") == 0
    assert shardgrade(small, "gradescope", "midterm") == 2
    assert "none of their own: fi" in capsys.readouterr().err
