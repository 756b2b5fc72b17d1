"""A dispatch mode that measures a rank's memory, and checks which buffers its operators use.

A dispatch mode adds microseconds to each operator, and makes it appear twice in a profile. So the
mode is on only while memory is measured, or while there are buffers or gathers to check.
"""

import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from shardlab.torch_private import (
    DispatchMode,
    WithoutTopMode,
    dispatch_modes,
    in_backward,
    never_compile,
    operator_kernel,
    operator_name,
)
from shardlab.trace import patching
from shardlab.trace.buffers import Buffers, used_arguments
from shardlab.trace.detached_gathers import DetachedGathers
from shardlab.trace.memory import MemoryMeter
from shardlab.trace.rank_state import RecorderOptions


class Inspector(DispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        options: RecorderOptions,
        memory: MemoryMeter,
        buffers: Buffers,
        gathers: DetachedGathers,
    ) -> None:
        super().__init__()
        self.options, self.memory, self.buffers, self.gathers = options, memory, buffers, gathers
        self.is_on = False
        self._operators: dict[int, tuple[Callable[..., Any], bool, Any]] = {}  # by their ids

    def ignore_compile_internals(self) -> bool:  # type: ignore[override]
        """While memory is measured, torch.compile is off, so that we see every operator."""
        return not self.options.memory

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # let DTensor unwrap itself; we see what it does underneath
        kernel, computes, _ = self._operators.get(id(func)) or self._classify(func)
        if not computes:
            return kernel(*args, **kwargs) if kwargs else kernel(*args)
        if self.buffers.claims:
            for tensor, writing in used_arguments(func, args, kwargs or {}):
                self.buffers.check(tensor, writing)
        result = kernel(*args, **kwargs) if kwargs else kernel(*args)
        if self.gathers.tainted:
            self.gathers.follow(func, args, kwargs or {}, result)
        if self.options.memory:
            for out in result if isinstance(result, (tuple, list)) else (result,):
                if type(out) is Tensor and not out.is_meta and out.layout is torch.strided:
                    self.memory.see(out.untyped_storage())
        return result

    def _classify(self, operator: Any) -> tuple[Callable[..., Any], bool, Any]:
        if operator.namespace == "higher_order":
            known = operator, False, operator
        else:
            # `lift_fresh` calls itself a view, but it is how `torch.tensor` brings in new memory.
            is_view = operator.is_view and operator_name(operator) != "lift_fresh"
            computes = not is_view and operator.namespace != "c10d"
            known = operator_kernel(operator), computes, operator
        self._operators[id(operator)] = known
        return known

    def paused(self) -> AbstractContextManager:
        """Turn the mode off inside a `with` block, unless other dispatch modes are active."""
        is_alone = self.is_on and dispatch_modes() == [self]
        return WithoutTopMode() if is_alone else nullcontext()

    def set_enabled(self, on: bool) -> None:
        if on != self.is_on:
            self.is_on = on
            self.__enter__() if on else self.__exit__(None, None, None)

    def update_enabled(self) -> None:
        """Turn the mode on or off as needed. If that is not safe now, a later call does it."""
        needed = self.options.memory or bool(self.buffers.claims or self.gathers.tainted)
        if patching.profiling and self.options.warnings_on:
            needed = False
        if needed != self.is_on and dispatch_modes() == [self] * self.is_on and _can_change_modes():
            self.set_enabled(needed)


def _can_change_modes() -> bool:
    """Return False where torch would later restore the dispatcher's previous state."""
    if threading.current_thread() is not threading.main_thread():
        return False
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    return not (in_backward() or torch.is_inference_mode_enabled() or "__torch_dispatch__" in names)


never_compile(Inspector.__torch_dispatch__.__code__)
