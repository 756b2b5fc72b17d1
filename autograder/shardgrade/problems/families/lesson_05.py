"""GPipe: microbatches and the bubble."""

import math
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
def microbatches_needed(rng: random.Random) -> Calculation:
    p, percent = rng.randint(3, 32), rng.randint(4, 30)
    of_busy_time = math.ceil((p - 1) * 100 / percent)
    return calculation(
        f"GPipe runs on **{p}** equal stages, and messages take no time. What is the smallest "
        f"number of microbatches with which a rank is idle for at most **{percent}%** of the step?",
        measure="count",
        why="A rank is idle for (p - 1)/(m + p - 1) of the step. Solve that for m, and round up.",
        working=f"ceil(({p} - 1) * (100 - {percent}) / {percent})",
        mistakes={
            "(p - 1)/m is a fraction of the busy time, not of the step.": of_busy_time,
            "A rank waits for p - 1 stages, not p.": math.ceil(p * (100 - percent) / percent),
        },
    )


@family
def what_slows_gpipe(rng: random.Random) -> MultipleChoice | None:
    p, m, forward = rng.randint(3, 5), rng.randint(3, 5), rng.randint(2, 6)
    gpipe, slow = generate("gpipe", p, m), rng.randrange(p)
    forwards = [forward * (2 if stage == slow else 1) for stage in range(p)]
    plain = Costs(F=forward, B=2 * forward)
    # Rank `slow` runs its forward passes in reverse order, so it waits for all of its inputs.
    crossed = [
        [f"{r}F{i}" for i in (reversed(range(m)) if r == slow else range(m))]
        + [str(action) for action in gpipe.actions(r) if action.kind == "B"]
        for r in range(p)
    ]
    return reading(
        rng,
        f"GPipe should run here on **{p}** equal stages with **{m}** microbatches. A forward pass "
        f"should take **{forward} ms**, a backward pass twice that, and a message no time. What "
        "happened?",
        {
            "Nothing: this is GPipe's own bubble": (
                of_schedule(gpipe, plain),
                "Then the step takes (m + p - 1)(F + B), with no gap between forward passes.",
            ),
            "One stage is slower than the others": (
                of_schedule(gpipe, Costs(F=forwards, B=[2 * time for time in forwards])),
                "Then one rank's boxes are longer, and the later ranks wait for it.",
            ),
            "Messages are slow": (
                of_schedule(gpipe, Costs(F=forward, B=2 * forward, p2p=forward)),
                "Then the boxes keep their length, but each begins well after its input was ready.",
            ),
            "Every stage recomputes its activations": (
                of_schedule(gpipe, Costs(F=forward, B=3 * forward)),
                "Then each backward pass repeats the forward pass, so it takes 3F and not 2F.",
            ),
            "One rank runs its forward passes in another order": (
                of_schedule(Schedule.parse(crossed), plain),
                "Then one rank's numbers are reversed, and other ranks wait for all of its "
                "forward passes.",
            ),
        },
    )


@no_type_check
def two_stage_gpipe(weight: Tensor, batch: Tensor) -> Tensor:
    is_first, weight = dist.get_rank() == 0, weight.clone().requires_grad_()
    saved = []
    for x in batch.tensor_split(SETTING):
        if not is_first:
            x = torch.empty_like(x)
            dist.recv(x, 0)
            x.requires_grad_()
        y = (x @ weight).tanh()
        if is_first:
            dist.send(y.detach(), 1)
        saved.append((x, y))
    for x, y in saved:
        if is_first:
            grad = torch.empty_like(y)
            dist.recv(grad, 1)
            y.backward(grad)
        else:
            (y.square().sum() / len(batch)).backward()
            dist.send(x.grad, 0)
    return weight.grad


def _case(randn: Randn, microbatches: int) -> HuntCase:
    weights, batch = (0.5 * randn(2, 4, 4)).requires_grad_(), randn(11, 4)
    y = ((batch @ weights[0]).tanh() @ weights[1]).tanh()
    (gradients,) = torch.autograd.grad(y.square().sum(1).mean(), weights)
    return HuntCase([(weight, batch) for weight in weights.detach()], list(gradients))


HUNT = Hunt(
    program=two_stage_gpipe,
    contract="Two ranks each hold a layer, tanh(x @ weight), and run GPipe on a batch of any "
    "size in {} microbatches. The loss is the mean, over the batch's samples, of the output's sum "
    "of squares. Each rank should return its weight's gradient.",
    settings=range(2, 6),
    case=_case,
    pitfalls=[
        Pitfall(
            "each microbatch's loss is divided by its own size, and not by the batch size",
            "/ len(batch)",
            "/ len(y)",
        ),
        Pitfall(
            "the gradient is zeroed between microbatches",
            "    for x, y in saved:\n",
            "    for x, y in saved:\n        weight.grad = None\n",
        ),
        Pitfall(
            "samples are dropped when the microbatches do not divide the batch",
            "batch.tensor_split(SETTING)",
            "batch.split(len(batch) // SETTING)[:SETTING]",
        ),
    ],
)
