"""Record one rank's `Program` while its code runs, and count its GPU memory."""

import sys
from itertools import count
from typing import Any

from shardlab.emulator.program import (
    Kernels,
    MarkedSpan,
    Overflow,
    Program,
    RecordEvent,
    Step,
    Synchronize,
    WaitEvent,
)
from shardlab.hardware import Account
from shardlab.trace import lines
from shardlab.trace.rank_state import RecorderOptions

_MAX_STEP_SECONDS = 1e-3  # of merged kernels, and so between two samples of memory


class Memory:
    """The bytes of the GPU's live tensors."""

    def __init__(self, program: Program, usable: float) -> None:
        self._program, self._limit = program, usable
        self.live = 0
        self.peak = 0  # since the innermost open span began
        self.highest = 0  # since the recorder's last step

    def change(self, nbytes: int) -> None:
        self.live = live = self.live + nbytes
        if live > self.peak:
            self.peak = live
        if live > self.highest:
            self.highest = live
            if live > self._limit:  # keep running, to find out how much memory it needs in total
                self._program.overflow = Overflow(lines.stack(sys._getframe()), nbytes, live)
                self._limit = float("inf")


class ProgramRecorder:
    """It also takes the place of the referee's recorder, for `span` and `live_bytes`."""

    options = RecorderOptions()

    def __init__(self, rank: int, account: Account) -> None:
        self.program, self.account = Program(rank), account
        self.memory = Memory(self.program, account.cluster.usable_bytes)
        self.clock = self
        self.stream = 0
        self._launch = account.launch
        self._event_ids = count()
        self._written = 0  # the live bytes that the last step has
        self._launching = self._computing = self._on_idle_gpu = 0.0

    def kernel(self, seconds: float, launches: int = 1) -> None:
        """Add a kernel. It starts once the host has launched it and the previous one has ended."""
        self.program.kernels += launches
        self._launching = launched = self._launching + launches * self._launch
        self._computing += seconds
        self._on_idle_gpu = seconds + max(self._on_idle_gpu, launched)
        if self._on_idle_gpu > _MAX_STEP_SECONDS:
            self.flush()

    def add_host_time(self, seconds: float) -> None:
        """Add time in which the host launches no kernels."""
        self._launching += seconds
        self._on_idle_gpu = max(self._on_idle_gpu, self._launching)

    def flush(self) -> None:
        memory, program = self.memory, self.program
        if self._launching or not memory.live == memory.highest == self._written:
            times = self._launching, self._computing, self._on_idle_gpu
            program.steps.append(Kernels(self.stream, *times, memory.highest, memory.live))
            self._launching = self._computing = self._on_idle_gpu = 0.0
            program.peak_bytes = max(program.peak_bytes, memory.highest)
            memory.highest = self._written = memory.live

    def close(self) -> None:
        self.memory.live = self.memory.highest  # ignore what the function's return has freed
        self.flush()
        self.program.peak_bytes = self.peak_bytes

    def add(self, step: Step) -> None:
        self.flush()
        self.program.steps.append(step)

    def switch_to(self, stream: int) -> None:
        self.flush()
        self.stream = stream

    def now(self, stream: int | None = None) -> int:
        """Record an event on the stream, and return its number."""
        event = next(self._event_ids)
        self.add(RecordEvent(self.stream if stream is None else stream, event))
        return event

    def wait_for_event(self, stream: int, event: int) -> None:
        self.add(WaitEvent(stream, event))

    def synchronize(self, event: int | None = None) -> None:
        self.add(Synchronize(event))

    def emit(self, _kind: str, *span: Any) -> None:
        self.program.spans.append(MarkedSpan(*span))

    def note(self, text: str) -> None:
        """Add a note to the report, once, with the user's line that caused it."""
        if text not in self.program.notes:
            self.program.notes[text] = lines.current(sys._getframe())

    @property
    def peak_bytes(self) -> int:
        return max(self.program.peak_bytes, self.memory.highest)
