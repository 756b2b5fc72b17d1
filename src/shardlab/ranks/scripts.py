"""`shardlab run`: run a user's script under the real torchrun, with the referee on each rank.

The script inherits our terminal, so its input and output do not pass through the launcher.
"""

import argparse
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from shardlab.errors import InputError
from shardlab.ranks import error_messages, gpu_probe
from shardlab.ranks.devices import ON_LOOPBACK, DeviceRequest
from shardlab.ranks.elastic import PRIVATE_STORE, Flags, private_rendezvous
from shardlab.ranks.fork_client import ForkServer, python_environment
from shardlab.ranks.limits import ResourceLimit, wall_clock
from shardlab.ranks.listener import Listener
from shardlab.ranks.outcome import RankError, Run
from shardlab.ranks.request import LaunchRequest, Mode
from shardlab.ranks.supervisor import let_ranks_exit, supervise

STALL_SECONDS = 60.0  # when a rank has waited this long, print where the ranks are
SHUTDOWN_SECONDS = 30.0  # how long torchrun waits for its ranks after a signal
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def require_python(options: argparse.Namespace) -> None:
    if options.no_python:
        raise InputError(
            "--no-python starts a program that the referee cannot enter: name the Python "
            "script itself, or its module with -m."
        )
    if not options.module and not Path(options.training_script).is_file():
        raise InputError(f"{options.training_script} is not a file. For a module, add -m.")


@contextmanager
def _standard_streams() -> Iterator[list[int]]:
    """Yield copies of stdin, stdout and stderr, because the fork server has its own 0, 1 and 2."""
    copies = [os.dup(stream) for stream in (0, 1, 2)]
    try:
        yield copies
    finally:
        for copy in copies:
            os.close(copy)


