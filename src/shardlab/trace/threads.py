"""Find the threads of a rank that could still unblock its main thread."""

import sys
import threading
import time
import traceback
from types import FrameType
from typing import NamedTuple

from shardlab.trace import lines
from shardlab.trace.record import Line

WAKE_UP_SECONDS = 0.1  # for a thread to start on work that it has just been given


class BusyThread(NamedTuple):
    name: str
    lines: list[Line]
    communicates: bool  # it has communicated before, or is inside torch.distributed


def busy(communicating_threads: set[str]) -> list[BusyThread]:
    """Return the threads that run the user's code or torch.distributed. No others communicate."""
    if not _other_threads():
        return []
    found = _find_busy(communicating_threads)
    if not found:
        time.sleep(WAKE_UP_SECONDS)
    return found or _find_busy(communicating_threads)


def _other_threads() -> dict[str, FrameType]:
    frames = sys._current_frames()
    return {
        thread.name: frames[thread.ident]
        for thread in threading.enumerate()
        if thread.ident in frames
        and thread is not threading.main_thread()
        and not thread.name.startswith("shardlab ")
    }


def _find_busy(communicating_threads: set[str]) -> list[BusyThread]:
    found = []
    for name, top in _other_threads().items():
        modules = [lines.module_of(frame) for frame, _ in traceback.walk_stack(top)]
        in_torch = any(module.startswith("torch.distributed.") for module in modules)
        is_asleep = modules[0] == "threading" and top.f_locals.get("timeout", 0) is None
        # On a GPU, autograd's threads work for the main thread, which is known to be blocked.
        is_main = name.startswith("Dummy-") and name not in communicating_threads
        stack = lines.stack(top)
        if (in_torch or stack) and not is_asleep and not is_main:
            found.append(BusyThread(name, stack, in_torch or name in communicating_threads))
    return found
