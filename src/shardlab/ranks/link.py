"""A rank's connection to its launcher: events go out, and a few orders come in."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

from shardlab.ranks import wire
from shardlab.ranks.request import Mode
from shardlab.trace import hooks, lines, threads
from shardlab.trace.recorder import Duties, Recorder

# A call is sent at once, since it may crash the rank. These go with the next one, or soon.
_CAN_WAIT = {"wait", "done", "began", "reached"}
DELAY = 0.02  # seconds


class Link:
    """The connection to the launcher. If it closes, the launcher has died, and the rank exits."""

    def __init__(self, folder: str) -> None:
        self.recording = True
        self.recorder: Recorder | None = None
        self.dismissed = threading.Event()
        self._socket = connect(folder, "events")
        self._lock = threading.RLock()
        self._unsent: list[bytes] = []
        self._is_due = threading.Event()
        self._frames = wire.frames(self._socket)
        (mode, self.sys_path), self.packed = next(self._frames)
        self.mode = Mode[mode]
        threading.Thread(target=self._listen, name="shardlab link", daemon=True).start()
        threading.Thread(target=self._flush_soon, name="shardlab post", daemon=True).start()
        os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        """In a rank's own child, such as a data loader's worker."""
        self.recording = False
        self._socket.close()

    def start_recorder(self) -> Recorder:
        mode = self.mode
        duties = Duties(
            memory=mode.tracks_memory, advice=not mode.is_untrusted, strict=mode is not Mode.SCRIPT
        )
        self.recorder = Recorder(self.record, duties)
        hooks.install(self.recorder)
        return self.recorder

    def report(self, error: BaseException) -> None:
        """Tell the launcher, and wait to be dismissed."""
        frames = list(lines.shown(traceback.walk_tb(error.__traceback__)))
        text = "".join(traceback.format_exception_only(error)).strip()
        details = "".join(traceback.format_exception(error))
        name = f"{type(error).__module__}.{type(error).__qualname__}"
        self.send("error", name, text[:4000], frames[-6:], details[-20_000:])
        self.dismissed.wait()

    def send(self, *event: Any, payload: bytes = b"") -> None:
        with self._lock:
            head = wire.head(event, payload)
            self._unsent.append(head)
            self._flush()
            if payload:
                self._socket.sendall(payload)

    def _flush(self) -> None:
        frames, self._unsent = self._unsent, []
        self._socket.sendall(b"".join(frames))

    def record(self, *event: Any) -> None:
        if not self.recording:
            return
        if event[0] not in _CAN_WAIT:
            return self.send(*event)
        frame = wire.head(event)
        with self._lock:
            self._unsent.append(frame)
        if not self._is_due.is_set():
            self._is_due.set()

    def _flush_soon(self) -> None:
        with suppress(OSError):
            while self._is_due.wait():
                time.sleep(DELAY)
                self._is_due.clear()
                with self._lock:
                    self._flush()

    def _listen(self) -> None:
        with suppress(OSError):
            for (order,), _ in self._frames:
                if order == "where":
                    frame = sys._current_frames()[threading.main_thread().ident or 0]
                    if self.recorder:
                        self.recorder.clock.flush()
                    self.send("where", lines.stack(frame))
                elif order == "threads":
                    talkers = self.recorder.talkers if self.recorder else set()
                    self.send("threads", threads.busy(talkers))
                elif order == "enough":
                    self.recording = False
                else:
                    return self.dismissed.set()
        os.kill(0 if os.getpgrp() == os.getpid() else os.getpid(), signal.SIGKILL)


def connect(folder: str, purpose: str) -> socket.socket:
    link = socket.socket(socket.AF_UNIX)
    link.connect(os.path.join(folder, "socket"))
    rank, is_one_node = (
        os.environ["RANK"],
        os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"],
    )
    place = rank if is_one_node else os.environ["LOCAL_RANK"]  # --virtual-local-rank makes that 0
    link.sendall(f"{purpose} {place} {rank}".encode().ljust(32))
    return link
