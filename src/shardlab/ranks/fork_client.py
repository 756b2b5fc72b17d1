"""The client of the fork server: start a server, send it requests, and keep it for reuse."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from shardlab.errors import in_one_line
from shardlab.ranks.outcome import RankError

_MAX_LINE = 1 << 16  # bytes

_idle: list["ForkServer"] = []
os.register_at_fork(after_in_child=_idle.clear)


def python_environment() -> dict[str, str]:
    """Return our environment, with a PYTHONPATH that finds shardlab in a checkout."""
    paths = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    import_root = Path(__file__).parents[2]
    if import_root.name not in ("site-packages", "dist-packages"):
        paths.insert(0, str(import_root))
    return {**os.environ, "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths))}


class ForkServer:
    def __init__(
        self,
        confine: Callable[[Path], Sequence[str]] = lambda home: (),
        pass_fds: Sequence[int] = (),
    ) -> None:
        """Start a fork server, whose children inherit the file descriptors `pass_fds`.

        `confine(home)` returns a command prefix, such as a sandbox, to start the server under.
        """
        short = len(tempfile.gettempdir()) < 60  # a socket's path has about 100 bytes
        self.home = Path(tempfile.mkdtemp(prefix="shardlab-", dir=None if short else "/tmp"))
        script = Path(__file__).with_name("fork_server.py")
        self.exits: dict[int, int] = {}  # exit codes, by the process's index in `start`
        self._text = b""
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._sandbox = confine(self.home)
        self._process = subprocess.Popen(
            [*self._sandbox, sys.executable, "-P", str(script), str(self.home)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            pass_fds=pass_fds,
            process_group=0,  # only the owner gets Ctrl-C, and it then cleans up
            env=python_environment() | {"OPENBLAS_NUM_THREADS": "1"},  # no threads before a fork
        )

    def fileno(self) -> int:
        assert self._process.stdout
        return self._process.stdout.fileno()

    def alive(self) -> bool:
        return self._process.poll() is None and self.home.exists()

    def descendants(self) -> list[psutil.Process]:
        """Return the processes that the server has started, without the server or its sandbox."""
        try:
            process = psutil.Process(self._process.pid)
            while self._sandbox and process.cmdline()[0] != sys.executable:
                process = process.children()[0]
            return process.children(recursive=True)
        except (psutil.Error, IndexError):
            return []

    def read_events(self) -> list[str]:
        """Wait for the server's next events, and return their names. Exit codes go to `exits`."""
        data = os.read(self.fileno(), _MAX_LINE)
        if not data:
            self._errors.seek(0)
            stderr = self._errors.read(4000).decode(errors="replace")
            text = f"The process that starts ranks has died. Run this again.\n{stderr}"
            raise RankError(text, kind="launcher")
        *lines, self._text = (self._text[-_MAX_LINE:] + data).split(b"\n")
        events = [json.loads(line) for line in lines if line.startswith(b'["')]
        self.exits |= {event[1]: event[2] for event in events if event[0] == "exit"}
        return [event[0] for event in events]

    def _request(self, request: Any, reply: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # the fork server has died, which `read_events` reports
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        try:
            while reply not in self.read_events():
                pass
        except BaseException:
            # The reply is still unread, so this fork server cannot take another request.
            self.close()
            raise

    def start(
        self,
        folder: Path,
        processes: list[dict[str, str]],
        environment: dict[str, str],
        command: Sequence[str] = (),
        preload: Sequence[str] = (),
    ) -> None:
        """Start one process per entry of `processes`, which holds its own environment variables.

        Each process executes `command`. Without a command, it becomes a forked rank.
        """
        (folder / "log").touch()
        self.exits = {}
        request = {"folder": str(folder), "cwd": os.getcwd(), "environment": environment}
        work = {"processes": processes, "command": list(command), "preload": list(preload)}
        self._request(request | work, "started")

    @contextmanager
    def run_folder(self) -> Iterator[Path]:
        """Create a private folder for one run. On exit, kill the run's processes and delete it."""
        folder = Path(tempfile.mkdtemp(prefix="", dir=self.home))
        try:
            yield folder
        finally:
            if self.alive():
                self._request("stop", "stopped")
            shutil.rmtree(folder, ignore_errors=True)

    def kill(self) -> None:
        """Kill the server from another thread. Its owner gets an error, and must still `close`."""
        self._process.kill()

    def close(self) -> None:
        for pipe in self._process.stdin, self._process.stdout, self._errors:
            with suppress(BrokenPipeError):
                assert pipe
                pipe.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self.home, ignore_errors=True)


@contextmanager
def warm_fork_server() -> Iterator[ForkServer]:
    """Borrow an idle fork server from an earlier run, or start a new one."""
    try:
        fork_server = _idle.pop()
    except IndexError:
        fork_server = ForkServer()
    if not fork_server.alive():
        fork_server.close()
        fork_server = ForkServer()
    try:
        yield fork_server
    except KeyboardInterrupt as stop:
        raise in_one_line(stop) from None
    finally:
        _idle.append(fork_server)
