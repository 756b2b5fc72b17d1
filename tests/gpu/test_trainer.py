"""The trainer and its commands on NCCL, compared with the CPU."""

import json
from functools import partial

import pytest
import torch

from shardlab import init, launch
from shardlab.cli import main
from shardlab.doctor import numerics
from shardlab.parallel.precision import DTYPES
from shardlab.train import Layout
from tests.gpu import on_nccl
from tests.gpu.cases import COMBINED, LLAMA_LAYOUTS, QWEN, error_of, packed_errors

CASES = COMBINED | {f"Llama {number}": (QWEN, each) for number, each in enumerate(LLAMA_LAYOUTS)}


def assert_small_in_every_precision(error, ranks, experts=False):
    run = on_nccl(lambda: [error(dtype) for dtype in DTYPES.values()], ranks=ranks)
    worst = dict(zip(DTYPES.values(), map(max, zip(*run.results))))
    print(worst)
    assert all(error < numerics.tolerance(dtype, experts) for dtype, error in worst.items())
    assert run.warnings == []


@pytest.mark.parametrize("name", CASES)
def test_a_layout_has_the_gradients_and_losses_of_one_process(name):
    config, layout = CASES[name]
    assert_small_in_every_precision(partial(error_of, CASES[name]), layout.ranks, config.experts)


@pytest.mark.parametrize("layout", [Layout(pp=2), Layout(cp=2)], ids=["pipeline", "context"])
def test_packed_documents_are_masked_in_training_and_evaluation(layout):
    assert_small_in_every_precision(partial(packed_errors, layout), layout.ranks)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_run_resumes_in_another_layout_and_on_the_cpu(optimizer, tmp_path):
    def losses(out, steps, *flags):
        job = ["train", "--batch=4", "--seq=16", f"--steps={steps}", f"--out={tmp_path / out}"]
        assert main([*job, f"--optimizer={optimizer}", *flags]) == 0
        lines = (tmp_path / out / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    losses("run", 2, "--dp=2", "--zero=3", "--share-gpu")
    losses("run", 4, "--resume", "--pp=2", "--share-gpu")
    resumed = losses("run", 6, "--resume", "--cpu")
    assert resumed == pytest.approx(losses("plain", 6, "--cpu"), rel=1e-4)


def test_the_commands_fine_tune_and_sample_as_on_the_cpu(tmp_path):
    def curve(out, *flags):
        job = ["--model=tiny-llama", f"--data={data}", "--steps=2", "--batch=2", "--eval-every=1"]
        assert main(["train", *job, "--mask-documents", f"--out={tmp_path / out}", *flags]) == 0
        rows = map(json.loads, (tmp_path / out / "metrics.jsonl").read_text().splitlines())
        return [row[key] for row in rows for key in ("loss", "eval_loss")]

    def sample():
        init()
        before = torch.cuda.max_memory_allocated()
        status = main(["sample", str(tmp_path / "run"), "--prompt=1?", "--length=3"])
        return status, torch.cuda.max_memory_allocated() > before

    pytest.importorskip("bs4")
    data = tmp_path / "chats.jsonl"
    data.write_text("".join(f'{{"prompt": "{n}?", "completion": "no"}}\n' for n in range(9)))
    on_gpus = curve("run", "--dp=2", "--zero=3", "--share-gpu")
    assert on_gpus == pytest.approx(curve("plain", "--cpu"), rel=1e-4)
    assert launch(sample, ranks=1, backend="nccl", referee=False).results == [(0, True)]
