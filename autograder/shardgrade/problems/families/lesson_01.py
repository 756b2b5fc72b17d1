"""Collectives: what they cost, and how they look."""

import math
import random
from typing import no_type_check

import torch
import torch.distributed as dist
from torch import Tensor

from shardgrade.problems.families.sizes import GB, MB
from shardgrade.problems.hunts import SETTING, Hunt, HuntCase, Pitfall, Randn
from shardgrade.problems.problem import Calculation, MultipleChoice, calculation, family
from shardgrade.problems.timelines import Bar, Lanes, by_rank, reading
from shardlab.show.style import GREEN


@family
def ring_time(rng: random.Random) -> Calculation:
    p, size = rng.choice([4, 6, 8, 12, 16, 24, 32]), rng.randint(4, 200)
    latency, rate = rng.randint(10, 60), rng.choice([12.5, 25, 50, 100])
    alpha, whole = latency * 1e-6, size * MB / (rate * GB)
    return calculation(
        f"**{p}** ranks sum a tensor of **{size} MB** by a ring all-reduce. A message takes "
        f"**{latency} µs** plus its size over **{rate} GB/s**, and a rank can send and receive at "
        "once. How long does the all-reduce take?",
        measure="seconds",
        why="A reduce-scatter and an all-gather take p - 1 rounds each, and a round moves 1/p of "
        "it.",
        working=f"2 * ({p} - 1) * ({latency} µs + {size} MB / {p} / {rate} GB/s)",
        mistakes={
            "That is only the reduce-scatter. An all-gather follows.": (p - 1)
            * (alpha + whole / p),
            "A round moves one piece, and not the whole tensor.": 2 * (p - 1) * (alpha + whole),
            "Every round pays the latency.": 2 * (p - 1) * whole / p,
            "A rank has its own piece already: each half has p - 1 rounds.": 2
            * (p * alpha + whole),
        },
    )


@family
def which_collective(rng: random.Random) -> MultipleChoice | None:
    p, piece = rng.randint(4, 7), rng.randint(2, 30)
    size, root = p * piece, rng.randrange(p)

    def lanes(rounds: list[list[tuple[int, int]]], megabytes: int) -> Lanes:
        rows: list[list[Bar]] = [[] for _ in range(p)]
        for number, messages in enumerate(rounds):
            for sender, receiver in messages:
                label = f"to {(receiver + root) % p}\n{megabytes} MB"
                rows[(sender + root) % p].append(Bar(number, number + 1, label, GREEN))
        return by_rank(rows)

    lap = [[(rank, rank + 1) for rank in range(p)]] * (p - 1)
    reaches = [2**level for level in range(math.ceil(math.log2(p)))]
    down = [[(rank, rank + reach) for rank in range(min(reach, p - reach))] for reach in reaches]
    up = [[(child, parent) for parent, child in level] for level in reversed(down)]
    return reading(
        rng,
        f"**{p}** ranks run a collective on a tensor of **{size} MB**. Each box is a message that "
        "its rank sends. Which collective is it?",
        {
            "A ring all-reduce": (
                lanes(2 * lap, piece),
                "It has 2(p - 1) rounds of pieces of 1/p.",
            ),
            "A ring reduce-scatter": (lanes(lap, piece), "It has p - 1 rounds of pieces of 1/p."),
            "An all-reduce that passes whole tensors round a ring": (
                lanes(lap, size),
                "In it every rank sends the whole size, in each of p - 1 rounds.",
            ),
            "A tree broadcast": (
                lanes(down, size),
                "It begins with one sender, and each rank that has received sends too.",
            ),
            "A tree all-reduce": (
                lanes(up + down, size),
                "In it messages first meet at one rank, and then spread from there again.",
            ),
        },
        axis="rounds",
    )


@no_type_check
def butterfly_sum(tensor: Tensor, members: list[int]) -> Tensor | None:
    group = dist.new_group(members)
    if dist.get_rank() not in members:
        return None
    place, total = dist.get_rank(group), tensor.clone()
    for distance in 1, 2:
        peer, received = members[place ^ distance], torch.empty_like(total)
        sending = dist.P2POp(dist.isend, total, peer, group)
        receiving = dist.P2POp(dist.irecv, received, peer, group)
        handles = dist.batch_isend_irecv([sending, receiving])
        for handle in handles:
            handle.wait()
        total = total + received
    return total / SETTING


def _case(randn: Randn, divisor: int) -> HuntCase:
    rows, members = randn(5, 6), [0, 2, 3, 4]
    total = rows[members].sum(0) / divisor
    expected = [total if rank in members else None for rank in range(5)]
    return HuntCase([(row, members) for row in rows], expected)


_WAIT = "        for handle in handles:\n            handle.wait()\n"
_ADD = "        total = total + received\n"
HUNT = Hunt(
    program=butterfly_sum,
    contract="Four `members` of a larger world sum their tensors by messages alone. In each of two "
    "rounds, pairs of them swap what they have so far. Every member should return the sum of all "
    "four, divided by {}.",
    settings=range(2, 6),
    case=_case,
    calls=("send", "recv", "new_group"),
    pitfalls=[
        Pitfall(
            "a place in the group is used as a rank of the world",
            "members[place ^ distance]",
            "place ^ distance",
        ),
        Pitfall(
            "a rank sends its own tensor, and not its sum so far",
            "dist.isend, total,",
            "dist.isend, tensor,",
        ),
        Pitfall(
            "the buffer is read before its receive has been waited for",
            _WAIT + _ADD,
            _ADD + _WAIT,
        ),
        Pitfall("the wrong buffers are added", "total + received", "tensor + received"),
    ],
)
FAMILIES = (ring_time, which_collective, HUNT.family)
