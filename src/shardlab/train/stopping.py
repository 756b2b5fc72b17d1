"""Turning Ctrl-C and SIGTERM into a request to save a checkpoint and stop, on every rank."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist


@contextmanager
def catching_signals(on_signal: Callable[[int], object]) -> Iterator[None]:
    """In this context, the first signal calls `on_signal`. A later Ctrl-C interrupts as usual."""
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:
            on_signal(number)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()  # only it gets signals
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def announce() -> None:
    with suppress(OSError):  # not `print`, which the signal may have interrupted
        os.write(2, b"\nSaving a checkpoint, then stopping. Press Ctrl-C to stop without saving.\n")


class StopSignal:
    """Lets the ranks agree on when to save and when to stop. A signal may reach only one of them.

    A launcher, whose ranks may be on other nodes, passes its signal on through `stop_file`.
    """

    def __init__(self, device: torch.device, stop_file: Path | None) -> None:
        self.signal = 0  # the one that this rank has received
        self._device = device
        self._stop_file = stop_file if os.environ.get("LOCAL_RANK", "0") == "0" else None

    def record(self, number: int) -> None:
        self.signal = number
        if self._stop_file is None and os.environ.get("LOCAL_RANK", "0") == "0":
            announce()

    def all_reduce(self, is_time_to_save: bool) -> tuple[torch.Tensor, ...]:
        """Return the signal that any rank has received, or 0, and whether any wants to save.

        They stay on the device, so that the step can read them without another wait for the GPU.
        """
        if self._stop_file and self._stop_file.exists():
            self.signal = self.signal or int(self._stop_file.read_text() or 0)
        requests = torch.tensor([self.signal, is_time_to_save], dtype=torch.float64, device="cpu")
        requests = requests.to(self._device, non_blocking=True)
        dist.all_reduce(requests, dist.ReduceOp.MAX)
        return requests.unbind()
