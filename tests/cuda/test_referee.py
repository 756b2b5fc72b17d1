"""The referee on NCCL's process group. On the stand-in, an unmatched call holds the host."""

import json
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from shardlab import init, launch
from shardlab.trace.referee import Referee
from tests.support import shardlab_run

SCRIPTS = Path(__file__).parents[1] / "reports" / "scripts"


def ones(size=4):
    return torch.ones(size, device=init())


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
