"""Run emulated ranks, each in a forked process, and at most one per core at a time."""

import errno
import gc
import os
import pickle
import shutil
import signal
import tempfile
import traceback
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

from shardlab.emulator import rank as emulated_rank
from shardlab.emulator import services
from shardlab.emulator.program import Program
from shardlab.emulator.rank import EmulationJob
from shardlab.ranks import error_messages
from shardlab.ranks.devices import usable_cores
from shardlab.ranks.outcome import Raised

_MAX_PROCESSES = 8
_MAX_OUTPUT_BYTES = 2**20
_DDP_TIMER_WARNING = b"Time stats are currently only collected for CPU and CUDA"


class _Running(NamedTuple):
    rank: int
    process: int
    output: IO[bytes]
    changes: Path


class Pool:
    def __init__(self, job: EmulationJob) -> None:
        self._job = job
        self.programs: dict[int, Program] = {}  # of the ranks that have ended
        # Each rank's point-to-point peers, as reported so far.
        self.peers: dict[int, list[int]] = {}
        self.known_integers: dict[Any, Any] = {}  # the `sent_integers` of all finished ranks
        self._running: dict[Any, _Running] = {}  # by their pipes
        self._max_running = min(usable_cores(), _MAX_PROCESSES)
        self._scratch = tempfile.TemporaryDirectory(prefix="shardlab-emulated-")
        self._folder = Path(self._scratch.name).resolve()
        self._changes: dict[int, Path] = {}  # what each rank that has ended wrote
        self._after_first: set[int] = set()  # the ranks that are to see what rank 0 wrote
        services.mirror_downloads(self._folder)

    def work_on(self, ranks: list[int]) -> bool:
        """Start more of `ranks`, and wait for a message. Return False once all have finished."""
        started = {*self.programs, *(each.rank for each in self._running.values())}
        if 0 not in self._changes:
            started |= self._after_first
        waiting = [rank for rank in ranks if rank not in started]
        for rank in waiting[: self._max_running - len(self._running)]:
            self._start(rank)
        if not self._running:
            return False
        for pipe in wait(list(self._running)):
            self._receive(pipe)
        return True

    def stop(self) -> None:
        while self._running:
            pipe, (_, process, output, _) = self._running.popitem()
            os.kill(process, signal.SIGKILL)
            os.waitpid(process, 0)
            pipe.close()
            output.close()

    def close(self) -> None:
        self.stop()
        self._scratch.cleanup()

    def _start(self, rank: int) -> None:
        (reader, writer), output = Pipe(duplex=False), tempfile.TemporaryFile()  # noqa: SIM115
        changes = Path(tempfile.mkdtemp(dir=self._folder))
        if rank in self._after_first:
            private = shutil.ignore_patterns("work[0-9]")  # the overlays' own
            shutil.copytree(self._changes[0], changes, True, private, os.link, dirs_exist_ok=True)
        process = os.fork()
        if process == 0:
            self._run_child(rank, writer, output, changes)
        writer.close()
        self._running[reader] = _Running(rank, process, output, changes)
        self.peers.setdefault(rank, [])

    def _run_child(self, rank: int, pipe: Connection, output: IO[bytes], changes: Path) -> NoReturn:
        """Run a rank. Send each new peer's number to the parent, and finally the `Program`."""
        reported = {rank}

        def report_peer(peer: int) -> None:
            if peer not in reported:
                reported.add(peer)
                pipe.send_bytes(pickle.dumps(peer))

        try:
            for stream in 1, 2:
                os.dup2(output.fileno(), stream)
            gc.freeze()
            program = emulated_rank.run(self._job, rank, self.known_integers, report_peer, changes)
            pipe.send_bytes(pickle.dumps(program))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)  # the parent reads the status only if no program was sent

    def _receive(self, pipe: Any) -> None:
        rank, process, output, changes = self._running[pipe]
        try:
            message = pickle.loads(pipe.recv_bytes())
        except EOFError:
            message = None
        if isinstance(message, int):
            if message not in self.peers[rank]:
                self.peers[rank].append(message)
            return
        del self._running[pipe]
        status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
        crash = Raised("crash", error_messages.crash(rank, status), ())
        program = message or Program(rank, error=crash)
        with pipe, output:
            output.seek(0)
            lines = output.read(_MAX_OUTPUT_BYTES).splitlines(keepends=True)
        program.output = b"".join(line for line in lines if _DDP_TIMER_WARNING not in line)
        self._changes[rank] = changes
        # Rank 0 often prepares a file, and the others read it after a barrier.
        lacks_a_file = program.error and os.strerror(errno.ENOENT) in program.error.text
        if lacks_a_file and rank not in (0, *self._after_first):
            self._after_first.add(rank)
            return
        self.programs[rank] = program
        self.known_integers |= program.sent_integers
