"""Stopping an answer from calling the solution in torch, in shardlab or in the check.

We replace the code object of each forbidden function, so it raises however it was imported. Its
file may not be executed again, because a reload would restore the function.
"""

import importlib
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

CHECKS = "shardgrade.exercises"
_ANY_NAME = "<name>"


class Forbidden(BaseException):
    """Raised by a forbidden function. It is not an `Exception`, so the answer does not catch it."""


def refusal(name: str) -> str:
    return f"{name} does this exercise's work for you. Write that part yourself."


def refuse(name: str) -> NoReturn:
    raise Forbidden(refusal(name))


@cache  # every rank of every check disables hundreds of functions, and compiling is slow
def _refusing_code(free_variables: int) -> CodeType:
    cells = "".join(f"v{i}, " for i in range(free_variables))
    call = f"__import__('sys').modules[{__name__!r}].refuse({_ANY_NAME!r})"
    source = f"lambda {cells}: lambda *args, **kwargs: (({cells}), {call})"
    outer = compile(source, __file__, "eval").co_consts[0]
    return next(constant for constant in outer.co_consts if inspect.iscode(constant))


def _disable(function: FunctionType, name: str) -> None:
    # The new code must close over as many variables as the old.
    code = _refusing_code(len(function.__code__.co_freevars))
    constants = tuple(name if constant == _ANY_NAME else constant for constant in code.co_consts)
    function.__code__ = code.replace(co_consts=constants)


def _functions(value: Any) -> Iterator[FunctionType]:
    """Yield `value` if it is a function, or its methods if it is a class."""
    members = vars(value).values() if isinstance(value, type) else [value]
    for member in members:
        if callable(member) or isinstance(member, classmethod):
            function = inspect.unwrap(member) if hasattr(member, "__wrapped__") else member
            if isinstance(function, FunctionType):
                yield function


def within(name: str, prefixes: Sequence[str]) -> bool:
    return any(name == prefix or name.startswith(prefix + ".") for prefix in prefixes)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _names(constant)


def used_by(drivers: Iterable[Any]) -> set[FunctionType]:
    """Return the checks' functions that these drivers need on a rank. All others get disabled."""
    found: set[FunctionType] = set()
    waiting = list(drivers)
    while waiting:
        for function in set(_functions(waiting.pop())) - found:
            found.add(function)
            scope = function.__globals__
            named = [scope[name] for name in _names(function.__code__) if name in scope]
            modules = CHECKS, function.__module__
            waiting += [v for v in named if within(getattr(v, "__module__", None) or "", modules)]
    return found


class _Disabler:
    def __init__(self, forbid: Sequence[str], allow: Sequence[str], exempt: Collection[Any]):
        self.forbid, self.allow, self.exempt = tuple(forbid), allow, exempt
        self.seen: set[str] = set()
        self.disabled_files: dict[str, str] = {}  # file: one forbidden name in it
        self.importing = 0  # the depth of imports under way

    def disable_in_new_modules(self) -> None:
        new = sys.modules.keys() - self.seen
        self.seen.update(new)
        for name in self.forbid:
            owner, _, attribute = name.rpartition(".")
            if owner in new:
                self._disable_member(sys.modules[owner], attribute, name)
        for name in new:
            if name.startswith(self.forbid) and within(name, self.forbid):
                module = sys.modules[name]
                for attribute, value in list(vars(module).items()):
                    file = getattr(module, "__file__", None)
                    self._disable_all(value, file, f"{name}.{attribute}")

    def _disable_member(self, module: ModuleType, attribute: str, name: str) -> None:
        value = vars(module).get(attribute)
        if inspect.isbuiltin(value):
            for owner in module, sys.modules.get(value.__module__, module):
                setattr(owner, attribute, lambda *args, **kwargs: refuse(name))
        elif callable(value):
            self._disable_all(value, inspect.getfile(inspect.unwrap(value)), name)

    def _disable_all(self, value: Any, file: str | None, name: str) -> None:
        """Disable the function, or the methods of the class, if they were defined in `file`."""
        for function in list(_functions(value)):
            is_its_own = function.__code__.co_filename == file
            if is_its_own and function not in self.exempt and not within(name, self.allow):
                self.disabled_files.setdefault(function.__code__.co_filename, name)
                _disable(function, name)

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Let only an import execute a forbidden file: no reload, and no `runpy`."""
        if event != "exec":
            return
        file = getattr(args[0], "co_filename", "")
        if file in self.disabled_files:
            refuse(self.disabled_files[file])
        dotted = file.removesuffix(".py").replace("/", ".") + "."
        if not self.importing and not any(f".{name}." in dotted for name in self.allow):
            for name in self.forbid:
                if f".{name}." in dotted:
                    refuse(name)


def disable(forbid: Sequence[str], allow: Sequence[str], exempt: Collection[Any] = ()) -> None:
    """Disable the named modules, classes and functions, including those that are imported later.

    The checks' own functions are disabled too, except for those in `exempt`.
    """
    disabler = _Disabler([*forbid, CHECKS], allow, exempt)
    bootstrap: Any = importlib._bootstrap
    find_and_load = bootstrap._find_and_load

    def load(*args: Any) -> Any:
        disabler.importing += 1
        try:
            return find_and_load(*args)
        finally:
            # Only after the outermost import: a module may use its own functions as it loads.
            if disabler.importing == 1 and len(sys.modules) != len(disabler.seen):
                disabler.disable_in_new_modules()
            disabler.importing -= 1

    disabler.disable_in_new_modules()
    bootstrap._find_and_load = load
    sys.addaudithook(disabler.audit)
