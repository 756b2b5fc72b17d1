"""Trying a machine: every scheme against one plain process, and the speed of its links."""

import io
import math
import time
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardlab.model import GPT, PRESETS, Config, set_balance_weight, text_batch, token_loss
from shardlab.ranks import RankError, init, launch
from shardlab.train import Layout, Trainer
from shardlab.train.trainer import BALANCE_COEFFICIENT

BATCH, SEQ, STEPS, RATE = 4, 32, 3, 1e-3
TOLERANCE = 1e-4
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


class Finding(NamedTuple):
    error: float | None  # the largest relative one, in the loss or the gradient norm of any step
    trouble: str  # empty if all is well


def plain_model(config: Config) -> GPT:
    model = GPT(config)
    set_balance_weight(model, BALANCE_COEFFICIENT / BATCH)
    return model


def plain_backward(model: GPT, step: int) -> float:
    tokens, targets = text_batch(step, BATCH, SEQ)
    loss = token_loss(model(tokens), targets) / targets.numel()
    loss.backward()
    return loss.item()


@cache
def _one_process(config: Config) -> list[float]:
    model, history = plain_model(config), []
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    for step in range(STEPS):
        loss = plain_backward(model, step)
        squares = sum(
            p.grad.double().square().sum().item() for p in model.parameters() if p.grad is not None
        )
        history += [loss, squares**0.5]
        optimizer.step()
        optimizer.zero_grad()
    return history


def own_rows(trainer: Trainer, step: int) -> tuple[Tensor, Tensor]:
    """This rank's tokens and targets."""
    mine = slice(trainer.mesh.dp.rank(), None, trainer.layout.dp)
    tokens, targets = text_batch(step, BATCH, SEQ, device=trainer.device)
    return tokens[mine], targets[mine]


def history(trainer: Trainer, steps: Iterable[int] = range(STEPS)) -> list[float]:
    """Each step's loss, and then its gradient norm."""
    return [value for step in steps for value in trainer.step(*own_rows(trainer, step), RATE)]


def distance(config: Config, found: list[float]) -> float:
    """The largest relative error in a `history`. It is infinite if any value is not a number."""
    errors = [abs(value / right - 1) for value, right in zip(found, _one_process(config))]
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


def _train(config: Config, layout: Layout) -> list[float]:
    return history(Trainer(config, layout, init(), batch=BATCH, seq=SEQ))


def try_case(name: str, backend: str, share_gpu: bool = False) -> Finding:
    config, layout = CASES[name]
    try:
        with redirect_stdout(io.StringIO()):  # the report says once that ranks share a GPU
            run = launch(
                _train,
                config,
                layout,
                ranks=layout.ranks,
                backend=backend,
                share_gpu=share_gpu,
                timeout=180,
            )
    except RankError as error:
        return Finding(None, str(error))
    worst = max(distance(config, found) for found in run.results)
    differs = [] if worst <= TOLERANCE else [f"It is further than {TOLERANCE:g} from one process."]
    return Finding(worst, "\n".join(differs + run.warnings))


def _time_all_reduce(sizes: list[int]) -> list[float]:
    device, best = init(), []
    for size in sizes:
        x, times = torch.zeros(size // 4, device=device), []
        for _ in range(20):
            start = time.perf_counter()
            dist.all_reduce(x)
            x[0].item()  # on a GPU, this is what waits
            times.append(time.perf_counter() - start)
        best.append(min(times))
    return best


def measure_links(ranks: int, backend: str) -> tuple[float, float]:
    """The seconds of the smallest all-reduce, and the ring's bytes a second in a large one."""
    large = 2**28 if backend == "nccl" else 2**24
    run = launch(
        _time_all_reduce, [4, large], ranks=ranks, backend=backend, referee=False, timeout=60
    )
    latency, seconds = map(max, zip(*run.results))
    return latency, 2 * (ranks - 1) / ranks * large / seconds