class ScriptRun:
    """One run of a script. `options` come from torchrun's parser, and `notify` prints notices."""

    def __init__(
        self, options: argparse.Namespace, cpu: bool, timeout: float | None, notify: Callable
    ) -> None:
        self.options, self.notify = options, notify
        self.signal = 0  # the signal that ended the run, if any
        self.trace_is_cut = False
        self._limit = wall_clock(timeout)
        self._printed: set[str] = set()
        self._stall_reported_at = 0.0
        self.ranks = self._count_ranks()
        self.no_gpus = self._why_no_gpus(cpu)
        if options.max_restarts:
            notify(
                "--max-restarts is left out: the first failure ends the run, with its diagnosis."
            )

    def _count_ranks(self) -> int:
        require_python(self.options)
        nodes, per_node = self.options.nnodes, self.options.nproc_per_node
        flags = Flags.parse([f"--nnodes={nodes}", f"--nproc-per-node={per_node}"])
        return flags.ranks_here()

    def _why_no_gpus(self, cpu: bool) -> str:
        """Return why the ranks must run on the CPU, or "" if each can have a GPU."""
        if cpu or DeviceRequest.of().backend == "gloo":
            return "The GPUs are turned off" if cpu else "No GPU is visible"
        usable, problem = gpu_probe.probe()
        if len(usable) >= self.ranks:
            return ""
        if usable or problem:
            shortage = f"{self.ranks} ranks need a GPU each, and torch can use {len(usable)}"
            self.notify(f"{problem} {shortage}, so they run on the CPU.".strip())
        return "There are too few GPUs" if usable else "There is no GPU here"

    def _environment(self) -> dict[str, str]:
        # torchrun would set the number of threads too, but with a warning.
        threads = {"OMP_NUM_THREADS": "1"} if self.ranks > 1 else {}
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if self.no_gpus else {}
        return ON_LOOPBACK | threads | python_environment() | PRIVATE_STORE | hidden

    def _request(self) -> LaunchRequest:
        options = self.options
        port = options.master_port  # the rendezvous uses a file, but a script may read this
        job = {
            "argv": [options.training_script, *options.training_script_args],
            "is_module": options.module,
            "no_gpus": self.no_gpus,
            "environment": {"MASTER_PORT": str(port)} if port else {},
        }
        backend, packed = "gloo" if self.no_gpus else "nccl", json.dumps(job).encode()
        return LaunchRequest(packed, self.ranks, backend, Mode.SCRIPT)

    def _torchrun_options(self, folder: Path) -> dict[str, object]:
        options = self.options
        wants_logs = options.redirects != "0" or options.tee != "0"
        return (vars(options) | private_rendezvous(folder)) | {
            "nproc_per_node": str(self.ranks),
            "standalone": False,
            "max_restarts": 0,
            "log_dir": options.log_dir or (None if wants_logs else str(folder)),
            "no_python": True,
            "module": False,
            "run_path": False,
            "training_script": os.environ.get("PYTHON_EXEC", sys.executable),
            "training_script_args": ["-u", "-P", "-m", "shardlab.ranks.script_rank", str(folder)],
        }

    def run(self) -> Run:
        """Raises `RankError` if the script fails or hangs, or a signal ends it."""
        request = self._request()
        with (
            _standard_streams() as terminal,
            closing(ForkServer(pass_fds=terminal)) as fork_server,
            fork_server.run_folder() as folder,
            closing(Listener(request, fork_server, folder, None, self._on_message)) as listener,
            self._catching_signals(),
        ):
            agent = [sys.executable, "-P", str(Path(__file__).with_name("torchrun_agent.py"))]
            job = json.dumps([self._torchrun_options(folder), terminal])
            fork_server.start(folder, [{}], self._environment(), [*agent, job])
            try:
                run = supervise(listener, lambda: self._check_progress(listener))
            except RankError:
                self._print_new_warnings(listener.referee.warning_log.found.values())
                if self.signal:
                    self._forward_signal(listener)
                raise
            finally:
                self.trace_is_cut = listener.referee.trace_is_cut
            self._print_new_warnings(run.warnings)
            let_ranks_exit(listener, 10 * SHUTDOWN_SECONDS)
            log = (folder / "log").read_text(errors="replace")
            if failure := error_messages.reported_by_torchrun(log):
                text = f"{error_messages.crash(*failure)} That was after the script's last line."
                raise RankError(text, run.trace, kind="crash")
            return run

    def _check_progress(self, listener: Listener) -> str | ResourceLimit | None:
        """Called while the ranks run. Returns the reason to stop them, if there is one."""
        self._print_new_warnings(listener.referee.warning_log.found.values())
        is_silent = time.monotonic() - listener.last_event_time > STALL_SECONDS
        is_new = listener.last_event_time > self._stall_reported_at
        if is_silent and is_new and listener.referee.unmatched_calls():
            places = listener.locate_ranks()
            self._stall_reported_at = listener.last_event_time
            silence = f"No call for {STALL_SECONDS:g} s"
            self.notify(f"{silence}. The run goes on, and the ranks are here:\n{places}")
        if self.signal:
            return "your interrupt" if self.signal == signal.SIGINT else "the signal SIGTERM"
        return self._limit()

    def _on_message(self, rank: int, message: dict[str, str]) -> None:
        if "notice" in message:
            self._print_once(message["notice"])

    def _print_new_warnings(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self._print_once(f"Warning: {warning}")

    def _print_once(self, text: str) -> None:
        if text not in self._printed:
            self._printed.add(text)
            self.notify(text)

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def handle(number: int, _: object) -> None:
            if self.signal:
                raise KeyboardInterrupt  # a second signal stops the run at once
            self.signal = number

        before = [signal.signal(number, handle) for number in _SIGNALS]
        try:
            yield
        finally:
            for number, handler in zip(_SIGNALS, before):
                signal.signal(number, handler)

    def _forward_signal(self, listener: Listener) -> None:
        """Send SIGTERM to torchrun and wait, so that the script can save a checkpoint."""
        for torchrun in listener.fork_server.descendants()[:1]:
            with suppress(psutil.Error):
                torchrun.send_signal(signal.SIGTERM)
        let_ranks_exit(listener, SHUTDOWN_SECONDS)
