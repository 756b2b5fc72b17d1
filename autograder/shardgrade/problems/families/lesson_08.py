"""Interleaving: several stages on a rank."""

import random
from typing import no_type_check

import torch
import torch.distributed as dist
from torch import Tensor

from shardgrade.problems.hunts import SETTING, Hunt, HuntCase, Pitfall, Randn
from shardgrade.problems.problem import Calculation, MultipleChoice, calculation, family
from shardgrade.problems.timelines import of_schedule, reading
from shardlab.schedule import Costs, Schedule, generate


@family
def interleaved_step(rng: random.Random) -> Calculation:
    p, v = rng.choice([4, 6, 8, 12, 16]), rng.randint(2, 4)
    m, forward = p * rng.randint(1, 4), 6 * rng.randint(2, 20)
    both = 3 * forward / 1000
    return calculation(
        f"**{p}** ranks run the interleaved schedule, with **{v}** chunks on each and **{m}** "
        "microbatches. A microbatch's forward pass through all of one rank's chunks takes "
        f"**{forward} ms** in total, and its backward pass twice that. Messages take no "
        "time. How long is a step?",
        measure="seconds",
        why="A rank works for m(F + B). It is idle for (p - 1)(F + B)/v.",
        working=f"({m} + ({p} - 1) / {v}) * 3 * {forward} ms",
        mistakes={
            "That is plain 1F1B. Chunks make the bubble smaller.": (m + p - 1) * both,
            "Chunks shrink the bubble, but not the work.": (m + p - 1) * both / v,
            "The time given is for all of a rank's chunks together.": (m * v + p - 1) * both,
            "That is the bubble alone.": (p - 1) / v * both,
        },
    )


@family
def which_placement(rng: random.Random) -> MultipleChoice | None:
    p, m = rng.choice([(2, 4), (2, 6), (3, 6)])
    forward = rng.randint(2, 8)
    chunk = Costs(F=forward, B=rng.randint(forward + 1, 2 * forward))
    plain = generate("1f1b", p, m)
    side_by_side = [
        [
            f"{2 * rank + place}{kind}{i}"
            for _, kind, i in plain.actions(rank)
            for place in ((0, 1) if kind == "F" else (1, 0))
        ]
        for rank in range(p)
    ]
    return reading(
        rng,
        f"**{p}** ranks run **{m}** microbatches. A box gives the action and its microbatch, and "
        "below that its stage. Which schedule is it?",
        {
            "Interleaved 1F1B, depth first": (
                of_schedule(generate("interleaved", p, m, chunks=2), chunk, with_stages=True),
                "Then rank r has stages r and r + p, and changes chunk after p microbatches.",
            ),
            "Looped, breadth first": (
                of_schedule(generate("looped-bfs", p, m, chunks=2), chunk, with_stages=True),
                "Then a rank takes every microbatch through one chunk before the next chunk.",
            ),
            "Two chunks per rank, placed next to each other": (
                of_schedule(Schedule.parse(side_by_side), chunk, with_stages=True),
                "Then rank 0 has stages 0 and 1, and the bubble is as large as with no chunks.",
            ),
            "1F1B with one stage per rank": (
                of_schedule(plain, chunk.scaled(2), with_stages=True),
                "In that schedule, a rank has one stage, and alternates F and B.",
            ),
            "GPipe with one stage per rank": (
                of_schedule(generate("gpipe", p, m), chunk.scaled(2), with_stages=True),
                "In that schedule, a rank has one stage, and runs every F first.",
            ),
        },
    )


@no_type_check
def ring_of_chunks(layers: Tensor, batch: Tensor) -> Tensor:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    before, after, last = (rank - 1) % ranks, (rank + 1) % ranks, len(layers) - 1
    weights = [layers[chunk * ranks + rank].clone().requires_grad_() for chunk in range(SETTING)]
    saved = []
    for stage, weight in zip(range(rank, len(layers), ranks), weights):
        x = batch.clone()
        if stage > 0:
            dist.recv(x, before)
        y = (x.requires_grad_() @ weight).tanh()
        if stage < last:
            dist.send(y.detach(), after)
        saved.append((stage, x, y))
    for stage, x, y in reversed(saved):
        grad = torch.ones_like(y)
        if stage < last:
            dist.recv(grad, after)
        y.backward(grad)
        if stage > 0:
            dist.send(x.grad, before)
    return torch.stack([weight.grad for weight in weights])


def _case(randn: Randn, chunks: int) -> HuntCase:
    layers, batch = (0.6 * randn(3 * chunks, 4, 4)).requires_grad_(), randn(2, 4)
    y = batch
    for layer in layers:
        y = (y @ layer).tanh()
    (gradients,) = torch.autograd.grad(y.sum(), layers)
    return HuntCase([(layers.detach(), batch)] * 3, [gradients[rank::3] for rank in range(3)])


HUNT = Hunt(
    program=ring_of_chunks,
    contract="A model is a chain of `layers`, each tanh(x @ layer), and its loss is the sum of "
    "its output. The layers are interleaved over the ranks, {} to each, and one microbatch goes "
    "forward and back. A rank should return the gradients of its own layers, in the model's "
    "order.",
    settings=range(2, 5),
    case=_case,
    pitfalls=[
        Pitfall(
            "a rank takes layers that are next to each other",
            "layers[chunk * ranks + rank]",
            "layers[rank * SETTING + chunk]",
        ),
        Pitfall("the backward pass does not reverse the chunks", "reversed(saved)", "saved"),
        Pitfall(
            "gradients are sent in the same direction as activations",
            "dist.send(x.grad, before)",
            "dist.send(x.grad, after)",
        ),
    ],
)
