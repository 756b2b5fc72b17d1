"""Variables that a lesson's demonstrations leave in the kernel, and that no answer may use.

A class's grader does not run the demonstrations. So that a notebook's check gives the same score,
it runs the answer without their variables too. Both then say where the missing variable came from.
"""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

from IPython import get_ipython
from IPython.core.inputtransformer2 import TransformerManager

from shardgrade import markup
from shardgrade.submission import resembles
from shardlab.notebook import kernel, lessons
from shardlab.notebook.statements import DEFINITIONS, binds_and_reads
from shardlab.ranks.packing import PACKING_ERRORS, carried, instructions, top_name


class Variable(NamedTuple):
    name: str
    statement: str  # the first line of the statement that sets it
    section: str  # the heading above that cell

    def __str__(self) -> str:
        where = f' in the section "{self.section}"' if self.section else ""
        return (
            f"It uses `{self.name}`, which it does not define. A demonstration{where} sets a "
            f"variable with that name: `{self.statement}`. Answers are graded without the "
            f"demonstrations, so define `{self.name}` in your answer."
        )


@cache
def _statements(source: str) -> list[ast.stmt]:
    with suppress(SyntaxError, ValueError, RecursionError):
        return ast.parse(TransformerManager().transform_cell(source)).body
    return []


@cache
def _binds(node: ast.stmt) -> frozenset[str]:
    with suppress(SyntaxError, ValueError, RecursionError):  # such as `await` outside a function
        return binds_and_reads(node, "cell")[0]
    return frozenset()


def _demonstrations(cells: Iterable[markup.Cell]) -> dict[str, str]:
    """The text of each demonstration among a lesson's cells, and the heading above it."""
    found, section = {}, ""
    for cell in cells:
        if cell["cell_type"] == "markdown":
            section = [section, *re.findall(r"(?m)^#+ +(.+)", markup.source(cell))][-1]
        elif not (markup.is_setup(cell) or markup.is_answer(cell)):
            found[markup.source(cell)] = section
    return found


def _variable(name: str, node: ast.stmt, section: str) -> Variable:
    return Variable(name, ast.unparse(node).splitlines()[0][:80], section)


def variables(cells: Iterable[markup.Cell]) -> dict[str, Variable]:
    """What a lesson's demonstrations assign. Their imports and definitions are free to use."""
    found: dict[str, Variable] = {}
    for source, section in _demonstrations(cells).items():
        for node in _statements(source):
            for name in () if isinstance(node, DEFINITIONS) else _binds(node):
                found.setdefault(name, _variable(name, node, section))
    return found


def notes_on(failures: str, known: Mapping[str, Variable]) -> list[str]:
    """What to say about each of those variables that the text of `failures` calls undefined."""
    missing = dict.fromkeys(re.findall(r"name '(\w+)' is not defined", failures))
    return [str(known[name]) for name in missing if name in known]


def _read_when_defined(node: ast.AST) -> Iterator[str]:
    """The names that a statement reads as it runs: not those in the bodies of its functions."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id
    for field, value in ast.iter_fields(node):
        if not (field == "body" and isinstance(node, (ast.FunctionDef, ast.Lambda))):
            for child in value if isinstance(value, list) else [value]:
                yield from _read_when_defined(child) if isinstance(child, ast.AST) else ()


def _globals_of(answer: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The notebook's names that the answer is or uses, each with the namespace that has it."""
    with suppress(*PACKING_ERRORS):  # `PackedAnswer` reports that
        for function in carried(answer) if callable(answer) else ():
            yield top_name(function), function.__globals__
            for step in instructions(function.__code__):
                if step.opname == "LOAD_GLOBAL":
                    yield step.argval, function.__globals__


class InKernel:
    """The demonstrations' variables in this kernel, found from the cells that it has run."""

    def __init__(self, lesson: str) -> None:
        path = lessons.shipped().get(lesson)
        cells = json.loads(path.read_bytes())["cells"] if path else []
        # The saved notebook has any demonstration that an instructor added or the learner edited.
        saved = kernel.saved_notebook()
        given = {*lessons.given_cells(saved), *(cell["id"] for cell in cells)}
        cells = [cell for cell in saved["cells"] if cell.get("id") in given] + cells
        self._demonstrations = _demonstrations(cells)
        shell = get_ipython()
        self._history = list(shell.history_manager.input_hist_raw) if shell else []
        own = (markup.source(c) for c in cells if markup.is_setup(c) or markup.is_answer(c))
        defined = {name for source in own for node in _statements(source) for name in _binds(node)}
        # Those that an answer has been found to use are added to these, or replace them.
        self.variables = {name: v for name, v in variables(cells).items() if name not in defined}

    def _origin(self, name: str) -> tuple[ast.stmt | None, Variable | None]:
        """The statement that last set `name`, and its description if a demonstration ran it."""
        for source in reversed(self._history):
            for node in reversed(_statements(source) if name in source else []):
                if name in _binds(node):
                    sections = (s for d, s in self._demonstrations.items() if resembles(d, source))
                    section = None if isinstance(node, DEFINITIONS) else next(sections, None)
                    return node, None if section is None else _variable(name, node, section)
        return None, None

    def needed_to_define(self, answer: Any) -> Variable | None:
        """A variable whose value is already in the answer, as in a default argument."""
        pending, seen = [name for name, _ in _globals_of(answer)], set[str]()
        while pending:
            node, variable = self._origin(pending.pop())
            for name in {*_read_when_defined(node)} - seen if node and not variable else ():
                if found := self._origin(name)[1]:
                    return found
                seen.add(name)
                pending.append(name)
        return None

    @contextmanager
    def hidden_from(self, answer: Any) -> Iterator[None]:
        """Inside, the demonstrations' variables that the answer uses are not defined."""
        hidden = []
        for name, namespace in list(_globals_of(answer)):
            if name in namespace and (variable := self._origin(name)[1]):
                self.variables[name] = variable
                hidden.append((namespace, name, namespace.pop(name)))
        try:
            yield
        finally:
            for namespace, name, value in hidden:
                namespace[name] = value
