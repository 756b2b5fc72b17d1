"""Tasks that fail or hang are told apart, and do not stop the others."""

import time

import pytest
import torch.distributed as dist

from shardlab.doctor import runner
from shardlab.doctor.runner import Task, run_tasks
from shardlab.ranks.devices import DeviceRequest


def fails_on_one_rank():
    print("about to")
    1 / dist.get_rank()
    dist.barrier()


@pytest.mark.extended
@pytest.mark.parametrize("shared", [False, True], ids=["a launch each", "one launch, as on GPUs"])
def test_each_task_gets_its_own_outcome(shared, monkeypatch):
    monkeypatch.setattr(runner, "must_spawn", lambda backend: shared)
    tasks = [
        Task("three", 3, dist.get_world_size),
        Task("first", 2, dist.get_rank),
        Task("raises", 2, fails_on_one_rank),
        Task("hangs", 2, lambda: dist.get_rank() and time.sleep(600), seconds=1),
        Task("last", 2, dist.get_rank),
    ]
    reported = []
    three, first, raises, hangs, last = run_tasks(
        tasks, DeviceRequest("gloo"), on_outcome=reported.append
    )
    assert sorted(outcome.task.name for outcome in reported) == sorted(task.name for task in tasks)
    assert three.results == {0: 3, 1: 3, 2: 3} and first.results == last.results == {0: 0, 1: 1}
    assert "Rank 0 raised ZeroDivisionError" in raises.error and "about to" in raises.lines
    assert [outcome.task.name for outcome in reported if outcome.hung] == ["hangs"]
    assert [outcome.task.name for outcome in reported if outcome.error] == ["raises", "hangs"]


@pytest.mark.extended
def test_what_the_deadline_cuts_off_is_late_and_neither_passed_nor_failed():
    tasks = [Task(name, 1, lambda: time.sleep(600), seconds=600) for name in "ab"]
    outcomes = run_tasks(tasks, DeviceRequest("gloo"), deadline=time.monotonic() + 2)
    assert [(o.late, o.hung, o.error, o.results) for o in outcomes] == [(True, False, "", {})] * 2
