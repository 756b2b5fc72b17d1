"""The launcher's end of the ranks' sockets.

Each rank opens two connections to one Unix socket: one for its events and one for its output.
The `Listener` sends the rank its job, passes its events to the referee, and tracks its state.
"""

import os
import re
import selectors
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from shardlab.ranks import wire
from shardlab.ranks.fork_client import ForkServer
from shardlab.ranks.outcome import Raised
from shardlab.ranks.output import OnOutput, Output
from shardlab.ranks.request import LaunchRequest, Mode
from shardlab.trace import diagnosis
from shardlab.trace.record import Line
from shardlab.trace.referee import Referee
from shardlab.trace.threads import BusyThread

OnMessage = Callable[[int, dict[str, Any]], object]  # gets a global rank and its `send_message`

MAX_UNTRUSTED_BYTES = 256 * 2**20  # in one frame
_STREAMING_AFTER_EVENTS = 200


@dataclass
class RankState:
    """What the launcher knows about one rank."""

    number: int  # its global rank, once it has connected
    reader: wire.Reader
    connection: socket.socket | None = None
    result: bytes | None = None
    error: Raised | None = None
    traceback: str = ""
    is_lost: bool = False  # its connection closed before it returned or raised
    events_since_fault: list[str] = field(default_factory=list)
    line: Line | None = None  # its last reply to the "where" command
    busy_threads: list[BusyThread] | None = None  # its last reply to the "threads" command

    @property
    def has_ended(self) -> bool:
        return self.result is not None or self.error is not None or self.is_lost


