"""Calls from other threads are followed, and a thread may release a rank that seems stuck."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from shardlab import RankError, launch
from shardlab.ranks import deadlock


def run(fn, *args):
    return launch(fn, *args, ranks=2, backend="gloo", timeout=60)


def save_in_the_background(folder, own_group):
    group = dist.new_group(backend="gloo") if own_group else None
    saving = dcp.async_save({"w": torch.ones(4)}, checkpoint_id=folder, process_group=group)
    time.sleep(dist.get_rank())
    dist.barrier()
    saving.result()


def test_async_save_on_the_training_group_is_named_with_its_fix(tmp_path):
    try:
        (text,) = run(save_in_the_background, tmp_path, False).warnings
    except RankError as error:  # which of the two depends on the race
        text = str(error)
    assert "dcp.async_save" in text and "dist.new_group" in text and "dist.barrier()" in text


@pytest.mark.extended
def test_the_time_limit_mentions_that_two_threads_used_one_group():
    def work():
        if dist.get_rank() == 0:
            threading.Thread(target=dist.barrier, daemon=True).start()
        time.sleep(0.5 + dist.get_rank())
        for _ in range(1 + dist.get_rank()):
            dist.barrier()
        time.sleep(600)

    run(time.sleep, 0)  # starts the fork server, which would use up the time limit
    with pytest.raises(RankError, match="(?s)time limit.*Warning: Two threads of rank 0"):
        launch(work, ranks=2, backend="gloo", timeout=5)


def test_async_save_on_its_own_group_is_watched_and_raises_no_alarm(tmp_path):
    done = run(save_in_the_background, tmp_path, True)
    assert done.warnings == [] and not done.referee_stopped
    assert any(call.thread and call.sent for call in done.trace.calls[0])


def test_two_threads_on_one_group_are_warned_of_even_where_luck_holds():
    def both():
        time.sleep(1.0 * dist.get_rank())
        thread = threading.Thread(target=dist.all_reduce, args=(torch.ones(1),))
        thread.start()
        time.sleep(0.3)
        dist.all_reduce(torch.ones(1))
        thread.join()

    (warning,) = run(both).warnings
    assert "Two threads of rank 0 use one group" in warning and "a group of its own" in warning


def test_a_thread_that_sends_later_breaks_what_looks_like_a_deadlock():
    def exchange():
        peer = 1 - dist.get_rank()
        sender = threading.Thread(target=lambda: (time.sleep(1), dist.send(torch.ones(1), peer)))
        sender.start()
        dist.recv(x := torch.zeros(1), peer)
        sender.join()
        return x.item()

    done = run(exchange)
    assert (done.results, done.warnings) == ([1, 1], [])


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_thread_that_never_communicates_does_not_hide_a_deadlock(is_busy, monkeypatch):
    def stuck():
        pause = (lambda: time.sleep(600)) if is_busy else (lambda: threading.Event().wait())
        threading.Thread(target=pause, daemon=True).start()
        dist.recv(torch.zeros(1), 1 - dist.get_rank())

    monkeypatch.setattr(deadlock, "THREAD_TIMEOUT", 1)
    with pytest.raises(RankError, match="Deadlock") as caught:
        run(stuck)
    assert ("made no call in 1 s" in str(caught.value)) == is_busy
