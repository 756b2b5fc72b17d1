"""Models on the `meta` device, whose parameters have shapes and take no memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


class _SkipInit(TorchFunctionMode):
    """Skips `nn.init` functions, which on `meta` do nothing but take two seconds to import."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == nn.init.__name__:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


@contextmanager
def on_meta() -> Iterator[None]:
    """The parameters of a model that is built in this context have shapes but take no memory."""
    with torch.device("meta"), _SkipInit():
        yield
