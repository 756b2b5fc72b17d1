"""Listening to the ranks of one run until all have returned, or one cause of failure is known."""

import os
import re
import selectors
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from shardlab.ranks import causes, wire
from shardlab.ranks.limits import Limit, ResourceLimit
from shardlab.ranks.link import DELAY
from shardlab.ranks.outcome import ErrorKind, Raised, RankError, Run
from shardlab.ranks.output import OnOutput, Output
from shardlab.ranks.request import LaunchRequest, Mode
from shardlab.ranks.starter import ForkServer
from shardlab.trace import diagnosis, referee
from shardlab.trace.record import Line
from shardlab.trace.referee import Referee
from shardlab.trace.threads import Busy

SETTLE = 0.25  # seconds that ranks still running get to reach the same fault, for a fuller report
MAX_RAW_BYTES = 256 * 2**20
THREAD_PATIENCE = 10.0  # seconds that a busy thread, silent so far, gets to break a deadlock
# Waking for each event would take a core from the ranks, so a stream of them is read in gulps.
_STREAM_AFTER, _GULP_SECONDS = 200, 0.04


@dataclass
class Rank:
    number: int  # its global rank, once it has connected
    reader: wire.Reader
    link: socket.socket | None = None
    result: bytes | None = None
    error: Raised | None = None
    details: str = ""
    lost: bool = False
    where: Line | None = None
    last_events: list[str] = field(default_factory=list)
    busy_threads: list[Busy] | None = None  # its answer, when it was last asked

    @property
    def ended(self) -> bool:
        return self.result is not None or self.error is not None or self.lost


@dataclass
class _Suspicion:
    """A deadlock of the ranks' main threads, which another thread might yet break."""

    text: str
    since: float = field(default_factory=time.monotonic)
    ask_at: float = 0.0
    note: str = ""


