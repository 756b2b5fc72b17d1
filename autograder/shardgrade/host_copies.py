"""Counting data that an answer copies out of torch as part of its memory.

The referee measures only tensors, so a copy in a NumPy array, a list or a pickle would cost
nothing. We cannot see when such a copy is freed, so it counts from the moment that it is made.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from shardlab.torch_private import dispatch_mode_is_on
from shardlab.trace import lines, span
from shardlab.trace.recorder import count_as_live

FREE_BYTES = 256  # for losses, counts and flags
MARK = "data left torch"  # a span in the trace, so that a report can say why memory is high
_EXITS = ("numpy", "tolist", "item", "__float__", "__dlpack__", "__reduce_ex__")


def _is_the_answers() -> bool:
    """Whether the answer's own code is making this copy.

    When a driver copies, no line of the learner's is on the stack. When `print` or the referee
    copies, dispatch modes are off.
    """
    return dispatch_mode_is_on() and lines.current(sys._getframe()) != lines.UNKNOWN


def watch() -> None:
    """Patch the methods that copy data out of a tensor, so that they count the bytes."""
    total = 0

    def counted(method: Callable[..., Any], size: Callable[[Any], int]) -> Callable[..., Any]:
        @wraps(method)
        def leave(data: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal total
            if _is_the_answers():
                before, total = total, total + size(data)
                if before <= FREE_BYTES < total:
                    with span(MARK):
                        count_as_live(total)
                elif before > FREE_BYTES:
                    count_as_live(total - before)
            return method(data, *args, **kwargs)

        return leave

    for name in _EXITS:
        setattr(Tensor, name, counted(getattr(Tensor, name), lambda tensor: tensor.nbytes))
    storage: Any = torch.UntypedStorage
    storage.__getitem__ = counted(storage.__getitem__, lambda _: 1)  # as `bytes(storage)` reads it
