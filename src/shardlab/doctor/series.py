"""Running many short tasks on ranks, each under a time limit and all before a deadline.

A rank takes ten seconds to start on a GPU, so tasks of one size share a launch, each with a new
default group. A task that fails or hangs ends its launch, and the rest go on in another.
"""

import gc
import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from shardlab.ranks import RankError, clock, init
from shardlab.ranks.devices import DeviceRequest, choose, rank_environment
from shardlab.ranks.forked import fork, must_spawn
from shardlab.ranks.packing import pack_call
from shardlab.ranks.request import LaunchRequest, Mode
from shardlab.ranks.starter import warm_fork_server

START_SECONDS = 120  # for the ranks to start, or to pass from one task to the next
_MARK = "shardlab task "


@dataclass(frozen=True)
class Task:
    name: str
    ranks: int
    work: Callable[[], Any]  # runs on each rank, and returns a little JSON
    seconds: float = 120
    lazy: bool = False  # NCCL connects at first use, as it does without `device_id`


@dataclass
class Outcome:
    task: Task
    backend: str
    results: dict[int, Any] = field(default_factory=dict)  # by rank
    lines: list[str] = field(default_factory=list)  # what the ranks printed
    seconds: float = 0.0
    error: str = ""
    hung: bool = False  # it passed its own time limit
    late: bool = False  # the deadline came first, so nothing is known of it


def run_series(
    tasks: Sequence[Task],
    device_request: DeviceRequest,
    deadline: float = math.inf,
    tell: Callable[[Outcome], object] = lambda outcome: None,
) -> list[Outcome]:
    """The tasks' outcomes, in their order. `tell` gets each as soon as it is known."""
    outcomes = [Outcome(task, choose(task.ranks, device_request).backend) for task in tasks]
    waiting = sorted(outcomes, key=lambda outcome: outcome.task.ranks)
    while waiting and time.monotonic() < deadline:
        first = waiting[0]
        alike = [outcome for outcome in waiting if outcome.task.ranks == first.task.ranks]
        slow_start = first.backend == "nccl" or must_spawn(first.backend)
        launch = _Launch(alike if slow_start else [first], deadline, tell)
        launch.run(device_request)
        waiting = waiting[launch.finished :]
    for outcome in waiting:
        outcome.late = True
        tell(outcome)
    return outcomes


class _Launch:
    """Follows the ranks through their tasks, by the lines that they print."""

    def __init__(
        self, outcomes: list[Outcome], deadline: float, tell: Callable[[Outcome], object]
    ) -> None:
        self.outcomes, self.deadline, self.tell = outcomes, deadline, tell
        self.ranks, self.backend = outcomes[0].task.ranks, outcomes[0].backend
        self.finished = 0
        self._at = [-1] * self.ranks  # the task that each rank began last
        self._since = time.monotonic()  # when the current task began, or the one before it ended

    @property
    def _under_way(self) -> bool:
        return min(self._at) >= self.finished

    def run(self, device_request: DeviceRequest) -> None:
        packed = pack_call(_perform, ([outcome.task for outcome in self.outcomes],))
        job = LaunchRequest(packed, self.ranks, self.backend, Mode.CALL)
        environment = rank_environment(self.backend, self.ranks, share_gpu=device_request.share_gpu)
        try:
            with warm_fork_server() as fork_server:
                fork(job, fork_server, environment, self._limit, self._hear)
        except RankError as error:
            if self.finished < len(self.outcomes) and time.monotonic() < self.deadline:
                self.outcomes[self.finished].error = str(error)
                self._finish()

    def _hear(self, rank: int, line: str) -> None:
        if not line.startswith(_MARK):
            self.outcomes[max(self._at[rank], 0)].lines.append(line)
            return
        event, index, result = json.loads(line.removeprefix(_MARK))
        if event == "began":
            self._at[rank] = index
            if self._under_way:
                self._since = time.monotonic()
        else:
            self.outcomes[index].results[rank] = result
            if index == self.finished and len(self.outcomes[index].results) == self.ranks:
                self._finish()

    def _finish(self) -> None:
        outcome, now = self.outcomes[self.finished], time.monotonic()
        outcome.seconds, self._since = now - self._since, now
        self.finished += 1
        self.tell(outcome)

    def _limit(self) -> str | None:
        if time.monotonic() > self.deadline:
            return "the deadline"
        seconds = self.outcomes[self.finished].task.seconds if self._under_way else START_SECONDS
        if time.monotonic() - self._since < seconds:
            return None
        if self._under_way:
            self.outcomes[self.finished].hung = True
        return f"the time limit of {seconds:.0f} s"


def _perform(tasks: list[Task]) -> None:
    def mark(*event: Any) -> None:
        print(_MARK + json.dumps(event), flush=True)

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
        dist.destroy_process_group()  # and every group of the task's, each of which holds memory
        gc.collect()
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
