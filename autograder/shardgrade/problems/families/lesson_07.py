"""PipeDream: stale weights, and the versions that are kept."""

import random
from typing import no_type_check

import torch
from torch import Tensor

from shardgrade.problems.families.sizes import BILLION, draw_billions
from shardgrade.problems.hunts import SETTING, Hunt, HuntCase, Pitfall, Randn
from shardgrade.problems.problem import Calculation, calculation, family


@family
def stashed_weights(rng: random.Random) -> Calculation:
    size, p = draw_billions(rng, 3, 70), rng.choice([6, 8, 12, 16])
    rank, one = rng.randint(1, p - 4), 2 * size * BILLION / p
    return calculation(
        f"PipeDream trains a model of **{size} billion** parameters on **{p}** equal stages. It "
        "updates after every backward pass. A rank keeps one version of its weights, in bf16, for "
        "each microbatch that it has in flight. PipeDream-2BW would keep fewer. How much memory "
        f"for weights would that save on rank **{rank}**, where the first is rank 0?",
        measure="bytes",
        why="Under 1F1B, rank r has p - r microbatches in flight. 2BW keeps two versions.",
        working=f"({p} - {rank} - 2) * {size} billion / {p} * 2 bytes",
        mistakes={
            "That is all of PipeDream's versions, and not the saving.": (p - rank) * one,
            "2BW keeps two versions, and rank r has p - r in flight.": (p - rank - 1) * one,
            "A version has only this stage's weights.": (p - rank - 2) * one * p,
        },
    )


@family
def updates_seen(rng: random.Random) -> Calculation:
    p = rng.randint(4, 16)
    rank, i = rng.randint(1, p - 2), rng.randint(p + 2, 200)
    return calculation(
        f"PipeDream runs 1F1B with no flush on **{p}** stages, and a rank updates its weights "
        f"right after each backward pass. How many updates has rank **{rank}** made when it "
        f"begins the forward pass of microbatch **{i}**? Ranks and microbatches count from 0.",
        measure="count",
        why="Rank r begins with p - r forward passes. After those, one update comes before each "
        "forward pass. So microbatch p - r sees one update.",
        working=f"{i} - ({p} - {rank} - 1)",
        mistakes={
            "That is the last rank, whose weights are never stale.": i,
            "That is rank 0. A later rank has a shorter warm-up.": i - (p - 1),
            "Off by one: the last microbatch to see no update is p - r - 1.": i - (p - rank),
            "The warm-up is longest on the first rank, and not on the last.": i - rank,
        },
    )


@no_type_check
def stashing_sgd(weight: Tensor, batches: Tensor) -> Tensor:
    weight, in_flight = weight.clone(), []
    for i in range(len(batches) + SETTING):
        if i < len(batches):
            hidden = (batches[i] @ weight).tanh()
            in_flight.append((batches[i], hidden, hidden @ weight, weight.clone()))
        if i >= SETTING:
            x, hidden, y, stashed = in_flight.pop(0)
            grad_hidden = y @ stashed.T
            weight -= 0.02 * (hidden.T @ y + x.T @ (grad_hidden * (1 - hidden**2)))
    return weight


def _case(randn: Randn, delay: int) -> HuntCase:
    versions, batches = [0.5 * randn(4, 4)], randn(8, 3, 4)
    for i, x in enumerate(batches):
        seen = versions[max(0, i - delay)].clone().requires_grad_()
        (gradient,) = torch.autograd.grad(((x @ seen).tanh() @ seen).square().sum() / 2, seen)
        versions.append(versions[-1] - 0.02 * gradient)
    return HuntCase([(versions[0], batches)], [versions[-1]])


HUNT = Hunt(
    program=stashing_sgd,
    contract="One stage of PipeDream computes y = tanh(x @ weight) @ weight, with a loss of half "
    "the sum of y's squares. Batch i's backward pass follows the forward pass of batch "
    "i + {}. Each update should subtract 0.02 times the oldest batch's true gradient, at the "
    "weights that its forward pass used. It returns the last weights.",
    settings=range(1, 5),
    case=_case,
    pitfalls=[
        Pitfall(
            "the stash is not a copy, so the backward pass uses newer weights",
            "weight, weight.clone()))",
            "weight, weight.detach()))",
        ),
        Pitfall(
            "the backward pass uses the newest stash, and not its own",
            "x, hidden, y, stashed = in_flight.pop(0)",
            "stashed = in_flight[-1][-1]\n            x, hidden, y, _ = in_flight.pop(0)",
        ),
        Pitfall(
            "the newest microbatch runs its backward pass, instead of the oldest",
            "in_flight.pop(0)",
            "in_flight.pop()",
        ),
    ],
)
