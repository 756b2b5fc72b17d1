"""Detecting, in a live notebook, an answer that uses a value made earlier by forbidden code.

The grader of a class runs the cells with the forbidden functions disabled. In a notebook the cells
have already run, so we read their source instead, and give the message that the grader would give.
"""

import ast
import linecache
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

from shardgrade.criteria import Check
from shardgrade.forbidden import CHECKS, within
from shardlab.notebook.statements import valid_statements
from shardlab.ranks.packing import current_shell, instructions, pickled_functions


def _called(statement: ast.stmt, scope: dict[str, Any]) -> Iterator[str]:
    """Yield the qualified name of each function that the statement calls by name."""
    for call in ast.walk(statement):
        if isinstance(call, ast.Call):
            first, *rest = ast.unparse(call.func).split(".")
            with suppress(KeyError, AttributeError):
                function = reduce(getattr, rest, scope[first])
                yield f"{function.__module__}.{function.__qualname__}"


def forbidden_source(answer: Any, exercise: Check) -> str | None:
    """Name the forbidden function, if any, that computed a global variable of the answer."""
    shell = current_shell()
    history = shell.history_manager.input_hist_parsed if shell else []
    for function in pickled_functions(answer):
        scope, steps = function.__globals__, instructions(function.__code__)
        names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & scope.keys()
        names = {name for name in names if isinstance(scope[name], (dict, list, tuple))}
        own_cell = "".join(linecache.getlines(function.__code__.co_filename))
        cells = [own_cell, *history] if names else []
        for statement in reversed([s for cell in cells for s in valid_statements(cell)]):
            if statement.is_definition or not statement.binds & names:
                continue
            names -= statement.binds
            for name in _called(statement.node, scope):
                if within(name, [*exercise.forbid, CHECKS]) and not within(name, exercise.allow):
                    return name
    return None
