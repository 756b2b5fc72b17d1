"""Time a step of GPT-2 on one device, with `Trainer` and with a plain PyTorch loop."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from shardlab.model import GPT, Config, text_batch
from shardlab.ranks import clock, init
from shardlab.train import Layout, Trainer

GPT2 = Config(vocab=50257, positions=1024, layers=12, width=768, heads=12)
MAX_OVERHEAD = 0.05  # as a fraction of the plain loop's time
LR = 1e-5

Step = Callable[[Tensor, Tensor], object]


def sizes(on_gpu: bool) -> tuple[int, int, int]:
    """Return the batch size, the sequence length, and the number of timed steps."""
    return (4, 1024, 7) if on_gpu else (1, 128, 11)


def plain_loop(model: GPT, dtype: torch.dtype) -> Step:
    """Return a step with autocast, gradient clipping and fused AdamW, on the model's device."""
    device = next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    def step(tokens: Tensor, targets: Tensor) -> float:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.item()

    return step


def contenders(device: torch.device, dtype: torch.dtype) -> list[Step]:
    """Return two step functions: the trainer's, and the plain loop's."""
    batch, seq, _ = sizes(device.type == "cuda")
    trainer = Trainer(GPT2, Layout(), device, batch=batch, seq=seq, dtype=dtype, clip=1.0)
    return [partial(trainer.step, lr=LR), plain_loop(GPT(GPT2).to(device), dtype)]


def step_times(dtype: torch.dtype) -> list[float]:
    """Return the median step times of the trainer and the plain loop, which alternate."""
    device = init()
    batch, seq, timed = sizes(device.type == "cuda")
    both = contenders(device, dtype)
    times: list[list[float]] = [[], []]
    for step in range(2 + timed):  # the first two steps are warm-up
        data = text_batch(step, batch, seq, device=device)
        for contender, seconds in zip(both, times):
            start = clock(meet=False)
            contender(*data)
            seconds.append(clock(meet=False) - start)
    return [statistics.median(seconds[2:]) for seconds in times]
