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
from shardlab.show.style import BACKWARD, COMMUNICATION, FORWARD, OPTIMIZER


@family
def data_parallel_step(rng: random.Random) -> Calculation:
    ranks, b, m = rng.choice([4, 8, 16]), rng.choice([1, 2, 4]), rng.randint(2, 6)
    size, rate = draw_billions(rng, 1, 8), rng.choice([12.5, 25, 50])
    forward = 10 * rng.randint(3, 15)
    f = forward / 1000
    summing = 2 * (ranks - 1) / ranks * 2 * size / rate
    half_the_bytes = (3 * m - 2) * f + max(2 * f, summing / 2)
    every_time = m * (f + max(2 * f, summing))
    return calculation(
        f"**{ranks}** data-parallel ranks share a global batch of **{ranks * b * m}** sequences, "
        f"in microbatches of **{b}**. A microbatch's forward pass takes **{forward} ms**, and its "
        f"backward pass takes twice as long. The gradients of the **{size} billion** parameters "
        f"have 2 bytes each. A ring all-reduce sums them once per step, at **{rate:g} GB/s** with "
        "no latency. The buckets are small, so the all-reduce starts with the last backward pass "
        "and overlaps with it. How long is a step, without the optimizer?",
        measure="seconds",
        why=f"Each rank has {m} microbatches. Only the last backward pass overlaps with the "
        "all-reduce. Together, these two take as long as the longer one.",
        working=f"(3 * {m} - 2) * {forward} ms + max({2 * forward} ms, "
        f"2 * ({ranks} - 1) / {ranks} * {size} billion * 2 bytes / {rate:g} GB/s)",
        mistakes={
            "The all-reduce overlaps with the last backward pass.": 3 * m * f + summing,
            "A ring all-reduce sends 2(N - 1)/N of the bytes.": half_the_bytes,
            "The gradients are summed once per step, not once per microbatch.": every_time,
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
            add(compute, network, forward, f"F{i}", FORWARD)
            for _ in range(buckets):
                add(compute, network if waits else [], backward, f"B{i}", BACKWARD)
                if i in reduced:
                    add(network, compute, summing, "sum", COMMUNICATION)
        for _ in range(buckets * at_the_end):
            add(network, compute, summing, "sum", COMMUNICATION)
        add(compute, network, 4, "Adam", OPTIMIZER)
        return {"compute": compute, "network": network}

    return reading(
        rng,
        f"This is one data-parallel rank's step, with **{m}** microbatches and **{buckets}** "
        "buckets. Each B box computes the gradients of one bucket, and `sum` is an all-reduce. "
        "What does the code do?",
        {
            "It overlaps the all-reduces with the last backward pass, as it should": (
                lanes([m - 1]),
                "Then each bucket is all-reduced once, during the last backward pass.",
            ),
            "It waits for each all-reduce before it continues": (
                lanes([m - 1], waits=True),
                "Then the last backward pass has a gap for every all-reduce.",
            ),
            "It all-reduces only when the last backward pass is over": (
                lanes([], at_the_end=True),
                "Then no all-reduce starts before the last B box has ended.",
            ),
            "It all-reduces the gradients of every microbatch": (
                lanes(list(range(m))),
                "Then there is an all-reduce for each bucket in each microbatch.",
            ),
            "It all-reduces only the first microbatch's gradients": (
                lanes([0]),
                "Then the all-reduces run during the first backward pass, and later gradients stay "
                "local.",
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
    contract="Each rank starts with a different `weight`, and has microbatches of unequal "
    "sizes. All ranks should return rank 0's weight after one step of SGD, with a learning rate of "
    "{}, on the mean squared error of all the ranks' examples.",
    settings=(0.1, 0.2, 0.3, 0.4),
    case=_case,
    pitfalls=[
        Pitfall("the ranks start from different weights", "    dist.broadcast(weight, 0)\n", ""),
        Pitfall(
            "the loss is a mean of means, although the counts differ",
            ".sum() / count",
            ".mean() / (len(batches) * dist.get_world_size())",
        ),
        Pitfall(
            "the global count is assumed to be twice this rank's count",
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
