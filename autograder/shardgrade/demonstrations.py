"""Variables that a lesson's demonstrations leave in the kernel, and that no answer may use.

The grader of a class does not run the demonstrations. The check in a notebook must give the same
score, so it hides their variables from the answer. Both explain where a missing variable came from.
"""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from shardgrade import markup
from shardgrade.submission import resembles
from shardlab.notebook import kernel, lessons
from shardlab.notebook.statements import Statement, valid_statements
from shardlab.ranks.packing import (
    PACKING_ERRORS,
    current_shell,
    instructions,
    pickled_functions,
    top_level_name,
)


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


def _demonstrations(cells: Iterable[markup.Cell]) -> dict[str, str]:
    """Map the source of each demonstration cell to the heading above it."""
    found, section = {}, ""
    for cell in cells:
        if cell["cell_type"] == "markdown":
            section = [section, *re.findall(r"(?m)^#+ +(.+)", markup.source(cell))][-1]
        elif not (markup.is_setup(cell) or markup.is_answer(cell)):
            found[markup.source(cell)] = section
    return found


def variables(cells: Iterable[markup.Cell]) -> dict[str, Variable]:
    """Find the variables that demonstrations assign. Answers may use their imports and defs."""
    found: dict[str, Variable] = {}
    for source, section in _demonstrations(cells).items():
        for statement in valid_statements(source):
            for name in () if statement.is_definition else statement.binds:
                found.setdefault(name, Variable(name, statement.first_line, section))
    return found


def notes_on(failures: str, known: Mapping[str, Variable]) -> list[str]:
    """Explain each variable in `known` that the text of `failures` reports as undefined."""
    missing = dict.fromkeys(re.findall(r"name '(\w+)' is not defined", failures))
    return [str(known[name]) for name in missing if name in known]


def _read_when_defined(node: ast.AST) -> Iterator[str]:
    """Yield the names that a statement reads when it runs, which excludes its functions' bodies."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id
    for field, value in ast.iter_fields(node):
        if not (field == "body" and isinstance(node, (ast.FunctionDef, ast.Lambda))):
            for child in value if isinstance(value, list) else [value]:
                yield from _read_when_defined(child) if isinstance(child, ast.AST) else ()


def _globals_of(answer: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the answer's name and the global names that it uses, each with its namespace."""
    with suppress(*PACKING_ERRORS):  # `PackedAnswer` reports that
        for function in pickled_functions(answer) if callable(answer) else ():
            yield top_level_name(function), function.__globals__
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
        shell = current_shell()
        self._history = list(shell.history_manager.input_hist_raw) if shell else []
        own = (markup.source(c) for c in cells if markup.is_setup(c) or markup.is_answer(c))
        defined = {name for source in own for s in valid_statements(source) for name in s.binds}
        # `hidden_from` updates this with the variables that an answer turns out to use.
        self.variables = {name: v for name, v in variables(cells).items() if name not in defined}

    def _origin(self, name: str) -> tuple[Statement | None, Variable | None]:
        """Return the statement that last set `name`, and a `Variable` if a demonstration ran it."""
        for source in reversed(self._history):
            for statement in reversed(valid_statements(source) if name in source else ()):
                if name in statement.binds:
                    for text, section in self._demonstrations.items():
                        if not statement.is_definition and resembles(text, source):
                            return statement, Variable(name, statement.first_line, section)
                    return statement, None
        return None, None

    def needed_to_define(self, answer: Any) -> Variable | None:
        """Find a variable whose value is already part of the answer, as a default argument is."""
        pending, seen = [name for name, _ in _globals_of(answer)], set[str]()
        while pending:
            statement, variable = self._origin(pending.pop())
            if variable or not statement:
                continue
            for name in {*_read_when_defined(statement.node)} - seen:
                if found := self._origin(name)[1]:
                    return found
                seen.add(name)
                pending.append(name)
        return None

    @contextmanager
    def hidden_from(self, answer: Any) -> Iterator[None]:
        """Temporarily undefine the demonstrations' variables that the answer uses."""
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
