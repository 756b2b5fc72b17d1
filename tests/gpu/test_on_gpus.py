"""The strategies, their results and their traces, on NCCL."""

import pytest
import torch
import torch.distributed as dist

import shardlab
from shardlab.doctor import numerics, timeline
from shardlab.parallel.paced import paced_step
from shardlab.schedule import Costs, generate
from tests.gpu import on_nccl


@pytest.mark.parametrize("name", numerics.CASES)
def test_a_strategy_matches_one_process_on_nccl(name, capsys):
    config, layout = numerics.CASES[name]
    arguments = config, layout, torch.float32, numerics.baseline(config)
    run = on_nccl(numerics.strategy_error, *arguments, ranks=layout.ranks)
    assert max(run.results) <= numerics.tolerance(torch.float32) and run.warnings == []
    assert "Warning" not in capsys.readouterr().out


def test_results_come_back_on_the_cpu_wherever_they_are_held():
    def work():
        x = torch.arange(4.0, device=shardlab.init())
        dist.all_reduce(x)
        return {"sum": [x[1:]], "halves": x.bfloat16(), "layer": torch.nn.Linear(2, 2).to(x.device)}

    for result in on_nccl(work).results:
        assert torch.equal(result["sum"][0], torch.tensor([2.0, 4.0, 6.0]))
        assert torch.equal(result["halves"], torch.tensor([0, 2, 4, 6], dtype=torch.bfloat16))
        assert result["layer"].weight.is_cpu and result["layer"].weight.requires_grad


def test_the_emulator_does_not_complain_of_the_real_gpu(capsys):
    def work():
        dist.init_device_mesh("cuda", (2,))
        torch.ones(4, device="cuda", requires_grad=True).sum().backward()

    assert shardlab.emulate(work, cluster="h100:2").seconds > 0
    assert capsys.readouterr().out == ""


def test_a_trace_has_ends_waits_and_arrows():
    assert timeline.find_problem(on_nccl(timeline.program).trace) == ""


def test_paced_stages_run_and_leave_every_action_in_the_trace():
    run = on_nccl(paced_step, generate("1f1b", 2, 3), Costs(F=0.01, I=0.01, W=0.01))
    step = run.trace.within("step")
    assert [len(spans) for spans in step.spans] == [7, 7]
    assert all(call.end and call.partner for calls in step.calls for call in calls)


def test_torchs_own_data_parallelism_is_timed_too():
    def work():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(shardlab.init()))
        model(torch.ones(2, 4, device=shardlab.init())).sum().backward()

    calls = on_nccl(work).trace.calls[0]
    assert calls[-1].kind == "all_reduce" and all(call.end for call in calls)
