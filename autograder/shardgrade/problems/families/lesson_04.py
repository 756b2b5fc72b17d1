"""Model parallelism: what each stage holds, and the gradients that cross a stage boundary."""

import random
from itertools import combinations, pairwise
from typing import no_type_check

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardgrade.problems.families.sizes import draw_model
from shardgrade.problems.hunts import SETTING, Hunt, HuntCase, Pitfall, Randn
from shardgrade.problems.problem import Calculation, calculation, family


@family
def last_stage_memory(rng: random.Random) -> Calculation:
    model, p = draw_model(rng), rng.choice([2, 4, 8])
    blocks, table = 12 * model.width**2 * model.layers, model.vocab * model.width
    twice = 16 * (blocks / p + 2 * table)
    return calculation(
        f"A model has **{model.layers}** blocks of hidden size h = **{model.width:,}**, each "
        f"with 12h² parameters, and a vocabulary of **{model.vocab:,}**. Its head is tied "
        f"to its embedding, and it has no position embedding. It is split into **{p}** stages "
        "with equal numbers of blocks. At 16 bytes per parameter, "
        "how much training state does the last stage hold?",
        measure="bytes",
        why="The last stage has L/p blocks, and a full copy of the tied matrix for the head.",
        working=f"({model.layers} / {p} * 12 * {model.width}^2 + {model.vocab} * {model.width}) "
        "* 16 bytes",
        mistakes={
            "Tied or not, the last stage needs the matrix for its head.": 16 * blocks / p,
            "The head needs that matrix once. The embedding's copy is on the first stage.": twice,
            "That is the weights in fp32. Add the gradients and moments.": 4 * (blocks / p + table),
        },
    )


@family
def slowest_stage(rng: random.Random) -> Calculation:
    stages, each = 3, rng.randint(3, 4)
    times = [rng.randint(2, 9) for _ in range(stages * each - 1)] + [rng.randint(10, 19)]

    def totals(cuts: tuple[int, ...]) -> list[int]:
        return [sum(times[start:stop]) for start, stop in pairwise([0, *cuts, len(times)])]

    cuts = min(combinations(range(1, len(times)), stages - 1), key=lambda cuts: max(totals(cuts)))
    mean, equal_counts = sum(times) / stages / 1e3, max(totals((each, 2 * each))) / 1e3
    return calculation(
        f"A model's layers take **{', '.join(map(str, times))}** ms, in this order. Split it into "
        f"**{stages}** stages of consecutive layers, so that the slowest stage is as fast as it "
        "can be. How long does that stage take?",
        measure="seconds",
        why=f"Split after layers {cuts[0]} and {cuts[1]}, counting from 1. With any lower limit, "
        "filling each stage from the left as far as it goes needs a fourth stage.",
        working=f"max({', '.join(map(str, totals(cuts)))}) ms",
        mistakes={
            "That is the mean, which no partition of these layers reaches.": mean,
            "That gives each stage equally many layers, but not equal time.": equal_counts,
        },
    )


@no_type_check
def tied_stages(table: Tensor, tokens: Tensor, targets: Tensor) -> Tensor:
    table = table.clone().requires_grad_()
    if dist.get_rank() == 0:
        x = F.embedding(tokens, table)
        dist.send(x.detach(), 1)
        grad = torch.empty_like(x)
        dist.recv(grad, 1)
        x.backward(grad)
    else:
        x = table.new_empty(*targets.shape, table.size(1))
        dist.recv(x, 0)
        x.requires_grad_()
        y = x + F.scaled_dot_product_attention(x, x, x, is_causal=True)
        loss = F.cross_entropy((y @ table.T).mT, targets, ignore_index=SETTING, reduction="sum")
        (loss / (targets != SETTING).sum()).backward()
        dist.send(x.grad, 0)
    dist.all_reduce(table.grad)
    return table.grad


def _case(randn: Randn, padding: int) -> HuntCase:
    table, (tokens, targets) = randn(7, 4).requires_grad_(), randn(2, 2, 5, 7).argmax(-1)
    targets[0, 3:] = padding
    x = table[tokens]
    scores = (x @ x.mT / 2).masked_fill(torch.ones(5, 5).triu(1).bool(), -torch.inf)
    logits = (x + scores.softmax(-1) @ x) @ table.T
    loss = F.cross_entropy(logits.mT, targets, ignore_index=padding)
    (gradient,) = torch.autograd.grad(loss, table)
    return HuntCase([(table.detach(), tokens, targets)] * 2, [gradient] * 2)


HUNT = Hunt(
    program=tied_stages,
    contract="A language model has two stages. Rank 0 has the embedding. Rank 1 has a layer of "
    "causal attention, and a head that is tied to the embedding. A target of {} is padding. Both "
    "should return the gradient of the embedding matrix `table`, for the mean loss of "
    "predicting each real target from the tokens up to its position.",
    settings=(-1, -2, -9, -100),
    case=_case,
    pitfalls=[
        Pitfall(
            "the gradients of the tied copies are not summed",
            "    dist.all_reduce(table.grad)\n",
            "",
        ),
        Pitfall(
            "the gradients of the tied copies are averaged instead of summed",
            "dist.all_reduce(table.grad)",
            "dist.all_reduce(table.grad, dist.ReduceOp.AVG)",
        ),
        Pitfall("padding is counted in the loss", "(targets != SETTING).sum()", "targets.numel()"),
        Pitfall("attention is not causal", ", is_causal=True", ""),
    ],
)
