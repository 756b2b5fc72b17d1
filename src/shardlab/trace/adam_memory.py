"""Measure the temporary memory of Adam's update once, instead of at every step.

On a CPU the update runs nearly half of a step's operators. It frees everything that it allocates,
and its peak depends only on the parameters' shapes and on its options.
"""

from importlib import import_module
from typing import Any

from torch import Tensor

from shardlab.trace.patching import around
from shardlab.trace.recorder import Recorder


def install(recorder: Recorder) -> None:
    memory = recorder.memory
    scratch_bytes: dict[object, int] = {}

    @around(import_module("torch.optim.adam"), "adam", hide=False)
    def update(original: Any, params: list[Tensor], *args: Any, **options: Any) -> None:
        if not recorder.inspector.is_on or recorder.buffers.claims:
            return original(params, *args, **options)
        key = (
            *((type(param), param.shape, param.dtype, param.device) for param in params),
            *(name for name, value in options.items() if isinstance(value, Tensor) or value),
            options.get("foreach"),
        )
        if key in scratch_bytes:
            with recorder.inspector.paused():
                memory.change(scratch_bytes[key])
                original(params, *args, **options)
                memory.change(-scratch_bytes[key])
            return
        before, outer_peak, memory.peak = memory.live, memory.peak, memory.live
        try:
            original(params, *args, **options)
            scratch_bytes[key] = memory.peak - before
        finally:
            memory.peak = max(memory.peak, outer_peak)
