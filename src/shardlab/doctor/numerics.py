"""Compare each parallel strategy with a single-device baseline in fp32 on the CPU.

Each `*_error` function runs on every rank, and returns that rank's largest relative error.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardlab.model import (
    GPT,
    PRESETS,
    Config,
    causal_attention,
    set_balance_weight,
    text_batch,
    token_loss,
)
from shardlab.parallel.context import ring_attention, zigzag
from shardlab.parallel.engine.block_attention import kernel_for
from shardlab.parallel.shards import piece_of
from shardlab.ranks import init
from shardlab.train import Layout, Trainer, checkpoint
from shardlab.train.trainer import BALANCE_COEFFICIENT

BATCH, SEQ, STEPS, LR = 4, 32, 3, 1e-3
DENSE, EXPERTS = (replace(PRESETS[name], layers=4) for name in ("tiny", "tiny-moe"))

CASES: dict[str, tuple[Config, Layout]] = {
    "one rank": (DENSE, Layout()),
    "data": (DENSE, Layout(dp=2)),
    **{f"ZeRO-{stage}": (DENSE, Layout(dp=2, zero=stage)) for stage in (1, 2, 3)},
    **{
        f"pipeline, {name}": (DENSE, Layout(pp=2, schedule=name, microbatches=4))
        for name in ("gpipe", "1f1b", "interleaved", "zbv", "dualpipe")
    },
    "tensor": (DENSE, Layout(tp=2)),
    "sequence": (DENSE, Layout(tp=2, sp=True)),
    "context": (DENSE, Layout(cp=2)),
    "expert": (EXPERTS, Layout(dp=2, ep=2)),
    "pipeline × ZeRO-3": (DENSE, Layout(pp=2, dp=2, zero=3)),
}


class Baseline(NamedTuple):
    history: list[float]  # each step's loss and gradient norm, alternating
    gradients: dict[str, Tensor]  # of the first step


@cache
def baseline(config: Config) -> Baseline:
    model, history, first = GPT(config), [], None
    set_balance_weight(model, BALANCE_COEFFICIENT / BATCH)
    optimizer = torch.optim.Adam(model.parameters(), LR)
    for step in range(STEPS):
        tokens, targets = text_batch(step, BATCH, SEQ)
        loss = token_loss(model(tokens), targets) / targets.numel()
        loss.backward()
        grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        first = first or grads
        norm = sum(grad.double().square().sum().item() for grad in grads.values()) ** 0.5
        history += [loss.item(), norm]
        optimizer.step()
        optimizer.zero_grad()
    return Baseline(history, first or {})


def tolerance(dtype: torch.dtype, experts: bool = False) -> float:
    """In 16 bits, allow three times a CPU's rounding error. A lost partial sum gives 0.5."""
    if dtype == torch.float32:
        return 1e-4
    return 0.3 if experts else 0.06  # rounding sends a few tokens to another expert


def _trainer(config: Config, layout: Layout, dtype: torch.dtype = torch.float32) -> Trainer:
    return Trainer(config, layout, init(), batch=BATCH, seq=SEQ, dtype=dtype)


def _local_batch(trainer: Trainer, step: int) -> tuple[Tensor, Tensor]:
    mine = slice(trainer.mesh.dp.rank(), None, trainer.layout.dp)
    tokens, targets = text_batch(step, BATCH, SEQ, device=trainer.device)
    return tokens[mine], targets[mine]


def _train(trainer: Trainer, steps: Iterable[int] = range(STEPS)) -> list[float]:
    batches = (_local_batch(trainer, step) for step in steps)
    return [value for batch in batches for value in trainer.step(*batch, LR, overlap=True)]


def _history_error(history: list[float], expected: Baseline) -> float:
    errors = [abs(value / right - 1) for value, right in zip(history, expected.history)]
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


def _tensor_error(found: Tensor, expected: Tensor, scale: Tensor) -> float:
    error = ((found.detach().cpu().double() - expected).norm() / scale).item()
    return error if math.isfinite(error) else math.inf


def strategy_error(config: Config, layout: Layout, dtype: torch.dtype, expected: Baseline) -> float:
    """Compare every gradient of the first step, and each step's loss and gradient norm."""
    trainer = _trainer(config, layout, dtype)
    # Some gradients, such as the key bias's, are 0 except for rounding. Give them a minimum scale.
    min_scale = torch.nn.utils.get_total_norm(expected.gradients.values()) / 100
    loss_scale = 2.0**10 if dtype == torch.float16 else 1.0
    trainer.gradients(*_local_batch(trainer, 0), loss_scale)
    errors = []
    for key, shard in trainer.shards.items():
        full = expected.gradients[config.canonical(key)]
        found = torch.zeros_like(shard) if shard.grad is None else shard.grad.float() / loss_scale
        errors.append(_tensor_error(found, piece_of(full, shard), full.norm().maximum(min_scale)))
    trainer.optimizer.zero_grad()
    return max(*errors, _history_error(_train(trainer), expected))


def ring_attention_error(dtype: torch.dtype) -> tuple[float, str]:
    """Compare the output and gradients at a realistic head size. Also return the kernel's name."""
    device, generator = init(), torch.Generator().manual_seed(0)
    length = 64 * dist.get_world_size()
    *full, grad = torch.randn(4, 2, 4, length, 64, generator=generator, device="cpu").to(dtype)
    inputs = [tensor.float().requires_grad_() for tensor in full]
    out = causal_attention(*inputs)
    expected = [out.detach(), *torch.autograd.grad(out, inputs, grad.float())]

    own = zigzag(length, dist.get_world_size())[dist.get_rank()]
    q, k, v = (tensor[:, :, own].to(device).requires_grad_() for tensor in full)
    out = ring_attention(q, k, v)
    found = [out, *torch.autograd.grad(out, (q, k, v), grad[:, :, own].to(device))]
    errors = [_tensor_error(a, b[:, :, own], b[:, :, own].norm()) for a, b in zip(found, expected)]
    return max(errors), kernel_for(q, k, v, causal=True)


def checkpoint_error(folder: Path, expected: Baseline) -> float:
    """Save after one step under ZeRO-3, and resume as a pipeline."""
    before = _trainer(DENSE, Layout(dp=2, zero=3))
    history = _train(before, [0])
    saved = checkpoint.save(before, checkpoint.Progress(step=1), folder)
    after = _trainer(DENSE, Layout(pp=2))
    step = checkpoint.load(after, saved).step
    return _history_error(history + _train(after, range(step, STEPS)), expected)
