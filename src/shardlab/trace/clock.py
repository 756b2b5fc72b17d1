"""Timestamps for a rank's events: host time on gloo, and GPU time on NCCL.

On a GPU the host only queues work, and `wait()` only orders one stream after another. So a
timestamp there is a CUDA event, and the rank reports it only once the GPU has reached it.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

Moment = float | torch.cuda.Event
_NEW_ORIGIN_AFTER = 10.0  # seconds: `elapsed_time` is a float32, and loses digits as it grows


def on_gpu() -> bool:
    return torch.cuda.is_initialized() and dist.is_initialized() and "nccl" in dist.get_backend()


class Clock:
    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self._pending: deque[tuple[Any, ...]] = deque()
        # One instant, as a CUDA event and as host time.
        self._origin: tuple[torch.cuda.Event, float]
        self._device: torch.device | None = None  # set when the first GPU timestamp is requested
        self.capturing = False
        self._lock = threading.RLock()

    def now(self) -> Moment:
        """Return a GPU timestamp if the default group uses NCCL, and otherwise the host time."""
        if not on_gpu():
            return time.monotonic()
        return self.on_stream(torch.device("cuda", torch.cuda.current_device()))

    def on_stream(self, device: torch.device) -> Moment:
        """Return a timestamp for when the GPU will finish the work on its current stream."""
        if self.capturing:
            return time.monotonic()
        if self._device is None:
            self._device = device
            event = self._recorded()
            event.synchronize()  # the only time that the clock makes the host wait
            self._origin = event, time.monotonic()
        return self._recorded()

    def _recorded(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def set_capturing(self, capturing: bool) -> None:
        """Stop querying events during a CUDA graph capture, which any query would break."""
        with self._lock:
            self.capturing = capturing

    def emit(self, *event: Any) -> None:
        """Send an event once the GPU has reached its timestamps, converted to host seconds."""
        if self._device is None or not any(isinstance(f, torch.cuda.Event) for f in event):
            return self._send(*event)
        self._pending.append(event)
        self.flush()

    def flush(self) -> None:
        """Send the events that the GPU has reached. It never blocks, so a hung run has a trace."""
        pending = self._pending
        with self._lock:
            while pending and not self.capturing and all(map(_has_completed, pending[0])):
                self._send(*map(self._as_seconds, pending.popleft()))

    def _as_seconds(self, field: Any) -> Any:
        if not isinstance(field, torch.cuda.Event):
            return field
        origin, seconds = self._origin
        elapsed = origin.elapsed_time(field) / 1e3
        if elapsed > _NEW_ORIGIN_AFTER:
            self._origin = field, seconds + elapsed
        return seconds + elapsed


def _has_completed(field: Any) -> bool:
    return not isinstance(field, torch.cuda.Event) or field.query()
