"""Llama's family, packed documents, HSDP, evaluation and sampling, on CUDA."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch

from shardlab import init, launch
from shardlab.cli import main
from shardlab.doctor import numerics
from shardlab.model import GPT, PRESETS, text_batch, token_loss
from shardlab.parallel.precision import DTYPES
from shardlab.train import Layout, Trainer
from tests.cuda.test_trainer import error_of, on_nccl

QWEN = replace(PRESETS["tiny-llama"], layers=2, qk_norm=True, rope_scaling=(8.0, 1.0, 4.0, 16))
LAYOUTS = [
    Layout(tp=3),
    Layout(cp=2, tp=2, sp=True),
    Layout(dp=4, zero=3, shard_size=2),
    Layout(pp=2, dp=2, zero=3, keep_gathered=True),
]


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_llama_has_the_gradients_and_losses_of_one_process(layout, precision, machine, usable):
    machine(gpus=4, sm=80 if precision == "bf16" else 75)
    usable(4)
    outcome = on_nccl(layout.ranks, partial(error_of, (QWEN, layout), DTYPES[precision]))
    assert max(outcome.results.values()) < numerics.tolerance(DTYPES[precision])
    assert outcome.lines == []


def packed_errors(layout, dtype):
    tokens, targets = text_batch(0, 2, 32)
    documents, model = (tokens == ord(" ")).cumsum(1), GPT(QWEN)
    loss = token_loss(model(tokens, documents=documents), targets) / targets.numel()
    loss.backward()
    norm = torch.nn.utils.get_total_norm(param.grad for param in model.parameters())
    trainer = Trainer(QWEN, layout, init(), batch=2, seq=32, dtype=dtype)
    total, count = trainer.evaluate(tokens, targets, documents).tolist()
    found = total / count, *trainer.step(tokens, targets, 1e-3, documents)
    return (torch.tensor(found) / torch.stack([loss, loss, norm]) - 1).abs().max().item()


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("layout", [Layout(pp=2), Layout(cp=2)], ids=str)
def test_packed_documents_are_masked_in_training_and_evaluation(layout, precision, machine, usable):
    machine(sm=80 if precision == "bf16" else 75)
    usable(2)
    outcome = on_nccl(2, partial(packed_errors, layout, DTYPES[precision]))
    assert max(outcome.results.values()) < numerics.tolerance(DTYPES[precision])


def test_the_commands_fine_tune_and_sample_as_on_the_cpu(machine, tmp_path):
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

    data = tmp_path / "chats.jsonl"
    data.write_text("".join(f'{{"prompt": "{n}?", "completion": "no"}}\n' for n in range(9)))
    assert curve("run", "--dp=2", "--zero=3") == pytest.approx(curve("plain", "--cpu"), rel=1e-4)
    assert launch(sample, ranks=1, backend="nccl", referee=False).results == [(0, True)]
