"""Handling Ctrl-C. nbgrader catches it as a failed submission, and other threads never see it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pressed = threading.Event()


def check() -> None:
    """Call this before acting on the outcome of work that Ctrl-C may have cut short."""
    if _pressed.is_set():
        raise KeyboardInterrupt


def _note(*_: object) -> None:
    _pressed.set()
    check()


@contextmanager
def remembered() -> Iterator[None]:
    """Make Ctrl-C end this block with `KeyboardInterrupt`, even if nbgrader catches it."""
    if threading.current_thread() is not threading.main_thread():  # it gets no signals
        yield
        return
    before = signal.signal(signal.SIGINT, _note)
    try:
        yield
        check()
    finally:
        signal.signal(signal.SIGINT, before)
        _pressed.clear()
