"""Context parallelism: ring attention's bytes and load balance, and merging its results."""

import random
from typing import no_type_check

import torch
import torch.distributed as dist
from torch import Tensor

from shardgrade.problems.families.sizes import draw_model
from shardgrade.problems.hunts import SETTING, Hunt, HuntCase, Pitfall, Randn
from shardgrade.problems.problem import Calculation, MultipleChoice, calculation, family
from shardgrade.problems.timelines import Bar, Lanes, by_rank, reading
from shardlab.show.style import FORWARD


@family
def ring_attention_bytes(rng: random.Random) -> Calculation:
    model, p = draw_model(rng), rng.choice([4, 8, 16])
    length, key_heads = 16_384 * rng.randint(2, 16), rng.choice([2, 4, 8])
    shard = length / p * 128 * 2  # the bytes of one head's keys in one shard
    return calculation(
        f"Ring attention runs a sequence of **{length:,}** tokens on **{p}** ranks. The model "
        f"has **{model.heads}** query heads and **{key_heads}** KV heads, each of size 128, in "
        "bf16. How many bytes does a rank send in one block's forward pass, if every KV shard "
        "visits every rank?",
        measure="bytes",
        why="The queries do not move. Each rank passes on p - 1 shards of keys and values.",
        working=f"({p} - 1) * 2 * {length} / {p} * {key_heads} * 128 * 2 bytes",
        mistakes={
            "The values travel as well as the keys.": (p - 1) * key_heads * shard,
            "Keys and values have fewer heads than queries.": (p - 1) * 2 * model.heads * shard,
            "A KV shard moves only p - 1 times, and not p times.": p * 2 * key_heads * shard,
            "A message is one shard, not the sequence.": (p - 1) * 2 * key_heads * shard * p,
        },
    )


@family
def which_shards(rng: random.Random) -> MultipleChoice | None:
    p, full = rng.randint(3, 6), 2 * rng.randint(2, 20)
    slow = rng.randrange(p)

    def lanes(times: list[list[int]]) -> Lanes:
        """`times[rank][owner]` is the time that a rank's queries take on the owner's keys."""
        rows: list[list[Bar]] = [[] for _ in range(p)]
        start = 0
        for lap in range(p):
            owners = [(rank - lap) % p for rank in range(p)]
            for rank, owner in enumerate(owners):
                if time := times[rank][owner]:
                    rows[rank].append(Bar(start, start + time, f"keys\nof {owner}", FORWARD))
            start += max(times[rank][owner] for rank, owner in enumerate(owners))
        return by_rank(rows)

    causal = [[full] * rank + [full // 2] + [0] * (p - rank - 1) for rank in range(p)]
    return reading(
        rng,
        f"This is the forward pass of ring attention on **{p}** ranks. A rank's queries take "
        f"**{full} ms** on one rank's keys if nothing is masked, and masked scores cost nothing. "
        "What was run?",
        {
            "No mask": (lanes([[full] * p] * p), "Then every box has the full length."),
            "No mask, and one slow GPU": (
                lanes([[full * (2 if rank == slow else 1)] * p for rank in range(p)]),
                "Then one rank's boxes are too long, and the others wait in every round.",
            ),
            "A causal mask, with rank 0 holding the start of the sequence": (
                lanes(causal),
                "Then rank 0 has only half a box, and the last rank works in every round.",
            ),
            "A causal mask, with rank 0 holding the end of the sequence": (
                lanes([row[::-1] for row in causal[::-1]]),
                "Then rank 0 works in every round, and the last rank has only half a box.",
            ),
            "A causal mask, with zigzag shards": (
                lanes([[full // 2] * p] * p),
                "Then every rank has half a box in every round, and none waits.",
            ),
        },
    )


@no_type_check
def blockwise_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    places = torch.arange(len(q))
    positions = dist.get_rank() * len(q) + places
    out, lse = torch.zeros_like(q), q.new_full((len(q), 1), -torch.inf)
    for owner in range(dist.get_world_size()):
        block = torch.stack([k, v])
        dist.broadcast(block, owner)
        visible = owner * len(q) + places <= positions[:, None]
        if not visible.any():
            continue
        scores = (SETTING * q @ block[0].T).masked_fill(~visible, -torch.inf)
        block_out, block_lse = scores.softmax(-1) @ block[1], scores.logsumexp(-1, keepdim=True)
        merged = torch.logaddexp(lse, block_lse)
        out = (lse - merged).exp() * out + (block_lse - merged).exp() * block_out
        lse = merged
    return out


def _case(randn: Randn, scale: float) -> HuntCase:
    q, k, v = randn(3, 12, 4)
    q[5] = 1e4 * k[2] / k[2].square().sum()  # a score whose exponential overflows
    scores = (scale * q @ k.T).masked_fill(torch.ones(12, 12).triu(1).bool(), -torch.inf)
    shards = (tensor.chunk(3) for tensor in (q, k, v))
    return HuntCase(list(zip(*shards)), (scores.softmax(-1) @ v).chunk(3))


HUNT = Hunt(
    program=blockwise_attention,
    contract="A sequence is split into equal, consecutive shards, with its start on rank 0. A rank "
    "has the queries, keys and values of its own tokens, for one head. It should return their "
    "causal attention over the full sequence, with the scores multiplied by {}. Scores can be "
    "very large.",
    settings=(0.2, 0.3, 0.4, 0.5),
    case=_case,
    pitfalls=[
        Pitfall(
            "the merge takes exp of the log-sum-exps themselves, which overflows",
            "torch.logaddexp(lse, block_lse)",
            "(lse.exp() + block_lse.exp()).log()",
        ),
        Pitfall(
            "a KV shard that is fully masked gives NaN",
            "        if not visible.any():\n            continue\n",
            "",
        ),
        Pitfall(
            "the mask uses the queries' local positions",
            "dist.get_rank() * len(q) + places",
            "places.clone()",
        ),
    ],
)
