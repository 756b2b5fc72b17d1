"""The processor time and memory that Gradescope's container needs to grade a solved lesson.

Processor time is counted for the whole machine, because the grader kills some of its processes
without collecting their times. So run nothing else meanwhile.
"""

import io
import time
from contextlib import redirect_stdout

import psutil
import pytest

from benchmarks._process import measure
from tests.answers import solved
from tests.autograder.classroom import shardgrade
from tests.autograder.test_gradescope import Container, new_container, results_of, upload

LESSONS = "05_gpipe", "17_fsdp", "21_capstone"


def other_processes_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system - time.process_time()


def row(lesson: str, container: Container) -> str:
    number, course = lesson[:2], container.root.with_name("course")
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
    try:
        rows = []
        for lesson in LESSONS:
            with new_container() as container:
                rows.append(row(lesson, container))
    except pytest.skip.Exception as reason:
        print(f"Left out: this benchmark {reason}.")
    else:
        print("| Lesson | Processor time | Memory |\n|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
