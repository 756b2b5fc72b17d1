"""A failed run says what kind of failure it was, so that no program need read its text."""

import os
import pickle
import signal
import time

import pytest
import torch
import torch.distributed as dist

from shardlab import RankError, launch
from shardlab.ranks import torchrun
from shardlab.ranks.devices import rank_environment
from shardlab.ranks.fork_client import warm_fork_server
from shardlab.ranks.forked import fork
from shardlab.ranks.limits import Budget
from shardlab.ranks.packing import pack_call
from shardlab.ranks.request import LaunchRequest


def failure_of(work, ranks=2, **options):
    with pytest.raises(RankError) as caught:
        launch(work, ranks=ranks, backend="gloo", **options)
    return caught.value


FAILURES = {
    "exception": lambda: {}["key"],
    "misuse": lambda: dist.all_reduce(torch.ones(1 + dist.get_rank())),
    "hang": lambda: dist.recv(torch.ones(1), 1 - dist.get_rank()),
    "crash": lambda: os._exit(3),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "time limit": lambda: time.sleep(600),
}


@pytest.mark.parametrize("kind", FAILURES)
def test_a_failure_has_its_kind_and_keeps_it_through_a_pickle(kind):
    error = failure_of(FAILURES[kind], timeout=1 if kind == "time limit" else 60)
    assert error.kind == kind and (error.raised is not None) == (kind == "exception")
    copy = pickle.loads(pickle.dumps(error))
    assert (copy.kind, copy.raised, str(copy)) == (kind, error.raised, str(error))


def test_an_exception_is_named_by_its_class_whatever_its_text_says():
    def work():
        raise ValueError("Stopped at the time limit")

    error = failure_of(work)
    assert (error.kind, error.raised.type) == ("exception", "builtins.ValueError")


@pytest.mark.extended
def test_a_rank_that_is_killed_under_torchrun_has_the_same_kind():
    with pytest.raises(RankError) as caught:
        torchrun(FAILURES["killed"], ranks=1, backend="gloo")
    assert caught.value.kind == "killed"


@pytest.mark.parametrize(
    ("limits", "kind"),
    [
        ({"seconds": 0.1}, "time limit"),
        ({"memory": 1}, "resource limit"),
        ({"processes": 0}, "resource limit"),
    ],
)
def test_a_budget_tells_time_from_its_other_limits(limits, kind):
    job = LaunchRequest(pack_call(time.sleep, (600,)), 1, "gloo")
    with warm_fork_server() as fork_server, pytest.raises(RankError) as caught:
        budget = Budget(fork_server, **{"seconds": 60, "memory": 2**40, "processes": 64} | limits)
        fork(job, fork_server, rank_environment("gloo", 1), budget)
    assert caught.value.kind == kind


def test_ranks_that_cannot_start_are_the_launchers_failure(monkeypatch, tmp_path):
    launch(int, ranks=1, backend="gloo")  # the fork server is warm before Python is spoiled
    monkeypatch.setenv("SHARDLAB_START", "spawn")
    monkeypatch.setenv("PYTHONHOME", str(tmp_path))
    assert failure_of(int, ranks=1).kind == "launcher"


@pytest.mark.extended
def test_a_run_and_its_error_say_whether_the_referee_watched_it_to_the_end():
    def alone(then):
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        then()

    assert not launch(dist.barrier, ranks=2, backend="gloo").referee_stopped
    run = launch(alone, dist.barrier, ranks=2, backend="gloo")
    assert run.referee_stopped and run.warnings == [run.referee_stopped]
    with pytest.raises(RankError, match="(?s)time limit.*The referee stopped when rank"):
        launch(alone, lambda: time.sleep(60), ranks=2, backend="gloo", timeout=3)


def test_a_function_that_makes_its_own_group_is_pointed_to_shardlab_run():
    assert "use `shardlab run`" in str(failure_of(lambda: dist.init_process_group("gloo"), ranks=1))


@pytest.mark.parametrize(("both_send", "kind"), [(True, "hang"), (False, "exception")])
def test_nccls_error_is_blamed_on_the_order_of_calls_only_if_they_block_each_other(both_send, kind):
    def work():
        rank, x = dist.get_rank(), torch.ones(1)
        handle = dist.isend(x, 1 - rank) if both_send or rank == 0 else None
        # As NCCL 2.28 does if both ranks send before they have connected.
        time.sleep(30 if rank else 1)
        raise dist.DistBackendError("NCCL error\nncclSocketInit: connecting to address")
        handle.wait()

    error = failure_of(work)
    assert error.kind == kind and "ncclSocketInit" in str(error)
    assert ("batch_isend_irecv" in str(error)) == both_send
