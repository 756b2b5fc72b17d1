"""ZeRO: what each stage holds and sends."""

import random
from typing import no_type_check

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardgrade.problems.families.sizes import BILLION, draw_billions
from shardgrade.problems.hunts import SETTING, Hunt, HuntCase, Pitfall, Randn
from shardgrade.problems.problem import Calculation, MultipleChoice, calculation, family
from shardgrade.problems.timelines import Bar, Lanes, reading
from shardlab.show.style import BACKWARD, COMMUNICATION, FORWARD, OPTIMIZER

_SHARDED = {1: 12, 2: 14, 3: 16}  # by stage: how many of a parameter's 16 bytes are sharded


@family
def zero_memory(rng: random.Random) -> Calculation:
    size, ranks = draw_billions(rng, 1, 70), rng.choice([4, 8, 16, 32, 64])
    stage = rng.randint(1, 3)
    sharded = _SHARDED[stage]
    shards = {1: "the optimizer's state", 2: "the gradients too", 3: "everything"}

    def held(sharded: int) -> float:
        return size * BILLION * (16 - sharded + sharded / ranks)

    mistakes = {
        f"That is ZeRO-{other}, which shards {shards[other]}.": held(_SHARDED[other])
        for other in _SHARDED
        if other != stage
    }
    return calculation(
        f"A model of **{size} billion** parameters trains with Adam in mixed precision: weights "
        "and gradients are in bf16, and the master weights and moments in fp32. How much of that "
        f"state does each of **{ranks}** ranks hold under **ZeRO-{stage}**?",
        measure="bytes",
        why=f"Of a parameter's 2 + 2 + 12 bytes, stage {stage} shards {sharded}.",
        working=f"{size} billion * ({16 - sharded} + {sharded} / {ranks}) bytes",
        mistakes=mistakes | {"The master weights are sharded with the moments.": held(sharded - 4)},
    )


@family
def zero_bytes(rng: random.Random) -> Calculation:
    size, ranks = draw_billions(rng, 1, 70), rng.choice([4, 8, 16, 32])
    stage, m = rng.randint(2, 3), rng.randint(3, 16)
    one = 2 * size * BILLION * (ranks - 1) / ranks
    passes = {2: m + 1, 3: 3 * m}
    why = {
        2: "Each microbatch's gradients are reduce-scattered, and the weights all-gathered once.",
        3: "Each microbatch all-gathers the weights twice, and reduce-scatters its gradients.",
    }
    return calculation(
        f"A model of **{size} billion** parameters trains on **{ranks}** ranks under "
        f"**ZeRO-{stage}**, with **{m}** microbatches on each. Weights and gradients are sent in "
        "bf16, around a ring. If the stage shards a tensor, its full copy is freed after use. How "
        "many bytes does a rank send in a step?",
        measure="bytes",
        why=f"{why[stage]} That makes {passes[stage]} model transfers. In each one, a rank "
        "sends (N - 1)/N of the model.",
        working=f"{passes[stage]} * ({ranks} - 1) / {ranks} * {size} billion * 2 bytes",
        mistakes={
            "That is for one microbatch. The others must communicate too.": stage * one,
            f"That is ZeRO-{5 - stage}.": passes[5 - stage] * one,
            "Check which collectives run for every microbatch.": 2 * m * one,
        },
    )


@family
def which_zero_stage(rng: random.Random) -> MultipleChoice | None:
    m, forward, passing = rng.randint(2, 3), rng.randint(5, 9), rng.randint(6, 9)
    looks = {
        "F": (forward, FORWARD),
        "B": (2 * forward, BACKWARD),
        "Adam": (7, OPTIMIZER),
        "all-\nreduce": (2 * passing, COMMUNICATION),
        "all-\ngather": (passing, COMMUNICATION),
        "reduce-\nscatter": (passing + 2, COMMUNICATION),
    }
    _, _, adam, reduce, gather, scatter = looks

    def lanes(labels: list[str]) -> Lanes:
        found: dict[str, list[Bar]] = {"compute": [], "network": []}
        now = 0
        for label in labels:
            time, color = looks[label]
            lane = "network" if color == COMMUNICATION else "compute"
            found[lane].append(Bar(now, now + time, label, color))
            now += time
        return found

    return reading(
        rng,
        f"This is one rank's step, with **{m}** microbatches and no overlap. The model is drawn as "
        "one layer. What is sharded?",
        {
            "Nothing: plain data parallelism": (
                lanes(["F", "B"] * m + [reduce, adam]),
                "Then one all-reduce comes before the optimizer, and nothing after it.",
            ),
            "The optimizer's state: ZeRO-1": (
                lanes(["F", "B"] * m + [scatter, adam, gather]),
                "Then the gradients are reduce-scattered once, and the new weights all-gathered.",
            ),
            "The gradients too: ZeRO-2": (
                lanes(["F", "B", scatter] * m + [adam, gather]),
                "Then every backward pass has a reduce-scatter, and there is one all-gather.",
            ),
            "The weights too, freed after every use: ZeRO-3": (
                lanes([gather, "F", gather, "B", scatter] * m + [adam]),
                "Then an all-gather comes before every forward and every backward pass.",
            ),
            "The weights too, but kept from a forward pass to its backward pass": (
                lanes([gather, "F", "B", scatter] * m + [adam]),
                "Then an all-gather comes before each forward pass, but not before a backward "
                "pass.",
            ),
        },
    )


@no_type_check
def sharded_clipped_step(weight: Tensor, grads: Tensor) -> Tensor:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    padding = (0, -len(weight) % ranks)
    mine = F.pad(weight, padding).chunk(ranks)[rank]
    total = torch.zeros_like(mine)
    for grad in grads:
        padded, shard = F.pad(grad, padding), torch.empty_like(mine)
        dist.reduce_scatter_single(shard, padded)
        total += shard / (ranks * len(grads))
    squares = total.square().sum()
    dist.all_reduce(squares)
    total *= min(1, SETTING / squares.sqrt())
    whole = mine.new_empty(ranks * len(mine))
    dist.all_gather_single(whole, mine - total)
    return whole[: len(weight)]


def _case(randn: Randn, limit: float) -> HuntCase:
    weight, grads = randn(10), 10 * randn(4, 3, 10)
    mean = grads.mean((0, 1))
    expected = weight - mean * min(1, limit / mean.norm().item())
    transfers, transfer_bytes, norm_bytes = 3 + 1, 9 * 8, 16
    max_bytes = transfers * transfer_bytes + norm_bytes
    return HuntCase([(weight, own) for own in grads], [expected] * 4, max_bytes)


HUNT = Hunt(
    program=sharded_clipped_step,
    contract="This is ZeRO-2 for one flat `weight`, where `grads` has this rank's gradient for "
    "each of m microbatches. Every rank should return the weight minus the mean of all the "
    "gradients, with that mean clipped to a norm of {}. Apart from the norm, it should send no "
    "more than m + 1 model transfers.",
    settings=(0.1, 0.2, 0.3, 0.4),
    case=_case,
    pitfalls=[
        Pitfall("only the last microbatch's gradient is kept", "total += shard", "total = shard"),
        Pitfall("each shard is clipped by its own norm", "    dist.all_reduce(squares)\n", ""),
        Pitfall(
            "every rank gets the full gradient, and then takes its shard",
            "        dist.reduce_scatter_single(shard, padded)\n",
            "        dist.all_reduce(padded)\n        shard.copy_(padded.chunk(ranks)[rank])\n",
        ),
    ],
)
