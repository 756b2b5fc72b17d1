"""torch's own schemes raise no alarm, are really seen, and have a planted hang explained."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining.schedules import ScheduleDualPipeV
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from shardlab import RankError, launch
from shardlab.trace import span

WIDTH, ROWS, MICROBATCHES = 12, 8, 8
WEIGHTS = 2 * WIDTH * WIDTH * 4  # bytes
ACTIVATION = ROWS * WIDTH * 4


def mlp():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)))


def trainer(model):
    return lambda: model(torch.ones(ROWS, WIDTH, requires_grad=True)).sum().backward()


def ddp():
    return trainer(nn.parallel.DistributedDataParallel(mlp()))


def fsdp():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return trainer(fully_shard(mlp(), mesh=mesh, reshard_after_forward=True))


def dtensor():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return trainer(
        parallelize_module(mlp(), mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    )


def pipeline(schedule, placement):
    def build():
        me, ranks = dist.get_rank(), dist.get_world_size()
        mine = {"one": [me], "loop": [me, me + ranks], "v": [me, 2 * ranks - 1 - me]}[placement]
        count = ranks * len(mine)
        stages = [pipelining.PipelineStage(mlp(), i, count, torch.device("cpu")) for i in mine]
        runner = schedule(stages if len(mine) > 1 else stages[0], MICROBATCHES, nn.MSELoss())
        x = torch.ones(ROWS, WIDTH)
        return lambda: runner.step(*[x] * (0 in mine), target=x if count - 1 in mine else None)

    crossings = {"one": [1, 2, 2, 1], "loop": [3, 4, 4, 3], "v": [2, 4, 4, 2]}[placement]
    unusable = pytest.mark.skipif(
        placement == "v" and torch.__version__.startswith("2.11."),
        reason="in torch 2.11 the rank at the turn of the V sends to itself, which gloo cannot",
    )
    marks = [unusable] if schedule is pipelining.Schedule1F1B else [unusable, pytest.mark.extended]
    expected = [n * ACTIVATION for n in crossings]
    return pytest.param(build, expected, id=schedule.__name__, marks=marks)


PEERS = pytest.mark.parametrize(
    ("build", "expected"),
    [
        pytest.param(ddp, [2 * WEIGHTS * 3 // 4] * 4, id="DDP"),
        pytest.param(fsdp, [3 * WEIGHTS * 3 // 4] * 4, id="FSDP2"),
        pytest.param(dtensor, [2 * 2 * ACTIVATION * 3 // 4] * 4, id="DTensor"),
        pipeline(pipelining.ScheduleGPipe, "one"),
        pipeline(pipelining.Schedule1F1B, "one"),
        pipeline(pipelining.ScheduleInterleaved1F1B, "loop"),
        pipeline(pipelining.ScheduleLoopedBFS, "loop"),
        pipeline(pipelining.ScheduleInterleavedZeroBubble, "loop"),
        pipeline(pipelining.ScheduleZBVZeroBubble, "v"),
        pipeline(ScheduleDualPipeV, "v"),
    ],
)


def train(build, hang=False):
    step = build()
    step(), step()  # the first steps also exchange shapes and buckets
    if hang and dist.get_rank() == 1:
        dist.recv(torch.ones(1), 0, tag=99)  # planted
    with span("step"):
        step()


@pytest.mark.quick_cases("DDP")
@PEERS
def test_no_false_alarm_and_the_bytes_of_a_step_are_as_derived(build, expected):
    run = launch(train, build, ranks=4, backend="gloo")
    assert run.warnings == []
    assert run.trace.within("step").bytes_sent == expected
    files = {call.line.place.partition(",")[0] for calls in run.trace.calls for call in calls}
    assert files <= {"test_torch_peers.py", ""}  # the user's lines, and never the recorder's


@pytest.mark.quick_cases("DDP")
@PEERS
def test_a_planted_hang_is_diagnosed(build, expected):
    with pytest.raises(RankError, match="(?s)Deadlock.*# planted"):
        launch(train, build, True, ranks=4, backend="gloo", timeout=60)


def test_a_hook_that_hands_ddp_a_future_gets_the_right_gradients():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    def compressed():
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1, bias=False))
        model.register_comm_hook(None, fp16_compress_hook)
        model(torch.full((1, 2), 2.0 * dist.get_rank())).backward()
        return model.module.weight.grad.tolist()

    run = launch(compressed, ranks=2, backend="gloo")
    assert (run.results, run.warnings) == ([[[1, 1]]] * 2, [])