class Listener:
    """Serves the ranks of one run. It reads from them only while `poll` is running."""

    def __init__(
        self,
        request: LaunchRequest,
        fork_server: ForkServer,
        folder: Path,
        on_output: OnOutput | None = None,
        on_message: OnMessage | None = None,
    ) -> None:
        self.request, self.fork_server = request, fork_server
        self._output, self._on_message = Output(on_output), on_message
        # Opened before the ranks start, so that an untrusted rank cannot swap in another file.
        self._log = os.open(folder / "log", os.O_RDONLY | os.O_CREAT, 0o600)
        mode = request.mode
        limit = MAX_UNTRUSTED_BYTES if mode.is_untrusted else float("inf")
        self.ranks = [RankState(number, wire.Reader(limit)) for number in range(request.ranks)]
        self.referee = Referee(request.ranks, mode.has_referee, strict=mode is not Mode.SCRIPT)
        self.last_event_time = time.monotonic()
        self.is_streaming = False  # many small events are arriving
        self._event_count = 0
        self._selector = selectors.DefaultSelector()
        server = socket.socket(socket.AF_UNIX)
        server.bind(str(folder / "socket"))
        server.listen(2 * request.ranks)
        self._selector.register(server, selectors.EVENT_READ, self._accept)
        self._selector.register(fork_server, selectors.EVENT_READ, ForkServer.read_events)

    def close(self) -> None:
        self._output.flush()
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        self._selector.close()
        os.close(self._log)

    def read_log(self) -> str:
        """Return the start of what torchrun and crashed ranks have written to the run's log."""
        return os.pread(self._log, 1 << 16, 0).decode(errors="replace")

    def poll(self, seconds: float) -> bool:
        """Wait up to `seconds` for input, and handle it. Return whether there was any."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            key.data(key.fileobj)
        return bool(ready)

    def poll_until(self, condition: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self.poll(0.01)

    def broadcast(self, command: str) -> None:
        for rank in self.ranks:
            if rank.connection:
                with suppress(OSError):
                    wire.send(rank.connection, [command])

    def locate_ranks(self) -> str:
        """Ask each rank for its current line. Return a table of them, and the unmatched calls."""
        for rank in self.ranks:
            rank.line = None
        self.broadcast("where")
        self.poll_until(lambda: all(rank.line or rank.has_ended for rank in self.ranks), 2)
        has_started = self.ranks[0].connection is not None
        silent = Line("", "inside one long operation" if has_started else "not started")
        rows = []
        for rank in self.ranks:
            ended = Line("", "has failed" if rank.result is None else "has returned")
            rows.append((rank.number, ended if rank.has_ended else rank.line or silent))
        unmatched = self.referee.unmatched_calls()
        return diagnosis.table(rows) + diagnosis.describe_unmatched(unmatched, len(self.ranks))

    def _accept(self, server: socket.socket) -> None:
        self._selector.register(server.accept()[0], selectors.EVENT_READ, self._handshake)

    def _handshake(self, connection: socket.socket) -> None:
        """Read the connection's purpose, local rank and global rank, and reply with the job."""
        hello = re.fullmatch(rb"(events|output) (\d+) (\d+) *", connection.recv(32))
        if not hello or (index := int(hello[2])) >= len(self.ranks) or self.ranks[index].connection:
            return self._disconnect(connection)
        rank = self.ranks[index]
        rank.number = int(hello[3])
        read = self._read_output if hello[1] == b"output" else self._read_events
        self._selector.modify(connection, selectors.EVENT_READ, partial(read, rank))
        if hello[1] == b"events":
            rank.connection = connection
            packed = self.request.packed
            job = packed if isinstance(packed, bytes) else packed[index]
            with suppress(OSError):  # the rank has died, which the next read will show
                wire.send(connection, [self.request.mode.name, list(map(str, sys.path))], job)

    def _disconnect(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        connection.close()

    def _receive(self, connection: socket.socket) -> bytes:
        with suppress(ConnectionError):
            if data := connection.recv(1 << 18):
                return data
        self._disconnect(connection)
        return b""

    def _read_output(self, rank: RankState, connection: socket.socket) -> None:
        self._output.feed(rank.number, self._receive(connection))

    def _read_events(self, rank: RankState, connection: socket.socket) -> None:
        data = self._receive(connection)
        rank.is_lost = not data and not rank.has_ended
        had_stopped, self.last_event_time = self.referee.stopped, time.monotonic()
        messages = []
        try:
            for event, payload in rank.reader.feed(data):
                self._event_count += 1
                if event[0] == "message":
                    messages.append(event[1])
                else:
                    self._handle(rank, event, payload)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            rank.error = Raised("", f"It sent data that the launcher cannot read: {error}", ())
            self._disconnect(connection)
        self.is_streaming = self._event_count > _STREAMING_AFTER_EVENTS and 0 < len(data) < 1 << 14
        if self.referee.stopped and not had_stopped:
            self.broadcast("stop recording")
        if self._on_message:  # outside the `try`: an error in the callback is not the rank's fault
            for message in messages:
                self._on_message(rank.number, message)

    def _handle(self, rank: RankState, event: list[Any], payload: bytes) -> None:
        faults = self.referee.faults
        match event:
            case ["where", line]:
                rank.line = Line.innermost(line)
            case ["threads", threads]:
                rank.busy_threads = [BusyThread(*thread) for thread in threads]
            case ["error", name, text, frames, traceback]:
                lines = tuple(Line(*map(str, frame)) for frame in frames)
                rank.error = Raised(str(name), str(text), lines)
                rank.traceback = str(traceback)
                # An exception drops the rank's unfinished handles as it unwinds. If nothing else
                # has happened since, the exception is the cause, so do not report the handles.
                has_dropped = faults.get(rank.number, [""])[0] == "dropped"
                if has_dropped and set(rank.events_since_fault) <= {"dropped", "span", "memory"}:
                    del faults[rank.number]
            case _:
                if event == ["return"]:
                    rank.result = payload
                if self.request.mode.has_referee:
                    self.referee.handle(rank.number, event)
                    if rank.number in faults and len(rank.events_since_fault) < 100:
                        rank.events_since_fault.append(event[1 if event[0] == "fault" else 0])
