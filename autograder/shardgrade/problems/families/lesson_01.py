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
from shardlab.show.style import COMMUNICATION


@family
def ring_time(rng: random.Random) -> Calculation:
    p, size = rng.choice([4, 6, 8, 12, 16, 24, 32]), rng.randint(4, 200)
    latency, rate = rng.randint(10, 60), rng.choice([12.5, 25, 50, 100])
    alpha, transfer = latency * 1e-6, size * MB / (rate * GB)
    one_round = alpha + transfer / p
    full_messages, p_rounds = 2 * (p - 1) * (alpha + transfer), 2 * (p * alpha + transfer)
    return calculation(
        f"**{p}** ranks sum a tensor of **{size} MB** by a ring all-reduce. A message takes "
        f"**{latency} µs** plus its size divided by **{rate} GB/s**. A rank can send and "
        "receive at the same time. How long does the all-reduce take?",
        measure="seconds",
        why="A reduce-scatter and an all-gather take p - 1 rounds each. Each message carries "
        "one chunk, which is 1/p of the tensor.",
        working=f"2 * ({p} - 1) * ({latency} µs + {size} MB / {p} / {rate} GB/s)",
        mistakes={
            "That is only the reduce-scatter. An all-gather follows.": (p - 1) * one_round,
            "Each message carries one chunk, not the full tensor.": full_messages,
            "Every round pays the latency.": 2 * (p - 1) * transfer / p,
            "A rank already has its own chunk, so each phase has p - 1 rounds.": p_rounds,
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
                rows[(sender + root) % p].append(Bar(number, number + 1, label, COMMUNICATION))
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
                "It has 2(p - 1) rounds, with one chunk per message.",
            ),
            "A ring reduce-scatter": (
                lanes(lap, piece),
                "It has p - 1 rounds, with one chunk per message.",
            ),
            "An all-reduce that sends full tensors around a ring": (
                lanes(lap, size),
                "Every rank sends the full tensor in each of p - 1 rounds.",
            ),
            "A tree broadcast": (
                lanes(down, size),
                "It begins with one sender, and each rank sends after it has received.",
            ),
            "A tree all-reduce": (
                lanes(up + down, size),
                "The messages first go toward one root, and then spread out from that root.",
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
    contract="Four of the ranks, the `members`, sum their tensors with P2P calls. In each of two "
    "rounds, pairs of members exchange their partial sums. Every member should return the "
    "sum of all four tensors, divided by {}.",
    settings=range(2, 6),
    case=_case,
    calls=("send", "recv", "new_group"),
    pitfalls=[
        Pitfall(
            "a group rank is used as a global rank",
            "members[place ^ distance]",
            "place ^ distance",
        ),
        Pitfall(
            "a rank sends its original tensor instead of its partial sum",
            "dist.isend, total,",
            "dist.isend, tensor,",
        ),
        Pitfall("the buffer is read before the receive's wait()", _WAIT + _ADD, _ADD + _WAIT),
        Pitfall("the wrong buffers are added", "total + received", "tensor + received"),
    ],
)
