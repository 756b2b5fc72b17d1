"""Pickle a notebook function that a library's decorator has wrapped.

The wrapper has the function's name, so it cannot be imported, and it holds library state that
cannot be pickled. So we pickle the inner function, and apply the decorator again on the rank.
"""

import sys
from collections.abc import Callable
from functools import lru_cache, partial
from importlib import import_module
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

from shardlab import torch_private

Reduced = tuple[Any, ...]  # as `__reduce__` returns it
_CACHED = type(lru_cache(len))
_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__")
_DEFAULTS = ("__defaults__", "__kwdefaults__")


def reduce(value: Any) -> Reduced | None:
    """Return a `__reduce__` tuple for a decorated function, or None for any other value."""
    if function := torch_private.scripted_from(value):
        return _compile_unless_refereed, (torch.jit.script, function)
    if not isinstance(value, (FunctionType, _CACHED)) or _is_importable(value):
        return None
    if compiled := torch_private.compiled_from(value):
        function, options = compiled
        return _compile_unless_refereed, (partial(torch.compile, **options), function)
    if isinstance(value, _CACHED):
        return _cached, (value.__wrapped__, value.cache_parameters())
    library = value.__globals__.get("__name__", "")
    if hasattr(value, "__wrapped__") and library.partition(".")[0] == "torch":
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        attributes = {name: getattr(value, name) for name in _ATTRIBUTES + _DEFAULTS}
        state = cells, attributes | vars(value)
        return _empty_wrapper, (value.__code__, library), state, None, None, _fill
    return None


def _is_importable(function: Any) -> bool:
    owner = None if function.__module__ == "__main__" else sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        owner = getattr(owner, name, None)
    return owner is function


def _compile_unless_refereed(compiler: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Compile the function, unless the referee needs to see each operator and line."""
    return function if torch_private.dispatch_mode_is_on() else compiler(function)


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)


def _empty_wrapper(code: CodeType, library: str) -> FunctionType:
    """Create a wrapper whose closure `_fill` sets later, since the closure may refer to it."""
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(import_module(library)), closure=cells)


def _fill(wrapper: FunctionType, state: tuple[list[Any], dict[str, Any]]) -> None:
    contents, attributes = state
    for cell, content in zip(wrapper.__closure__ or (), contents):
        cell.cell_contents = content
    for name, value in attributes.items():
        setattr(wrapper, name, value)
