"""Passing a microbatch's *context*, such as its `positions`, to the layers that take it.

A pipeline runs the layers of any model, and each layer may take different arguments.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import Tensor, nn


def call_with_context(layer: nn.Module, /, *inputs: Tensor, **context: Tensor | None) -> Tensor:
    """Call `layer(*inputs)`, with those keywords of `context` that its `forward` accepts."""
    given = {name: v for name, v in context.items() if v is not None and accepts(layer, name)}
    return layer(*inputs, **given)


def accepts(layer: nn.Module, name: str) -> bool:
    """Whether the layer's `forward` accepts an argument of that name."""
    names = _argument_names(getattr(layer.forward, "__func__", layer.forward))
    return names is None or name in names


@lru_cache(maxsize=256)
def _argument_names(forward: Callable[..., Any]) -> frozenset[str] | None:
    """None if it takes `**kwargs`."""
    arguments = inspect.signature(forward).parameters
    if any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values()):
        return None
    return frozenset(arguments)
