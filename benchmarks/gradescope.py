"""The processor time and memory that Gradescope's container needs to grade a solved lesson.

Processor time is counted for the whole machine, because the grader kills some of its processes
without collecting their times. So run nothing else meanwhile.
"""

import io
import os
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import psutil

from benchmarks._process import measure
from tests.answers import solved
from tests.autograder.classroom import shardgrade
from tests.autograder.test_gradescope import Container, needs_container, results_of, upload

LESSONS = "05_gpipe", "17_fsdp", "21_capstone"


def other_processes_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system - time.process_time()


def row(lesson: str, folder: Path) -> str:
    number, course, container = lesson[:2], folder / "course", Container(folder)
    with redirect_stdout(io.StringIO()):
        assert shardgrade(course, "init", "--lessons", number) == 0
        assert shardgrade(course, "release", number) == 0
        container.build(course, number)
    upload(container.root, {"solved.ipynb": solved(lesson)})
    before = other_processes_seconds()
    run = measure(["./run_autograder"], cwd=container.root, env=container.environment)
    seconds = other_processes_seconds() - before
    assert run.status == 0, run.output
    graded = [test for test in results_of(container.root)["tests"] if "score" in test]
    assert graded and all(test["score"] == test["max_score"] for test in graded), graded
    return f"| {number} | {seconds:.0f} s | {run.peak_bytes / 1e9:.1f} GB |"


def main() -> None:
    if any(needs_container.args):
        print(f"Left out: this benchmark {needs_container.kwargs['reason']}.")
        return
    print("| Lesson | Processor time | Memory |\n|---|---|---|")
    for lesson in LESSONS:
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o755)  # answers run as another user
            print(row(lesson, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
