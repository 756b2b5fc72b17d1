"""Run many short tasks on ranks, each with its own time limit, and all before a deadline.

A rank takes ten seconds to start on a GPU, so tasks with the same number of ranks share a launch,
each with a new default group. A task that fails or hangs ends its launch, and the remaining tasks
continue in another.
"""

import gc
import io
import json
import math
import time
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from shardlab.doctor.machine import gpu_count
from shardlab.ranks import RankError, clock, init, launch
from shardlab.ranks.devices import DeviceRequest, rank_environment
from shardlab.ranks.fork_client import warm_fork_server
from shardlab.ranks.forked import fork, must_spawn
from shardlab.ranks.packing import pack_call
from shardlab.ranks.request import LaunchRequest, Mode
from shardlab.trace import Trace

START_SECONDS = 120  # for the ranks to start, or to pass from one task to the next
_MARKER = "shardlab task "


@dataclass(frozen=True)
class Task:
    name: str
    ranks: int
    work: Callable[[], Any]  # runs on each rank, and returns a small JSON value
    seconds: float = 120
    lazy: bool = False  # NCCL connects at first use, as it does without `device_id`
    referee: bool = False  # run it in its own launch, under the referee


@dataclass
class Outcome:
    task: Task
    backend: str
    results: dict[int, Any] = field(default_factory=dict)  # by rank
    lines: list[str] = field(default_factory=list)  # what the ranks printed
    trace: Trace | None = None  # only under the referee
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0
    error: str = ""
    hung: bool = False  # it passed its own time limit
    late: bool = False  # the deadline passed before it could finish


def run_tasks(
    tasks: Iterable[Task],
    devices: DeviceRequest,
    deadline: float = math.inf,
    on_outcome: Callable[[Outcome], object] = lambda outcome: None,
) -> list[Outcome]:
    """Return the tasks' outcomes in order. `on_outcome` gets each as soon as it is known."""
    gpus, outcomes = gpu_count(devices), []
    for task in tasks:
        on_gpu = gpus >= task.ranks or devices.share_gpu
        outcomes.append(Outcome(task, "nccl" if on_gpu else "gloo"))
    for outcome in outcomes:
        if outcome.task.referee:
            _run_under_referee(outcome, devices, deadline)
            on_outcome(outcome)
    waiting = sorted((o for o in outcomes if not o.task.referee), key=lambda o: o.task.ranks)
    while waiting and time.monotonic() < deadline:
        first = waiting[0]
        same_size = [outcome for outcome in waiting if outcome.task.ranks == first.task.ranks]
        slow_start = first.backend == "nccl" or must_spawn(first.backend)
        shared_launch = _SharedLaunch(same_size if slow_start else [first], deadline, on_outcome)
        shared_launch.run(devices)
        waiting = waiting[shared_launch.finished :]
    for outcome in waiting:
        outcome.late = True
        on_outcome(outcome)
    return outcomes


def _run_under_referee(outcome: Outcome, devices: DeviceRequest, deadline: float) -> None:
    task = outcome.task
    if (seconds := min(task.seconds, deadline - time.monotonic())) <= 0:
        outcome.late = True
        return
    where: dict[str, Any] = {"backend": outcome.backend, "share_gpu": devices.share_gpu}
    try:
        with redirect_stdout(io.StringIO()):  # the report says only once that ranks share a GPU
            run = launch(task.work, ranks=task.ranks, timeout=seconds, **where)
    except RankError as error:
        outcome.error, outcome.hung = str(error), error.kind in ("hang", "time limit")
    else:
        outcome.results = dict(enumerate(run.results))
        outcome.trace, outcome.warnings = run.trace, run.warnings


class _SharedLaunch:
    """Follows the ranks through their tasks, by marker lines in their output.

    Unlike `send_message`, a marker stays in order with the lines that each task prints.
    """

    def __init__(
        self, outcomes: list[Outcome], deadline: float, on_outcome: Callable[[Outcome], object]
    ) -> None:
        self.outcomes, self.deadline, self.on_outcome = outcomes, deadline, on_outcome
        self.ranks, self.backend = outcomes[0].task.ranks, outcomes[0].backend
        self.finished = 0
        self._current_task = [-1] * self.ranks  # the task that each rank began last
        self._since = time.monotonic()  # when the current task began, or the one before it ended

    @property
    def _is_running(self) -> bool:
        return min(self._current_task) >= self.finished

    def run(self, devices: DeviceRequest) -> None:
        packed = pack_call(_run_on_rank, ([outcome.task for outcome in self.outcomes],))
        request = LaunchRequest(packed, self.ranks, self.backend, Mode.CALL)
        environment = rank_environment(self.backend, self.ranks, share_gpu=devices.share_gpu)
        try:
            with warm_fork_server() as fork_server:
                fork(request, fork_server, environment, self._limit, self._on_output)
        except RankError as error:
            if self.finished < len(self.outcomes) and time.monotonic() < self.deadline:
                self.outcomes[self.finished].error = str(error)
                self._finish()

    def _on_output(self, rank: int, line: str) -> None:
        if not line.startswith(_MARKER):
            self.outcomes[max(self._current_task[rank], 0)].lines.append(line)
            return
        event, index, result = json.loads(line.removeprefix(_MARKER))
        if event == "began":
            self._current_task[rank] = index
            if self._is_running:
                self._since = time.monotonic()
        else:
            self.outcomes[index].results[rank] = result
            if index == self.finished and len(self.outcomes[index].results) == self.ranks:
                self._finish()

    def _finish(self) -> None:
        outcome, now = self.outcomes[self.finished], time.monotonic()
        outcome.seconds, self._since = now - self._since, now
        self.finished += 1
        self.on_outcome(outcome)

    def _limit(self) -> str | None:
        if time.monotonic() > self.deadline:
            return "the deadline"
        seconds = self.outcomes[self.finished].task.seconds if self._is_running else START_SECONDS
        if time.monotonic() - self._since < seconds:
            return None
        if self._is_running:
            self.outcomes[self.finished].hung = True
        return f"the time limit of {seconds:.0f} s"


def _run_on_rank(tasks: list[Task]) -> None:
    def mark(*event: Any) -> None:
        print(_MARKER + json.dumps(event), flush=True)

    for index, task in enumerate(tasks):
        on_gpu = init().type == "cuda"
        if task.lazy and on_gpu:
            dist.destroy_process_group()
            dist.init_process_group("nccl")
        mark("began", index, None)
        result = task.work()
        clock(meet=False)
        mark("ended", index, result)
        if not on_gpu:  # gloo fails a rank that is still connecting to one that has left
            dist.barrier()
        dist.destroy_process_group()  # this also frees the memory of the task's other groups
        gc.collect()
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
