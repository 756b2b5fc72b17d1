"""The referee's diagnoses on NCCL, and scripts that were written for GPUs."""

import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from shardlab import RankError, init
from tests.cuda import standin
from tests.gpu import on_nccl
from tests.support import ROOT, shardlab_run

LARGE = 2**24  # elements; NCCL buffers a small message, so that its send finishes
CYCLE = "Deadlock: ranks 0 → 1 → 0 each wait for the next to receive"
BLOCKED = "Deadlock" if standin.ACTIVE else "cannot finish"  # only the stand-in's isend blocks


def ones(size=4):
    return torch.ones(size, device=init())


def both_send():
    dist.send(ones(LARGE), 1 - dist.get_rank())
    torch.cuda.synchronize()


def isend_then_irecv():
    peer, outgoing, incoming = 1 - dist.get_rank(), ones(LARGE), ones(LARGE)
    for handle in [dist.isend(outgoing, peer), dist.irecv(incoming, peer)]:
        handle.wait()
    torch.cuda.synchronize()


def once_connected(program):
    """NCCL connects two ranks at their first message, and fails there in another way."""
    calls = [dist.send, dist.recv]
    for call in calls[::-1] if dist.get_rank() else calls:
        call(ones(), 1 - dist.get_rank())
    program()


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
        (both_send, (CYCLE if standin.ACTIVE else "cannot finish") + ".*dist.send"),
        (isend_then_irecv, BLOCKED + ".*dist.isend"),
        (partial(once_connected, both_send), CYCLE + ".*dist.send"),
        (partial(once_connected, isend_then_irecv), BLOCKED + ".*dist.isend"),
        (skipped, "rank 1 skipped it"),
        (lambda: dist.all_reduce(ones(1 + dist.get_rank())), "The sizes differ"),
        (an_extra_backward, "on autograd's thread.*DDP's all-reduce of a bucket"),
        (crossed_groups, "Deadlock.*the same order"),
    ],
)
def test_a_hang_on_nccl_is_explained(program, says):
    with pytest.raises(RankError, match="(?s)" + says) as hang:
        on_nccl(program)
    print(hang.value)


def test_a_slow_rank_is_not_a_deadlock():
    def program():
        x = ones()
        dist.all_reduce(x)
        if dist.get_rank():
            time.sleep(12)
        dist.all_reduce(x)
        return x[0].item()

    assert on_nccl(program).results == [4, 4]


@pytest.mark.parametrize("script", ["cuda_ddp", "cuda_fsdp"])
def test_a_script_runs_on_one_gpu_with_no_alarm(script, tmp_path):
    done = shardlab_run(ROOT / f"tests/reports/scripts/{script}.py", tmp_path, ranks=1)
    assert done.returncode == 0 and "Finished with no warnings" in done.stderr, done.stderr
    assert "is the CPU" not in done.stderr and "result" in done.stdout
