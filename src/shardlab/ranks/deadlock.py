"""Confirm a deadlock of the ranks' main threads, by checking that no other thread can break it."""

import time

from shardlab.ranks import error_messages
from shardlab.ranks.listener import Listener
from shardlab.trace.threads import BusyThread

THREAD_TIMEOUT = 10.0  # seconds to wait for a busy thread that has never communicated


class DeadlockDetector:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._suspect("")

    def _suspect(self, diagnosis: str) -> None:
        self._diagnosis, self._since, self._next_check = diagnosis, time.monotonic(), 0.0
        self.note = ""  # to append to the diagnosis: the busy threads that we stopped waiting for

    def is_deadlocked(self) -> bool:
        referee = self._listener.referee
        diagnosis = referee.deadlock() or ""
        if diagnosis != self._diagnosis:
            self._suspect(diagnosis)
        if not diagnosis or time.monotonic() < self._next_check:
            return False
        busy = self._busy_threads_of_stuck_ranks()
        referee.advance()
        if not referee.deadlock():
            self._suspect("")
            return False
        if busy:
            self._next_check = time.monotonic() + 0.5
            has_time = time.monotonic() < self._since + THREAD_TIMEOUT
            if has_time or any(thread.communicates for _, thread in busy):
                return False
            self.note = error_messages.silent_threads(busy, THREAD_TIMEOUT)
        return True

    def _busy_threads_of_stuck_ranks(self) -> list[tuple[int, BusyThread]]:
        listener, referee = self._listener, self._listener.referee
        stuck = [listener.ranks[index] for index in referee.matching.stuck()]
        for rank in stuck:
            rank.busy_threads = None
        listener.broadcast("threads")
        listener.poll_until(lambda: all(rank.busy_threads is not None for rank in stuck), 0.5)
        return [
            (rank.number, thread)
            for rank in stuck
            for thread in rank.busy_threads or ()
            if thread.name not in referee.blocked_threads(rank.number)
        ]
