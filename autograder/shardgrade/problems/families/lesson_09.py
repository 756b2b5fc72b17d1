"""Zero bubble and DualPipe: the backward pass, split into input and weight gradients."""

import random
from typing import no_type_check

import torch
import torch.distributed as dist
from torch import Tensor

from shardgrade.problems.hunts import SETTING, Hunt, HuntCase, Pitfall, Randn
from shardgrade.problems.problem import Calculation, MultipleChoice, calculation, family
from shardgrade.problems.timelines import of_schedule, reading
from shardlab.schedule import Costs, generate


@family
def zero_bubble_step(rng: random.Random) -> Calculation:
    p = rng.choice([4, 6, 8, 12, 16])
    m, w = p * rng.randint(2, 3), rng.randint(5, 40)
    f, i = w + rng.randint(1, 20), w + rng.randint(1, 20)
    work = m * (f + i + w)
    unsplit = (work + (p - 1) * (f + i + w)) / 1000
    return calculation(
        f"**{p}** equal stages run **{m}** microbatches under ZB-1P, which holds no more "
        f"activations than 1F1B. A stage's forward pass takes **{f} ms**. Its backward pass takes "
        f"**{i} ms** for the input and **{w} ms** for the weights. Messages take no time. How "
        "long is a step?",
        measure="seconds",
        why="A rank works for m(F + I + W). Only F and I delay other ranks. Deferred W actions "
        "fill part of that wait, which leaves a bubble of (p - 1)(F + I - W).",
        working=f"({m} * ({f} + {i} + {w}) + ({p} - 1) * ({f} + {i} - {w})) ms",
        mistakes={
            "That is 1F1B, which does not split the backward pass.": unsplit,
            "Within 1F1B's memory some of the bubble stays.": work / 1000,
            "Deferred W actions also fill part of the wait.": (work + (p - 1) * (f + i)) / 1000,
        },
    )


@family
def which_split_schedule(rng: random.Random) -> MultipleChoice | None:
    p, m = rng.choice([(2, 4), (2, 6), (4, 8), (4, 8)])
    unit = rng.randint(1, 9)
    costs = Costs(F=unit, I=unit, W=unit)
    tells = {
        "1F1B": ("1f1b", "1F1B splits no backward pass, and overlaps no actions."),
        "ZB-1P": ("zb1p", "In that schedule, a rank has one stage, and splits every B."),
        "ZB-V": (
            "zbv",
            "In ZB-V, rank 0 has the first and the last of 2p stages, and runs no pairs.",
        ),
        "DualPipe": (
            "dualpipe",
            "DualPipe has two copies of p stages, so the first and last ranks start at time 0.",
        ),
        "DualPipe-V": (
            "dualpipev",
            "In DualPipe-V, rank 0 has the first and the last of 2p stages, and runs pairs.",
        ),
    }
    return reading(
        rng,
        f"**{p}** ranks run **{m}** microbatches. A box gives the action and its microbatch, and "
        "below that its stage. A + joins two actions that overlap. Which schedule is it?",
        {
            title: (of_schedule(generate(name, p, m), costs, with_stages=True), advice)
            for title, (name, advice) in tells.items()
        },
    )


@no_type_check
def deferred_weight_gradient(weight: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
    hidden = (batch @ weight).tanh()
    y = hidden @ weight
    total, deferred = torch.zeros_like(weight), []
    # I
    grad = SETTING * y
    deferred.append((hidden, grad))
    grad = (grad @ weight.T) * (1 - hidden**2)
    deferred.append((batch, grad))
    grad_batch = grad @ weight.T
    # W
    for x, grad in deferred:
        total += x.T @ grad
    dist.all_reduce(total)
    return grad_batch, total


def _case(randn: Randn, factor: int) -> HuntCase:
    weight, batches = (0.5 * randn(4, 4)).requires_grad_(), randn(2, 3, 4).requires_grad_()
    loss = factor / 2 * ((batches @ weight).tanh() @ weight).square().sum()
    for_inputs, for_weight = torch.autograd.grad(loss, (batches, weight))
    args = [(weight.detach(), batch) for batch in batches.detach()]
    return HuntCase(args, [(own, for_weight) for own in for_inputs])


_W = "    # W\n    for x, grad in deferred:\n        total += x.T @ grad\n"
_SUM = "    dist.all_reduce(total)\n"
HUNT = Hunt(
    program=deferred_weight_gradient,
    contract="A stage uses one weight twice: y = tanh(batch @ weight) @ weight. A rank's loss is "
    "{} times half the sum of y's squares, and its backward is split into I and W. Each "
    "data-parallel rank should return its own batch's gradient, and the weight's gradient summed "
    "over the ranks.",
    settings=range(2, 6),
    case=_case,
    pitfalls=[
        Pitfall(
            "I already adds a part of the weight's gradient, which W adds again",
            "    deferred.append((batch, grad))\n",
            "    deferred.append((batch, grad))\n    total.addmm_(batch.T, grad)\n",
        ),
        Pitfall(
            "all of W runs once for each use of the weight",
            "    for x, grad in deferred:\n        total += x.T @ grad\n",
            "    for _ in deferred:\n        total += sum(x.T @ grad for x, grad in deferred)\n",
        ),
        Pitfall("the ranks sum the gradient before W has made it", _W + _SUM, _SUM + _W),
        Pitfall("one use of the weight overwrites the other's gradient", "total +=", "total ="),
    ],
)
