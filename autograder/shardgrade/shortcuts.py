"""Finding, in a live notebook, a value that forbidden code made before the answer was checked.

A class's grader runs the cells with that code rigged. Here they have run already, so their text
is read instead, and the learner hears now what the grader would say.
"""

import ast
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

from shardgrade.criteria import Check
from shardgrade.tripwires import CHECKS, within
from shardlab.notebook.statements import DEFINITIONS, binds_and_reads
from shardlab.ranks.packing import carried, instructions


def _statements(cells: list[str]) -> Iterator[ast.stmt]:
    """The cells' statements, the latest first."""
    for cell in reversed(cells):
        with suppress(SyntaxError, ValueError, RecursionError):
            yield from reversed(ast.parse(cell).body)


def _called(statement: ast.stmt, scope: dict[str, Any]) -> Iterator[str]:
    """The full names of the functions that it calls by name."""
    for call in ast.walk(statement):
        if isinstance(call, ast.Call):
            first, *rest = ast.unparse(call.func).split(".")
            with suppress(KeyError, AttributeError):
                function = reduce(getattr, rest, scope[first])
                yield f"{function.__module__}.{function.__qualname__}"


def forbidden_source(answer: Any, exercise: Check) -> str | None:
    """The forbidden function that last gave a value to one of the answer's global variables."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    history = shell.history_manager.input_hist_parsed if shell else []
    for function in carried(answer):
        scope, steps = function.__globals__, instructions(function.__code__)
        names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & scope.keys()
        names = {name for name in names if isinstance(scope[name], (dict, list, tuple))}
        own_cell = "".join(linecache.getlines(function.__code__.co_filename))
        for statement in _statements([own_cell, *history]) if names else ():
            if isinstance(statement, DEFINITIONS):
                continue
            if not (bound := binds_and_reads(statement, "cell")[0] & names):
                continue
            names -= bound
            for name in _called(statement, scope):
                if within(name, [*exercise.forbid, CHECKS]) and not within(name, exercise.allow):
                    return name
    return None
