"""Reading the role of a notebook cell from its nbgrader metadata and its tags.

An answer cell's `grade_id` is the name of its exercise, and its test cell's is that name followed
by `_check`. A cell tagged `setup` has given code that answers may rely on. The two cells of a
warm-up are tagged `warm-up`, and nbgrader grades neither.
"""

from typing import Any

from shardlab.errors import PLACEHOLDER
from shardlab.notebook.statements import TEXT_PLACEHOLDER

Cell = dict[str, Any]
STUB = f'raise NotImplementedError("{PLACEHOLDER}")'
TEXT_STUB = TEXT_PLACEHOLDER


def _flags(cell: Cell) -> dict[str, Any]:
    flags = cell.get("metadata", {}).get("nbgrader")
    return flags if isinstance(flags, dict) else {}


def source(cell: Cell) -> str:
    return "".join(cell["source"])


def grade_id(cell: Cell) -> str:
    return str(_flags(cell).get("grade_id", ""))


def checksum(cell: Cell) -> str:
    """Return nbgrader's checksum of the cell as it was released. Editing does not change it."""
    return str(_flags(cell).get("checksum", ""))


def is_as_released(cell: Cell) -> bool:
    """Whether the cell's text still matches its checksum, whichever release it came from."""
    from nbformat import from_dict  # these take a second to import
    from nbgrader.utils import compute_checksum

    return compute_checksum(from_dict(cell | {"source": source(cell)})) == checksum(cell)


def is_setup(cell: Cell) -> bool:
    return "setup" in cell["metadata"].get("tags", ())


def is_answer(cell: Cell) -> bool:
    return bool(_flags(cell).get("solution")) and not _flags(cell).get("grade")


def is_warm_up(cell: Cell) -> bool:
    """Whether it is the answer cell or the check cell of an exercise that has no points."""
    return "warm-up" in cell["metadata"].get("tags", ())


def is_exercise(cell: Cell) -> bool:
    """Whether it is a code answer that has points."""
    return is_answer(cell) and not is_warm_up(cell)


def is_written(cell: Cell) -> bool:
    """Whether it is a written answer, which the instructor grades by hand."""
    return bool(_flags(cell).get("solution") and _flags(cell).get("grade"))


def is_test(cell: Cell) -> bool:
    return bool(_flags(cell).get("grade")) and not _flags(cell).get("solution")


def exercise_of(test: Cell) -> str:
    return grade_id(test).removesuffix("_check")
