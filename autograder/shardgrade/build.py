"""`shardgrade build`: makes lessons/ from solutions/, with nbgrader's own preprocessors."""

import copy
from pathlib import Path
from typing import Any

import nbformat
from nbgrader import preprocessors
from traitlets.config import Config

from shardgrade import markup, navigation
from shardgrade.catalogue import find
from shardlab.errors import InputError
from shardlab.notebook import lessons


class RestoreBringCall(preprocessors.NbGraderPreprocessor):
    """If `bring` has filled a cell with earlier solutions, replace them with the original call."""

    def preprocess_cell(self, cell: Any, resources: Any, index: int) -> tuple[Any, Any]:
        if cell.cell_type == "code" and cell.source.startswith("# bring("):
            lines = cell.source.partition("\n\n")[0].splitlines()
            cell.source = "\n".join(line.removeprefix("# ") for line in lines)
        return cell, resources


RELEASE_STEPS = (
    RestoreBringCall,
    preprocessors.LockCells,
    preprocessors.ClearSolutions,
    preprocessors.ClearOutput,
    preprocessors.ClearHiddenTests,
    preprocessors.ClearMarkScheme,
    preprocessors.ComputeChecksums,
    preprocessors.CheckCellMetadata,
)
STUBS = {"code_stub": {"python": markup.STUB}, "text_stub": markup.TEXT_STUB}


def set_points(notebook: Any) -> None:
    """Set each test cell's points to those of its exercise's check."""
    for cell in filter(markup.is_test, notebook.cells):
        cell.metadata.nbgrader.points = find(markup.exercise_of(cell)).points


def without_answers(solution: Any) -> Any:
    """Return the learner's version, as `nbgrader generate_assignment` would, with our stubs."""
    notebook = copy.deepcopy(solution)
    set_points(notebook)
    for step in RELEASE_STEPS:
        notebook, _ = step(config=Config(ClearSolutions=STUBS)).preprocess(notebook, {})
    return notebook


def note_retired_cells(solution: Any, last_built: Path) -> None:
    """Record in the solution's metadata the ids of the cells removed since the last build."""
    before = nbformat.read(last_built, 4).cells if last_built.exists() else []
    known = {*lessons.retired_cells(solution), *(cell.id for cell in before)}
    retired = sorted(known - {cell.id for cell in solution.cells})
    if retired != lessons.retired_cells(solution):
        solution.metadata["shardlab"] = {"retired_cells": retired}


def build(root: Path, prefixes: tuple[str, ...] = ()) -> list[Path]:
    """Write `root/lessons` from `root/solutions`, and return the files written."""
    sources = sorted((root / "solutions").glob("*.ipynb"))
    chosen = [path for path in sources if path.name.startswith(prefixes or "")]
    if not chosen:
        raise InputError(f"no such notebook in {root / 'solutions'}: run this in a checkout.")
    solutions = {path.stem: nbformat.read(path, 4) for path in sources}
    as_read = copy.deepcopy(solutions)
    navigation.add_links(solutions)
    (root / "lessons").mkdir(exist_ok=True)
    for path in chosen:
        solution, lesson = solutions[path.stem], root / "lessons" / path.name
        note_retired_cells(solution, lesson)
        set_points(solution)
        nbformat.write(without_answers(solution), lesson)
        if solution != as_read[path.stem]:
            nbformat.write(solution, path)
    return [root / "lessons" / path.name for path in chosen]
