"""Generated problems as notebook cells, with the same nbgrader metadata as a lesson's."""

from typing import Any

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell

from shardgrade.problems.hunts import IMPORTS
from shardgrade.problems.problem import (
    LETTERS,
    TOLERANCE,
    BugHunt,
    Calculation,
    MultipleChoice,
    Problem,
)

RULES = (
    f"A calculation is right if it is within {TOLERANCE:.0%}, so keep three digits. A count must "
    "be exact. Give a number or a plain expression, with any suitable unit: `2 * 7e9 * 2 "
    "bytes`, `1.5 GiB`, `14 GB / 50 GB/s`, `25%`. A kB is 1,000 bytes, and a KiB 1,024."
)
WANTED = {
    "bytes": "a size, with its unit",
    "seconds": "a time, with its unit",
    "share": "a share, as a fraction or in %",
    "number": "a number",
    "count": "a count",
}
_KERNEL = {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"}


def wanted(problem: Problem) -> str:
    return WANTED[problem.measure] if isinstance(problem, Calculation) else "a letter"


def question(number: int, problem: Problem) -> str:
    """Return the problem's heading, question and options in Markdown."""
    paragraphs = [f"## Problem {number} ({problem.points:g} points)", problem.question]
    if isinstance(problem, MultipleChoice):
        options = zip(LETTERS, problem.options)
        paragraphs.append("\n".join(f"- ({letter}) {option}" for letter, option in options))
    return "\n\n".join(paragraphs)


def blank_answer(name: str, problem: Problem) -> str:
    if isinstance(problem, BugHunt):
        return problem.program.replace("def program(", f"def {name}(", 1)
    return f'{name} = ""  # between the quotes: {wanted(problem)}'


def _marked(name: str, **flags: Any) -> dict[str, Any]:
    usual = {"grade": False, "locked": False, "solution": False, "task": False}
    return {"nbgrader": usual | {"grade_id": name, "schema_version": 3} | flags}


def graded_cells(name: str, source: str, points: float) -> list[Any]:
    """Return the answer cell, and the test cell that carries its points."""
    test = _marked(f"{name}_check", grade=True, locked=True, points=points)
    return [
        new_code_cell(source, id=name, metadata=_marked(name, solution=True)),
        new_code_cell(f'check("{name}", {name})', id=f"{name}_check", metadata=test),
    ]


def cells_of(problems: dict[str, Problem]) -> list[Any]:
    cells = []
    for number, (name, problem) in enumerate(problems.items(), 1):
        cells.append(new_markdown_cell(question(number, problem), id=f"question-{number}"))
        cells += graded_cells(name, blank_answer(name, problem), problem.points)
    return cells


def setup_cell(own_import: str, code: str) -> Any:
    source = f"{IMPORTS}\n\n{own_import}\n\n{code}"
    return new_code_cell(source, id="setup", metadata={"tags": ["setup"]})


def notebook(cells: list[Any], **about: Any) -> Any:
    metadata = {"kernelspec": _KERNEL, "language_info": {"name": "python"}, "shardlab": about}
    return nbformat.v4.new_notebook(cells=cells, metadata=metadata)
