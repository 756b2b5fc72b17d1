"""Running someone's own script under the real torchrun, with the referee on each rank.

The script keeps our terminal: its input and output pass through nothing of ours.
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
from shardlab.ranks import causes, gpu_probe
from shardlab.ranks.devices import LOOPBACK, DeviceRequest
from shardlab.ranks.elastic import OWN_STORE, Flags, private_meeting
from shardlab.ranks.limits import ResourceLimit, wall_clock
from shardlab.ranks.outcome import RankError, Run
from shardlab.ranks.request import LaunchRequest, Mode
from shardlab.ranks.starter import ForkServer, python_environment
from shardlab.ranks.supervisor import Supervisor

STALL = 60.0  # seconds without a call, while a rank waits, before the user is told where they are
GRACE = 30.0  # seconds that torchrun gives its ranks after a signal
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def require_python(options: argparse.Namespace) -> None:
    if options.no_python:
        raise InputError(
            "--no-python starts a program that the referee cannot enter: name the Python "
            "script itself, or its module with -m."
        )
    if not options.module and not Path(options.training_script).is_file():
        raise InputError(f"{options.training_script} is not a file. For a module, add -m.")


class ScriptRun:
    """`options` are those that torchrun's parser gave. `say` gets notices and warnings at once."""

    def __init__(
        self, options: argparse.Namespace, cpu: bool, timeout: float | None, say: Callable
    ) -> None:
        self.options, self.say = options, say
        self.signal = 0  # that ended the run
        self.trace_is_cut = False
        self._limit = wall_clock(timeout)
        self._said: set[str] = set()
        self._stall_told = 0.0
        self.ranks = self._count_ranks()
        self.no_gpus = self._why_no_gpus(cpu)
        if options.max_restarts:
            say("--max-restarts is left out: the first failure ends the run, with its diagnosis.")

    def _count_ranks(self) -> int:
        options = self.options
        require_python(options)
        flags = Flags.parse(
            [f"--nnodes={options.nnodes}", f"--nproc-per-node={options.nproc_per_node}"]
        )
        if flags.nodes > 1:
            raise InputError(
                "The referee watches one node: leave out --nnodes, and give --nproc-per-node all "
                "the ranks. If the node has fewer GPUs than that, they run on its CPU."
            )
        return flags.ranks_here()

    def _why_no_gpus(self, cpu: bool) -> str:
        """Empty if every rank can have one."""
        if cpu or DeviceRequest.of().backend == "gloo":
            return "The GPUs are turned off" if cpu else "No GPU is visible"
        usable, problem = gpu_probe.here()
        if len(usable) >= self.ranks:
            return ""
        if usable or problem:
            shortage = f"{self.ranks} ranks need a GPU each, and torch can use {len(usable)}"
            self.say(f"{problem} {shortage}, so they run on the CPU.".strip())
        return "There are too few GPUs" if usable else "There is no GPU here"

    def _environment(self) -> dict[str, str]:
        defaults = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
        if self.ranks > 1:
            defaults["OMP_NUM_THREADS"] = "1"  # as torchrun would, less its warning
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if self.no_gpus else {}
        return defaults | python_environment() | OWN_STORE | hidden

    def _request(self) -> LaunchRequest:
        options = self.options
        port = options.master_port  # the ranks meet through a file, but a script may read it
        order = {
            "argv": [options.training_script, *options.training_script_args],
            "is_module": options.module,
            "no_gpus": self.no_gpus,
            "environment": {"MASTER_PORT": str(port)} if port else {},
        }
        backend, packed = "gloo" if self.no_gpus else "nccl", json.dumps(order).encode()
        return LaunchRequest(packed, self.ranks, backend, Mode.SCRIPT)

    def _torchrun_options(self, folder: Path) -> dict[str, object]:
        options = self.options
        wants_logs = options.redirects != "0" or options.tee != "0"
        return (vars(options) | private_meeting(folder)) | {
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
        terminal = [os.dup(stream) for stream in (0, 1, 2)]
        with (
            closing(ForkServer(lend=terminal)) as fork_server,
            fork_server.run_folder() as folder,
            Supervisor(self._request(), fork_server, folder, None) as supervisor,
            self._noting_signals(),
        ):
            agent = [sys.executable, "-P", str(Path(__file__).with_name("agent.py"))]
            order = json.dumps([self._torchrun_options(folder), terminal])
            fork_server.start(folder, [{}], self._environment(), [*agent, order])
            try:
                run = supervisor.watch(lambda: self._look(supervisor))
            except RankError:
                self._pass_on(supervisor.notices, supervisor.referee.doubts.found.values())
                if self.signal:
                    self._forward_signal(fork_server, supervisor)
                raise
            finally:
                self.trace_is_cut = supervisor.referee.trace_is_cut
            self._pass_on(supervisor.notices, run.warnings)
            supervisor.dismiss(10 * GRACE)
            if failure := causes.reported_by_torchrun((folder / "log").read_text(errors="replace")):
                text = f"{causes.crash(*failure)} That was after the script's last line."
                raise RankError(text, run.trace, kind="crash")
            return run

    def _look(self, supervisor: Supervisor) -> str | ResourceLimit | None:
        """Called while the ranks run. Returns the reason to stop them, if there is one."""
        self._pass_on(supervisor.notices, supervisor.referee.doubts.found.values())
        is_silent = time.monotonic() - supervisor.heard > STALL
        if is_silent and supervisor.heard > self._stall_told and supervisor.referee.awaited():
            places = supervisor.whereabouts()
            self._stall_told = supervisor.heard
            self.say(f"No call for {STALL:g} s. The run goes on, and the ranks are here:\n{places}")
        if self.signal:
            return "your interrupt" if self.signal == signal.SIGINT else "the signal SIGTERM"
        return self._limit()

    def _pass_on(self, notices: list[str], warnings: Iterable[str]) -> None:
        for text in [*notices, *(f"Warning: {warning}" for warning in warnings)]:
            if text not in self._said:
                self._said.add(text)
                self.say(text)

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        def note(number: int, _: object) -> None:
            if self.signal:
                raise KeyboardInterrupt  # the second one does not wait
            self.signal = number

        before = [signal.signal(number, note) for number in _SIGNALS]
        try:
            yield
        finally:
            for number, handler in zip(_SIGNALS, before):
                signal.signal(number, handler)

    def _forward_signal(self, fork_server: ForkServer, supervisor: Supervisor) -> None:
        """A script may save a checkpoint when it is told to stop, so it gets the time for that."""
        for torchrun in fork_server.descendants()[:1]:
            with suppress(psutil.Error):
                torchrun.send_signal(signal.SIGTERM)
        supervisor.dismiss(GRACE)
