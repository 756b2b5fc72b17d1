"""Find stubs: the lines of an exercise that still raise the template's NotImplementedError."""

import ast
import linecache
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from shardlab.errors import PLACEHOLDER
from shardlab.ranks import packing


@dataclass(frozen=True)
class Stub:
    exercise: str
    function: str  # the exercise itself, or a method of it
    place: str  # "cell 7, line 4"
    has_learner_code: bool  # the learner has written the function, and left this line in it

    @property
    def advice(self) -> str:
        return f"{self.function} still has the stub's `raise`, at {self.place}: delete that line."


def find_stubs(value: Any) -> list[Stub]:
    """Return the stubs in `value` and in the functions that it uses."""
    stubs = []
    for function in packing.pickled_functions(value):
        cell = packing.cell_name(function.__code__.co_filename)
        for line in _stub_lines(function):
            place = f"{cell}, line {line}" if cell else f"line {line}"
            exercise = packing.top_level_name(function)
            stubs.append(Stub(exercise, function.__qualname__, place, _has_learner_code(function)))
    return list(dict.fromkeys(stubs))


def _stub_lines(function: FunctionType) -> list[int]:
    return [
        step.positions.lineno or 0
        for step in packing.instructions(function.__code__)
        if isinstance(step.argval, str) and step.argval == PLACEHOLDER and step.positions
    ]


def _has_learner_code(function: FunctionType) -> bool:
    code = function.__code__
    for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first_line == code.co_firstlineno:
                return not all(map(_may_be_template, node.body))
    return False


def _may_be_template(statement: ast.stmt) -> bool:
    """Whether it is a docstring, the stub, or a line that a template's `__init__` has."""
    match statement:
        case ast.Raise() | ast.Expr(ast.Constant()):
            return True
        case ast.Assign(value=ast.Name() | ast.Tuple() as value):  # self.stage = stage
            return all(isinstance(part, ast.Name) for part in getattr(value, "elts", ()))
    return ast.unparse(statement) == "super().__init__()"


def report_unfinished(value: Any) -> bool:
    """If `value` uses unfinished exercises, print their names and return True."""
    stubs = find_stubs(value)
    if names := list(dict.fromkeys(stub.exercise for stub in stubs)):
        exercises, them = ("exercises", "them") if len(names) > 1 else ("exercise", "it")
        print(f"Finish the {exercises} {', '.join(names)} first: this cell uses {them}.")
    for stub in stubs:
        if stub.has_learner_code:
            print(stub.advice)
    return bool(stubs)
