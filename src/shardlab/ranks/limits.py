"""Limits on a run's time, memory and number of processes."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

from shardlab.errors import InputError
from shardlab.ranks.fork_client import ForkServer


class ResourceLimit(NamedTuple):
    """An exceeded limit on something other than time."""

    name: str


# The supervisor calls this several times per second. It returns None while the run may continue,
# and otherwise the name of the exceeded time limit, or a `ResourceLimit`.
Limit = Callable[[], str | ResourceLimit | None]


def wall_clock(seconds: float | None) -> Limit:
    if seconds is not None and not seconds > 0:
        raise InputError(f"A time limit is a number of seconds above 0, not {seconds}.")
    start: float | None = None

    def exceeded() -> str | None:
        nonlocal start
        start = start or time.monotonic()  # at the first call, so a cold start is not counted
        if seconds is not None and time.monotonic() - start > seconds:
            return f"the time limit of {seconds:g} s"
        return None

    return exceeded


class Budget:
    """Limits whose outcome does not depend on how busy the machine is.

    A run is charged for its CPU time, and for the time in which all its threads were asleep. Time
    spent waiting for a free core is not charged.
    """

    PERIOD = 0.2

    def __init__(
        self, fork_server: ForkServer, seconds: float, memory: int, processes: int
    ) -> None:
        self.fork_server = fork_server
        self.seconds, self.memory, self.processes = seconds, memory, processes
        self._cpu_seconds: dict[int, float] = {}
        self._idle = 0.0
        self._last_check = time.monotonic()

    def __call__(self) -> str | ResourceLimit | None:
        if time.monotonic() - self._last_check < self.PERIOD:
            return None
        self._last_check = time.monotonic()
        before, memory, busy = sum(self._cpu_seconds.values()), 0, False
        processes = self.fork_server.descendants()
        if len(processes) > self.processes:
            return ResourceLimit(f"the limit of {self.processes} processes")
        for process in processes:
            with suppress(psutil.Error), process.oneshot():
                self._cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
                memory += process.memory_info().rss
                busy |= process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        used = sum(self._cpu_seconds.values())
        if not busy and used - before < self.PERIOD / 2:
            self._idle += self.PERIOD
        if memory > self.memory:
            return ResourceLimit(f"the memory limit of {self.memory / 2**30:g} GiB")
        return f"the time limit of {self.seconds:g} s" if used + self._idle > self.seconds else None
