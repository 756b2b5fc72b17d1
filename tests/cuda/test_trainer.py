"""The trainer on CUDA: its values, its checkpoints, and what a step asks of the GPU."""

import json
from functools import partial

import pytest
import torch

from shardlab import init, launch
from shardlab.cli import main
from shardlab.doctor import numerics
from shardlab.doctor.runner import Task, run_tasks
from shardlab.doctor.speed import GPT2
from shardlab.model import text_batch
from shardlab.parallel.precision import DTYPES
from shardlab.ranks.devices import DeviceRequest
from shardlab.train import Layout, Trainer
from tests.cuda import standin
from tests.gpu.cases import COMBINED, error_of


def on_nccl(ranks, work):
    (outcome,) = run_tasks([Task("", ranks, work, seconds=600)], DeviceRequest("nccl"))
    assert (outcome.backend, outcome.error) == ("nccl", "")
    return outcome


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("name", numerics.CASES | COMBINED)
def test_a_layout_has_the_gradients_and_losses_of_one_process(name, precision, machine, usable):
    config, layout = case = (numerics.CASES | COMBINED)[name]
    machine(gpus=8, sm=80 if precision == "bf16" else 75)
    usable(8)
    outcome = on_nccl(layout.ranks, partial(error_of, case, DTYPES[precision]))
    assert max(outcome.results.values()) < numerics.tolerance(DTYPES[precision], config.experts)
    assert outcome.lines == []


@pytest.mark.parametrize(("sm", "kernel"), [(75, "plain"), (80, "flash")])
def test_the_ring_uses_flash_attention_where_the_gpu_has_it(sm, kernel, machine, usable):
    machine(gpus=3, sm=sm)
    usable(3)
    for error, used in on_nccl(
        3, partial(numerics.ring_attention_error, torch.float16)
    ).results.values():
        assert error < 0.01 and used == kernel


@pytest.mark.parametrize(
    ("zero", "precision"), [(0, "fp32"), (0, "bf16"), (0, "fp16"), (1, "bf16"), (3, "bf16")]
)
def test_gpt2s_update_launches_fewer_kernels_than_its_model(zero, precision, machine, usable):
    def work():
        layout, dtype = Layout(dp=2, zero=zero), DTYPES[precision]
        trainer = Trainer(GPT2, layout, init(), batch=8, seq=256, dtype=dtype, clip=0.5)
        batch, marks = text_batch(0, 4, 256), []
        for run in [partial(trainer.step, lr=1e-3)] * 2 + [trainer.gradients]:
            run(*batch)
            marks.append((standin.launches(), standin.read_backs()))
        return torch.tensor(marks).diff(dim=0).tolist()

    machine(sm=80, elements=2**17)
    usable(2)
    (step, reads), (model, _) = launch(work, ranks=2, backend="nccl", referee=False).results[0]
    print(f"ZeRO-{zero}, {precision}: model {model}, norm and optimizer {step - model}")
    assert 0 < step - model < 300 < model and reads == 1


def test_the_command_saves_on_gpus_and_resumes_on_one_shared_and_on_the_cpu(
    machine, tmp_path, capsys
):
    def losses(out, steps, *flags):
        job = ["train", "--batch=4", "--seq=16", f"--steps={steps}", "--out", str(tmp_path / out)]
        assert main([*job, *flags]) == 0
        lines = (tmp_path / out / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    losses("run", 2, "--dp=2", "--zero=3")
    assert "2 × Tesla T4 (stand-in), MFU" in capsys.readouterr().out
    machine(gpus=1)
    losses("run", 4, "--resume", "--pp=2", "--share-gpu")
    said = capsys.readouterr().out
    assert said.count("correctness and not speed") == 2 and "MFU" not in said
    resumed = losses("run", 6, "--resume", "--cpu")
    assert "1 × CPU" in capsys.readouterr().out
    assert resumed == pytest.approx(losses("plain", 6, "--cpu"), rel=1e-4)


def test_the_loop_reads_the_gpu_once_a_step(tmp_path):
    def reads(steps):
        before = standin.read_backs()
        job = [
            "train",
            "--batch=1",
            "--seq=8",
            f"--steps={steps}",
            f"--out={tmp_path / str(steps)}",
        ]
        assert main(job) == 0
        return standin.read_backs() - before

    def work():
        torch.distributed.destroy_process_group()
        return reads(9) - reads(4)

    assert launch(work, ranks=1, backend="nccl", referee=False).results == [5]


@pytest.mark.parametrize(("sm", "warnings"), [(75, 1), (80, 0)])
def test_bf16_on_a_gpu_without_it_gets_one_warning(sm, warnings, machine, usable, capsys):
    def work():
        Trainer(numerics.DENSE, Layout(dp=2), init(), batch=2, seq=8, dtype=torch.bfloat16)

    machine(sm=sm)
    usable(2)
    launch(work, ranks=2, backend="nccl")
    assert capsys.readouterr().out.count("Use --precision fp16") == warnings


def test_muon_under_zero_has_the_losses_of_the_cpu_and_reads_the_gpu_once_a_step(machine, usable):
    def work():
        layout, rows = Layout(dp=2, zero=3), torch.arange(16).view(2, 8)
        trainer = Trainer(numerics.DENSE, layout, init(), batch=2, seq=8, optimizer="muon")
        tokens, before = rows[trainer.mesh.dp.rank(), None], standin.read_backs()
        losses = [trainer.step(tokens, tokens, 0.01)[0] for _ in range(3)]
        return losses, standin.read_backs() - before

    machine(sm=80)
    usable(2)
    (found, reads), (expected, _) = (
        launch(work, ranks=2, backend=backend, referee=False).results[0]
        for backend in ("nccl", "gloo")
    )
    assert found == pytest.approx(expected, rel=1e-4) and reads == 3
