"""Data parallelism: accumulation, buckets and overlap."""

import random
from typing import no_type_check

import torch
import torch.distributed as dist
from torch import Tensor

from shardgrade.problems.families.sizes import draw_billions
from shardgrade.problems.hunts import SETTING, Hunt, HuntCase, Pitfall, Randn
from shardgrade.problems.problem import Calculation, MultipleChoice, calculation, family
from shardgrade.problems.timelines import Bar, Lanes, reading
from shardlab.show.style import BLUE, GREEN, ORANGE, PINK


@family
def data_parallel_step(rng: random.Random) -> Calculation:
    ranks, b, m = rng.choice([4, 8, 16]), rng.choice([1, 2, 4]), rng.randint(2, 6)
    size, rate = draw_billions(rng, 1, 8), rng.choice([12.5, 25, 50])
    forward = 10 * rng.randint(3, 15)
    f = forward / 1000
    summing = 2 * (ranks - 1) / ranks * 2 * size / rate
    return calculation(
        f"**{ranks}** data-parallel ranks share a global batch of **{ranks * b * m}** sequences, "
        f"in microbatches of **{b}**. A microbatch's forward takes **{forward} ms**, and its "
        f"backward twice that. The gradients of the **{size} billion** parameters have 2 bytes "
        f"each, and are summed once a step by a ring all-reduce at **{rate:g} GB/s**, with no "
        "latency. The buckets are small, so the all-reduce begins with the last backward and "
        "runs beside it. How long is a step, without the optimizer?",
        measure="seconds",
        why=f"Each rank has {m} microbatches. All but the last backward come first, and then that "
        "backward and the all-reduce together take as long as the longer of the two.",
        working=f"(3 * {m} - 2) * {forward} ms + max({2 * forward} ms, "
        f"2 * ({ranks} - 1) / {ranks} * {size} billion * 2 bytes / {rate:g} GB/s)",
        mistakes={
            "The all-reduce runs beside the last backward, not after it.": 3 * m * f + summing,
            "A ring all-reduce sends 2(N - 1)/N of the bytes.": (3 * m - 2) * f
            + max(2 * f, summing / 2),
            "The gradients are summed once a step, not for each microbatch.": m
            * (f + max(2 * f, summing)),
        },
    )


@family
def when_gradients_travel(rng: random.Random) -> MultipleChoice | None:
    m, buckets = rng.randint(2, 3), rng.randint(2, 4)
    forward, backward = rng.randint(3, 5), rng.randint(3, 4)
    summing = rng.randint(3, backward + 1)

    def lanes(reduced: list[int], waits: bool = False, at_the_end: bool = False) -> Lanes:
        compute: list[Bar] = []
        network: list[Bar] = []

        def add(lane: list[Bar], after: list[Bar], time: int, label: str, color: str) -> None:
            start = max((bars[-1].end for bars in (lane, after) if bars), default=0)
            lane.append(Bar(start, start + time, label, color))

        for i in range(m):
            add(compute, network, forward, f"F{i}", BLUE)
            for _ in range(buckets):
                add(compute, network if waits else [], backward, f"B{i}", ORANGE)
                if i in reduced:
                    add(network, compute, summing, "sum", GREEN)
        for _ in range(buckets * at_the_end):
            add(network, compute, summing, "sum", GREEN)
        add(compute, network, 4, "Adam", PINK)
        return {"compute": compute, "network": network}

    return reading(
        rng,
        f"This is one data-parallel rank's step, with **{m}** microbatches and **{buckets}** "
        "buckets. Each box of a backward fills one bucket, and `sum` is a bucket's all-reduce. "
        "What does the code do?",
        {
            "It overlaps the sums with the last backward, as it should": (
                lanes([m - 1]),
                "Then each bucket is summed once, while the last backward goes on.",
            ),
            "It waits for each sum before it goes on": (
                lanes([m - 1], waits=True),
                "Then the last backward has a gap for every sum.",
            ),
            "It sums only when the backward is over": (
                lanes([], at_the_end=True),
                "Then no sum begins before the last box of the backward has ended.",
            ),
            "It sums after every microbatch": (
                lanes(list(range(m))),
                "Then there is a sum for each bucket in each microbatch.",
            ),
            "It sums only the first microbatch's gradients": (
                lanes([0]),
                "Then the sums come during the first backward, and later gradients stay local.",
            ),
        },
    )


@no_type_check
def one_sgd_step(weight: Tensor, batches: list[tuple[Tensor, Tensor]]) -> Tensor:
    weight = weight.clone()
    dist.broadcast(weight, 0)
    weight.requires_grad_()
    count = torch.tensor(sum(len(y) for _, y in batches))
    dist.all_reduce(count)
    for x, y in batches:
        loss = (x @ weight - y).square().sum() / count
        loss.backward()
    dist.all_reduce(weight.grad)
    return weight.detach() - SETTING * weight.grad


def _case(randn: Randn, rate: float) -> HuntCase:
    weights = randn(3, 4)
    batches = [[(randn(n, 4), randn(n)) for n in sizes] for sizes in [(2, 5), (3, 1), (4, 2)]]
    x, y = map(torch.cat, zip(*(batch for own in batches for batch in own)))
    gradient = 2 * x.T @ (x @ weights[0] - y) / len(y)
    return HuntCase(list(zip(weights, batches)), [weights[0] - rate * gradient] * 3)


HUNT = Hunt(
    program=one_sgd_step,
    contract="Each rank comes with a `weight` of its own seed, and with microbatches of unequal "
    "sizes. All should return rank 0's weight after one step of SGD, with a learning rate of {}, "
    "on the mean squared error of all the ranks' examples.",
    settings=(0.1, 0.2, 0.3, 0.4),
    case=_case,
    pitfalls=[
        Pitfall("the ranks start from different weights", "    dist.broadcast(weight, 0)\n", ""),
        Pitfall(
            "the loss is a mean of means, though the counts differ",
            ".sum() / count",
            ".mean() / (len(batches) * dist.get_world_size())",
        ),
        Pitfall(
            "the global count is taken to be twice this rank's",
            "dist.all_reduce(count)",
            "count *= 2",
        ),
        Pitfall(
            "only the first microbatch's gradient is summed across the ranks",
            "    dist.all_reduce(weight.grad)",
            "        if x is batches[0][0]:\n            dist.all_reduce(weight.grad)",
        ),
    ],
)
FAMILIES = (data_parallel_step, when_gradients_travel, HUNT.family)
