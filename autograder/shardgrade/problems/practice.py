"""`shardgrade practice`: a notebook of fresh problems, and the checks that run in it."""

import ast
import base64
import hashlib
import inspect
import json
import secrets
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from nbformat.v4 import new_code_cell, new_markdown_cell

from shardgrade.classroom.files import write_atomically
from shardgrade.judge import PackedAnswer, judge
from shardgrade.problems import families, marking, notebooks
from shardgrade.problems.problem import BugHunt, Problem, as_data, from_data
from shardgrade.report import Report
from shardlab.errors import InputError
from shardlab.notebook import lessons
from shardlab.ranks.fork_client import warm_fork_server

_INTRODUCTION = """\
# Practice for {lessons}

These problems have random numbers. Run `shardgrade practice {numbers}` again for new ones,
or click on the start page.

Run the folded cell below first. Then write each answer in its cell, run that, and run the check
under it. A right answer shows its worked solution. The last cell shows all the solutions.

{rules}"""
_AFTERWARDS = """\
## Worked solutions

These are for the problems that you have tried. `solutions(untried=True)` shows the rest as well."""


def _encoded(problems: dict[str, Problem]) -> str:
    """Encode the answers, so that a glance does not reveal them. This is not encryption."""
    data = {name: as_data(replace(problem, question="")) for name, problem in problems.items()}
    return base64.b64encode(zlib.compress(json.dumps(data).encode())).decode()


def write(folder: Path, chosen: Sequence[str], seed: int | None = None) -> Path:
    """Write a new notebook with a problem from each family of these lessons. Return its path."""
    seed = secrets.randbits(64) if seed is None else seed
    drawn = [family.draw(seed) for lesson in chosen for family in families.of_lesson(lesson)]
    problems = {f"practice_{number}": problem for number, problem in enumerate(drawn, 1)}
    numbers = [lesson[:2] for lesson in chosen]
    which = f"lesson{'s' * (len(chosen) > 1)} {', '.join(numbers)}"
    setup = notebooks.setup_cell(
        "from shardgrade.problems.practice import Practice",
        f'practice = Practice("{_encoded(problems)}")\n'
        "check, solutions = practice.check, practice.solutions",
    )
    setup.source = f"# The set-up, and the answers in an encoded form.\n{setup.source}"
    setup.metadata["jupyter"] = {"source_hidden": True}
    text = _INTRODUCTION.format(lessons=which, numbers=" ".join(numbers), rules=notebooks.RULES)
    cells = [new_markdown_cell(text, id="introduction"), setup, *notebooks.cells_of(problems)]
    afterwards = new_markdown_cell(_AFTERWARDS, id="afterwards")
    cells += [afterwards, new_code_cell("solutions()", id="end")]
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"practice-{'-'.join(numbers)}-{number}.ipynb" for number in count(1))
    while True:
        with suppress(FileExistsError):
            lessons.write_new(path := next(paths), lessons.as_file(notebooks.notebook(cells)))
            return path


def _is_untouched(name: str, problem: BugHunt, answer: Any) -> bool:
    with suppress(OSError, TypeError, SyntaxError):
        given, found = notebooks.blank_answer(name, problem), inspect.getsource(answer)
        return ast.dump(ast.parse(given)) == ast.dump(ast.parse(found))
    return False


class Practice:
    """The problems of one notebook. They are stored in it, so it works in any later release."""

    def __init__(self, encoded: str) -> None:
        data = json.loads(zlib.decompress(base64.b64decode(encoded)))
        self._problems = {name: from_data(problem) for name, problem in data.items()}
        # A kernel starts in its notebook's folder. A file there outlasts a restart.
        self._record = Path(".tried", hashlib.sha256(encoded.encode()).hexdigest()[:16]).resolve()
        self._tried = set(self._record.read_text().split() if self._record.exists() else ())

    def check(self, name: str, answer: Any) -> Report:
        if name not in self._problems:
            raise InputError(f"There is no {name!r} here: choose from {', '.join(self._problems)}.")
        problem, packed = self._problems[name], PackedAnswer.of(name, answer)
        if isinstance(problem, BugHunt):
            with warm_fork_server() as fork_server:
                if _is_untouched(name, problem, answer):  # show how it fails, but not why
                    check = families.hunt_of(problem.family).check(name, problem.setting)
                    return judge(check, packed, fork_server)
                report = marking.mark_program(name, problem, packed, fork_server)
        else:
            report = marking.mark_stated(name, problem, packed)
        if report.verdicts and name not in self._tried:
            self._tried.add(name)
            with suppress(OSError):  # in a read-only folder, only this kernel remembers it
                write_atomically(self._record, "\n".join(sorted(self._tried)))
        return marking.with_solution(report, problem) if report.passed else report

    def solutions(self, untried: bool = False) -> None:
        for number, (name, problem) in enumerate(self._problems.items(), 1):
            is_shown = untried or name in self._tried
            print(f"Problem {number}\n{problem.solution if is_shown else 'Try it first.'}\n")