class Supervisor:
    def __init__(
        self, job: LaunchRequest, fork_server: ForkServer, folder: Path, on_output: OnOutput | None
    ) -> None:
        self.job, self.fork_server, self.folder = job, fork_server, folder
        limit = MAX_RAW_BYTES if job.mode.is_untrusted else float("inf")
        self.ranks = [Rank(number, wire.Reader(limit)) for number in range(job.ranks)]
        self.referee = Referee(
            job.ranks, judging=job.mode.has_referee, strict=job.mode is not Mode.SCRIPT
        )
        self.output = Output(on_output)
        self.notices: list[str] = []  # what the ranks want the user told
        self.heard = time.monotonic()  # when a rank last reported anything
        self._events = 0
        self._is_streaming = False
        self._deadlock = _Suspicion("")
        self._selector = selectors.DefaultSelector()
        self._log = os.open(folder / "log", os.O_RDONLY | os.O_CREAT, 0o600)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(folder / "socket"))
        listener.listen(2 * job.ranks)
        self._selector.register(listener, selectors.EVENT_READ, self._accept)
        self._selector.register(fork_server, selectors.EVENT_READ, lambda _: fork_server.listen())

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *error: object) -> None:
        self.output.flush()
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        self._selector.close()
        os.close(self._log)

    def watch(self, limit: Limit) -> Run:
        """The run, with each result still in bytes. Raises `RankError` if it fails."""
        while not self._troubled():
            if all(rank.result is not None for rank in self.ranks):
                self._listen_until(lambda: not self._listen(0), SETTLE)  # read what they sent last
                return self._finished_run()
            if passed := limit():
                raise self._overrun(passed)
            if self._is_streaming:
                time.sleep(_GULP_SECONDS)
            self._is_streaming = False
            self._listen(0.05)
        self._listen_until(self._settled, SETTLE)
        self._listen_until(lambda: False, 1.5 * DELAY)  # for the ends of waits, in the trace
        self._listen_until(lambda: not self._listen(0), SETTLE)
        raise self._first_cause()

    def _finished_run(self) -> Run:
        judge = self.referee
        warnings = judge.warnings()
        if judge.trace_is_cut and self.job.mode is not Mode.SCRIPT:
            warnings.append(causes.trace_is_cut(referee.MAX_RECORDS))
        results, times = [rank.result for rank in self.ranks], judge.stopwatch.times()
        return Run(results, judge.trace(), warnings, judge.stopped, judge.trace_is_cut, times)

    def whereabouts(self) -> str:
        """Ask each rank for its line. The answer also says what calls are open, and whose."""
        for rank in self.ranks:
            rank.where = None
        self._tell("where")
        self._listen_until(lambda: all(rank.where or rank.ended for rank in self.ranks), 2)
        silent = Line("", "inside one long operation" if self.ranks[0].link else "not started")
        rows = []
        for rank in self.ranks:
            ended = Line("", "has failed" if rank.result is None else "has returned")
            rows.append((rank.number, ended if rank.ended else rank.where or silent))
        return diagnosis.table(rows) + diagnosis.awaited(self.referee.awaited(), len(self.ranks))

    def dismiss(self, seconds: float) -> None:
        """Let the ranks exit as a script would, and wait for what was started to end."""
        self._tell("dismissed")
        self._listen_until(lambda: bool(self.fork_server.exits), seconds)

    def _listen(self, seconds: float) -> bool:
        ready = self._selector.select(seconds)
        for key, _ in ready:
            key.data(key.fileobj)
        return bool(ready)

    def _listen_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self._listen(0.01)

    def _tell(self, order: str) -> None:
        for rank in self.ranks:
            if rank.link:
                with suppress(OSError):
                    wire.send(rank.link, [order])

    def _accept(self, listener: socket.socket) -> None:
        self._selector.register(listener.accept()[0], selectors.EVENT_READ, self._greet)

    def _greet(self, link: socket.socket) -> None:
        hello = re.fullmatch(rb"(events|output) (\d+) (\d+) *", link.recv(32))
        if not hello or int(hello[2]) >= len(self.ranks) or self.ranks[int(hello[2])].link:
            return self._hang_up(link)
        rank = self.ranks[int(hello[2])]
        rank.number = int(hello[3])
        if hello[1] == b"output":
            self._selector.modify(link, selectors.EVENT_READ, partial(self._read_output, rank))
            return
        rank.link = link
        self._selector.modify(link, selectors.EVENT_READ, partial(self._read_events, rank))
        packed = self.job.packed
        own = packed if isinstance(packed, bytes) else packed[int(hello[2])]
        with suppress(OSError):  # the rank has died, which the next read will show
            wire.send(link, [self.job.mode.name, list(map(str, sys.path))], own)

    def _hang_up(self, link: socket.socket) -> None:
        self._selector.unregister(link)
        link.close()

    def _receive(self, link: socket.socket) -> bytes:
        with suppress(ConnectionError):
            if data := link.recv(1 << 18):
                return data
        self._hang_up(link)
        return b""

    def _read_output(self, rank: Rank, link: socket.socket) -> None:
        self.output.feed(rank.number, self._receive(link))

    def _read_events(self, rank: Rank, link: socket.socket) -> None:
        data = self._receive(link)
        rank.lost = not data and not rank.ended
        had_stopped, self.heard = self.referee.stopped, time.monotonic()
        try:
            for event, payload in rank.reader.feed(data):
                self._events += 1
                self._is_streaming = self._events > _STREAM_AFTER and len(data) < 1 << 14
                self._handle(rank, event, payload)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            rank.error = Raised("", f"It sent what the launcher cannot take: {error}", ())
            self._hang_up(link)
        if self.referee.stopped and not had_stopped:
            self._tell("enough")

    def _handle(self, rank: Rank, event: list[Any], payload: bytes) -> None:
        match event:
            case ["where", line]:
                rank.where = Line.innermost(line)
            case ["threads", threads]:
                rank.busy_threads = [Busy(*thread) for thread in threads]
            case ["notice", text] if self.job.mode is Mode.SCRIPT:
                self.notices.append(text)
            case ["error", name, text, frames, details]:
                lines = tuple(Line(*map(str, frame)) for frame in frames)
                rank.error = Raised(str(name), str(text), lines)
                rank.details = str(details)
                # An exception drops the rank's unfinished handles as it unwinds. If nothing else
                # has happened since, they are its effect, and no fault to report.
                has_dropped = self.referee.faults.get(rank.number, [""])[0] == "dropped"
                only_unwound = set(rank.last_events) <= {"dropped", "span", "memory"}
                if has_dropped and only_unwound:
                    del self.referee.faults[rank.number]
            case _:
                if event == ["return"]:
                    rank.result = payload
                if self.job.mode.has_referee:
                    self.referee.see(rank.number, event)
                    if rank.number in self.referee.faults and len(rank.last_events) < 100:
                        rank.last_events.append(event[1] if event[0] == "fault" else event[0])

    def _troubled(self) -> bool:
        failed = any(rank.error or rank.lost for rank in self.ranks) or self.fork_server.exits
        judge = self.referee
        return bool(judge.mistake() or failed or judge.abandonment() or self._is_deadlocked())

    def _is_deadlocked(self) -> bool:
        text = self.referee.deadlock() or ""
        if text != self._deadlock.text:
            self._deadlock = _Suspicion(text)
        suspicion = self._deadlock
        if not text or time.monotonic() < suspicion.ask_at:
            return False
        busy = self._busy_threads()
        self.referee.advance()
        if not self.referee.deadlock():
            self._deadlock = _Suspicion("")
            return False
        if busy:
            suspicion.ask_at = time.monotonic() + 0.5
            is_patient = time.monotonic() < suspicion.since + THREAD_PATIENCE
            if is_patient or any(thread.is_talker for _, thread in busy):
                return False
            suspicion.note = causes.silent_threads(busy, THREAD_PATIENCE)
        return True

    def _busy_threads(self) -> list[tuple[int, Busy]]:
        """Of the ranks that are stuck."""
        stuck = [self.ranks[index] for index in self.referee.matching.stuck()]
        for rank in stuck:
            rank.busy_threads = None
        self._tell("threads")
        self._listen_until(lambda: all(rank.busy_threads is not None for rank in stuck), 0.5)
        return [
            (rank.number, thread)
            for rank in stuck
            for thread in rank.busy_threads or ()
            if thread.name not in self.referee.held_threads(rank.number)
        ]

    def _settled(self) -> bool:
        self.referee.advance()
        waits_for = self.referee.matching.waits_for
        return all(rank.ended or waits_for(index) for index, rank in enumerate(self.ranks))

    def _first_cause(self) -> RankError:
        # A rank that loses its connection to a peer is seldom the cause, so look for another.
        self._listen_until(self._has_a_cause, 2)
        if mistake := self.referee.mistake():
            return self._error("misuse", mistake)
        if any(rank.lost for rank in self.ranks) or self.fork_server.exits:
            return self._crash()
        errors = [rank.error for rank in self.ranks if rank.error]
        own = [error for error in errors if not causes.is_a_lost_peer(error.text)]
        if not own and (hang := self.referee.hang()):
            return self._error("hang", hang + self._deadlock.note)
        if not errors:
            return self._error("crash", "A rank failed.")
        raised = (own or errors)[0]
        alike = [rank.number for rank in self.ranks if rank.error == raised]
        text = causes.exception(alike, raised.text, raised.frames)
        if causes.is_a_time_out(raised.text):
            text += f"\nThe ranks were here:\n{self.whereabouts()}"
        return self._error("exception", text, raised)

    def _has_a_cause(self) -> bool:
        own = any(rank.error and not causes.is_a_lost_peer(rank.error.text) for rank in self.ranks)
        has_crashed = any(rank.lost for rank in self.ranks) or self.fork_server.exits
        return bool(own or has_crashed or self.referee.mistake() or self.referee.hang())

    def _crash(self) -> RankError:
        self._listen_until(lambda: bool(self.fork_server.exits), 0.5)
        log = os.pread(self._log, 1 << 16, 0).decode(errors="replace")
        lost = [index for index, rank in enumerate(self.ranks) if rank.lost]
        if not lost:
            return self._error("launcher", causes.never_started(log))
        first = next((index for index in self.fork_server.exits if index in lost), lost[0])
        index, code = causes.reported_by_torchrun(log) or (first, None)
        if (
            self.job.mode.creates_group
        ):  # the rank is the fork server's own child, so the fork server has its exit code
            code = self.fork_server.exits.get(index)
        text = causes.crash(self.ranks[index].number, code)
        if code == -signal.SIGABRT and self.referee.awaited():  # as NCCL's watchdog ends a rank
            text += diagnosis.awaited(self.referee.awaited(), len(self.ranks), with_lines=True)
        return self._error("killed" if code == -signal.SIGKILL else "crash", text)

    def _overrun(self, limit: str | ResourceLimit) -> RankError:
        if isinstance(limit, ResourceLimit):
            return self._error("resource limit", causes.overrun(limit.name, self.whereabouts()))
        return self._error("time limit", causes.overrun(limit, self.whereabouts()))

    def _error(self, kind: ErrorKind, text: str, raised: Raised | None = None) -> RankError:
        failed = sorted(self.ranks, key=lambda rank: rank.error != raised)
        details = next((rank.details for rank in failed if rank.details), "")
        text = "\n".join(filter(None, [text, self.referee.stopped]))
        return RankError(text, self.referee.trace(), details, kind=kind, raised=raised)
