"""Layouts beyond those of `shardlab doctor`, for a real GPU and for the stand-in's T4s."""

from dataclasses import replace

import torch

from shardlab import init
from shardlab.doctor import numerics
from shardlab.model import GPT, PRESETS, text_batch, token_loss
from shardlab.train import Layout, Trainer

QWEN = replace(PRESETS["tiny-llama"], layers=2, qk_norm=True, rope_scaling=(8.0, 1.0, 4.0, 16))
LLAMA_LAYOUTS = [
    Layout(tp=3),
    Layout(cp=2, tp=2, sp=True),
    Layout(dp=4, zero=3, shard_size=2),
    Layout(pp=2, dp=2, zero=3, keep_gathered=True),
]
COMBINED = {
    "all that 8 ranks can do": (numerics.DENSE, Layout(pp=2, cp=2, tp=2, sp=True, zero=2)),
    "experts in a pipeline": (numerics.EXPERTS, Layout(pp=2, dp=2, ep=2, zero=1, schedule="zb1p")),
    "recomputed under ZeRO-3": (
        numerics.DENSE,
        Layout(dp=2, zero=3, microbatches=2, recompute=True),
    ),
}


def error_of(case, dtype):
    config, layout = case
    return numerics.strategy_error(config, layout, dtype, numerics.baseline(config))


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
