"""The referee on NCCL's process group. On the stand-in, an unmatched call holds the host."""

import json
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from shardlab import RankError, init, launch
from shardlab.trace.referee import Referee
from tests.support import shardlab_run

SCRIPTS = Path(__file__).parents[1] / "reports" / "scripts"


def ones(size=4):
    return torch.ones(size, device=init())


def both_send():
    dist.send(ones(), 1 - dist.get_rank())


def isend_then_irecv():
    peer = 1 - dist.get_rank()
    for handle in [dist.isend(ones(), peer), dist.irecv(ones(), peer)]:
        handle.wait()


def skipped():
    dist.get_rank() or dist.all_reduce(ones())


def an_extra_backward():
    model = DDP(nn.Linear(4, 1, device=init()))
    for _ in range(2 + dist.get_rank()):
        model(ones()).backward()  # on autograd's thread


def crossed_groups():
    groups = [dist.new_group(), dist.new_group()]
    dist.all_reduce(ones(), group=groups[dist.get_rank()])


@pytest.mark.parametrize(
    ("program", "says"),
    [
        (both_send, "Deadlock: ranks 0 → 1 → 0 each wait for the next to receive.*dist.send"),
        (isend_then_irecv, "Deadlock.*dist.isend"),
        (skipped, "rank 1 skipped it"),
        (lambda: dist.all_reduce(ones(1 + dist.get_rank())), "The sizes differ"),
        (an_extra_backward, "on autograd's thread.*DDP's all-reduce of a bucket"),
        (crossed_groups, "Deadlock.*the same order"),
    ],
)
def test_a_hang_on_nccl_is_explained(program, says, usable):
    usable(2)
    with pytest.raises(RankError, match="(?s)" + says):
        launch(program, ranks=2, backend="nccl", timeout=120)


@pytest.mark.parametrize("script", ["cuda_ddp", "cuda_fsdp", "cuda_by_hand"])
def test_a_script_for_gpus_runs_on_them_with_no_alarm(script, tmp_path, machine):
    machine(sm=80)
    done = shardlab_run("--trace", tmp_path / "trace.json", SCRIPTS / f"{script}.py", tmp_path)
    assert done.returncode == 0 and "Finished with no warnings" in done.stderr, done.stderr
    assert "is the CPU" not in done.stderr and "result" in done.stdout
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert any(event["name"] == "wait for all_reduce" for event in events)


def test_fsdp_waits_where_the_default_stream_waits_for_a_side_stream(usable, monkeypatch):
    def program():
        mesh = dist.init_device_mesh("cuda", (2,))
        model = fully_shard(nn.Linear(4, 4, device=init()), mesh=mesh)
        time.sleep(2 * dist.get_rank())  # rank 0's side stream spends this in the all-gather
        model(ones()).sum().backward()

    def spy(referee, rank, event, handle=Referee.handle):
        if event[0] == "stalled" and rank == 0:
            awaited.update(event[1])
        handle(referee, rank, event)

    awaited = set()
    monkeypatch.setattr(Referee, "handle", spy)
    usable(2)
    run = launch(program, ranks=2, backend="nccl", timeout=120)
    gather, reduction = (call for call in run.trace.calls[0] if call.fsdp_module)
    assert awaited == {gather.index, reduction.index}
    # The stand-in's streams never wait for each other.
    assert run.times[0].waiting < (gather.end - gather.start) / 2


def test_a_script_with_more_ranks_than_gpus_runs_on_the_cpu_and_is_told(tmp_path, machine):
    machine(gpus=1)
    done = shardlab_run(SCRIPTS / "cuda_ddp.py", tmp_path)
    assert done.returncode == 0 and "torch can use 1, so they run on the CPU" in done.stderr
