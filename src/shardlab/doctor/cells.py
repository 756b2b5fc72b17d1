"""The last cell of a solved lesson, in short, and without Jupyter.

The cell runs at its own sizes, after those statements of the notebook that it depends on. Only
its `steps` are cut.
"""

import ast
import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import shardlab
from shardlab.notebook import lessons
from shardlab.notebook.statements import binds_and_reads
from shardlab.ranks.packing import register_cell

STEPS = 2  # one to warm up, and one with the optimizer's state in memory
_CUT = ast.parse(f"steps = min(steps, {STEPS})").body[0]


@dataclass(frozen=True, eq=False)
class _Statement:
    cell: str  # "cell 7"
    source: str  # of the whole cell
    node: ast.stmt
    binds: frozenset[str]
    reads: frozenset[str]


def solved() -> list[Path]:
    """The solutions. A checkout has them, and an installed package does not."""
    return sorted((lessons.ROOT / "solutions").glob("*.ipynb"))


def _parse(number: int, source: str) -> Iterator[_Statement]:
    for node in ast.parse(re.sub(r"(?m)^%.*", "", source)).body:
        yield _Statement(f"cell {number}", source, node, *binds_and_reads(node, "cell"))


def _needed(earlier: list[_Statement], names: set[str]) -> list[_Statement]:
    """What gave those names their last values, and what that needs in turn."""
    kept: set[_Statement] = set()
    seen: set[str] = set()
    while names := names - seen:
        seen.add(name := names.pop())
        for statement in reversed(earlier):
            if name in statement.binds:
                kept.add(statement)
                names |= statement.reads - statement.binds
                if not isinstance(statement.node, ast.If):  # which may leave an earlier value
                    break
    return [statement for statement in earlier if statement in kept]


class _Shorten(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        return [node, _CUT] if "steps" in binds_and_reads(node, "cell")[0] else [node]


def _execute(statements: list[_Statement]) -> dict[str, Any]:
    namespace: dict[str, Any] = {"__name__": "__main__"}
    for statement in statements:
        register_cell(file := f"<{statement.cell}>", statement.cell, statement.source)
        module = _Shorten().visit(ast.Module([statement.node], []))
        exec(compile(module, file, "exec"), namespace)
    return namespace


class LastCell:
    def __init__(self, path: Path) -> None:
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        last = max(i for i, source in enumerate(sources) if source.startswith("%%torchrun"))
        self.name = path.stem
        self._own = list(_parse(last + 1, sources[last]))
        self._earlier = [
            statement
            for number, source in enumerate(sources[:last], 1)
            if not source.startswith("%%")
            for statement in _parse(number, source)
        ]

    def ranks(self) -> int:
        """As many as the lesson picks on this machine."""
        with redirect_stdout(io.StringIO()):
            return _execute(_needed(self._earlier, {"ranks"}))["ranks"]

    def __call__(self) -> int:
        """On a rank. Returns the most bytes that torch took from the GPU."""
        sys.path.append(str(lessons.ROOT / "autograder"))  # lessons import it, installed or not
        bound = {name for statement in self._own for name in statement.binds}
        read = {name for statement in self._own for name in statement.reads}
        on_gpu = shardlab.init().type == "cuda"
        _execute([*_needed(self._earlier, read - bound), *self._own])
        return torch.cuda.max_memory_reserved() if on_gpu else 0
