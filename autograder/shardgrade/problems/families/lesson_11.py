"""Sequence parallelism: what it saves, and the reduction that it needs."""

import random
from typing import no_type_check

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardgrade.problems.families.sizes import GB, draw_model
from shardgrade.problems.hunts import SETTING, Hunt, HuntCase, Pitfall, Randn
from shardgrade.problems.problem import Calculation, calculation, family


@family
def sequence_parallel_saving(rng: random.Random) -> Calculation:
    model, p, b = draw_model(rng), rng.choice([2, 8]), rng.randint(1, 4)
    unit = model.layers * model.width * b * model.seq * 2
    return calculation(
        f"A model has **{model.layers}** blocks with hidden size h = **{model.width:,}**, and a "
        f"microbatch has **{b * model.seq:,}** tokens. A block saves 16h numbers per token, in "
        "bf16. Of those, 12h are inside its tensor-parallel regions, and 4h are outside them. On "
        f"**{p}** tensor-parallel ranks, how much memory does a rank free by turning sequence "
        "parallelism on?",
        measure="bytes",
        why="The 12h are already sharded. Sequence parallelism reduces the other 4h to 4h/p.",
        working=f"{model.layers} * 4 * (1 - 1 / {p}) * {model.width} * {b * model.seq} * 2 bytes",
        mistakes={
            "A rank still keeps its own shard of the 4h.": 4 * unit,
            "That is what a rank held before, and not what it frees.": (4 + 12 / p) * unit,
            "That is what a rank then holds, and not what it frees.": 16 / p * unit,
        },
    )


@family
def longest_sequence(rng: random.Random) -> Calculation:
    model, p, room = draw_model(rng), rng.choice([4, 8]), rng.randint(15, 60)
    per_number = room * GB / (model.layers * model.width)
    return calculation(
        f"A model of **{model.layers}** blocks with hidden size h = **{model.width:,}** runs on "
        f"**{p}** ranks with tensor and sequence parallelism. Unsharded, a block saves 34h bytes "
        "per token, of which tensor parallelism alone would shard 24h. The attention kernel "
        f"stores no scores. A GPU has **{room} GB** left for activations. How many tokens can a "
        "microbatch have?",
        measure="number",
        why="With sequence parallelism, all of the 34h bytes are sharded over the ranks.",
        working=f"{room} GB / ({model.layers} * 34 * {model.width} bytes / {p})",
        mistakes={
            "That is tensor parallelism alone.": per_number / (10 + 24 / p),
            "That is one GPU with nothing sharded.": per_number / 34,
            "34h counts bytes already, and not numbers.": per_number * p / 68,
        },
    )


@no_type_check
def norm_then_columns(x: Tensor, gain: Tensor, weight: Tensor, grad: Tensor) -> tuple:
    x, gain = x.clone().requires_grad_(), gain.clone().requires_grad_()
    normed = F.layer_norm(x, gain.shape, gain, eps=SETTING)
    whole = normed.new_empty(len(grad), x.size(1))
    dist.all_gather_single(whole, normed.detach())
    y = whole @ weight.T
    grad_normed = torch.empty_like(normed)
    dist.reduce_scatter_single(grad_normed, grad @ weight)
    normed.backward(grad_normed)
    dist.all_reduce(gain.grad)
    return y, x.grad, gain.grad


def _case(randn: Randn, eps: float) -> HuntCase:
    x, gain = randn(6, 4).requires_grad_(), randn(4).requires_grad_()
    weight, grad = randn(9, 4), randn(6, 9)
    y = F.linear(F.layer_norm(x, (4,), gain, eps=eps), weight)
    for_x, for_gain = torch.autograd.grad(y, (x, gain), grad)
    args = zip(x.detach().chunk(3), [gain.detach()] * 3, weight.chunk(3), grad.chunk(3, 1))
    return HuntCase(list(args), list(zip(y.detach().chunk(3, 1), for_x.chunk(3), [for_gain] * 3)))


HUNT = Hunt(
    program=norm_then_columns,
    contract="A layer norm with a `gain` and an epsilon of {} feeds a column-parallel layer. A "
    "rank has its own tokens `x`, its shard of the `weight`, and the gradient `grad` of its own "
    "columns of the output. It should return those columns for all tokens, its own tokens' "
    "gradient, and the gradient of the gain, as a single device would compute it.",
    settings=(0.01, 0.02, 0.03, 0.04),
    case=_case,
    pitfalls=[
        Pitfall(
            "the norm's gradient has only this rank's tokens",
            "    dist.all_reduce(gain.grad)\n",
            "",
        ),
        Pitfall(
            "the norm's gradient is averaged, but it must be summed",
            "dist.all_reduce(gain.grad)",
            "dist.all_reduce(gain.grad, dist.ReduceOp.AVG)",
        ),
        Pitfall(
            "the input's gradient is sharded by tokens, but not summed over the ranks' columns",
            "dist.reduce_scatter_single(grad_normed, grad @ weight)",
            "grad_normed.copy_((grad @ weight).split(len(x))[dist.get_rank()])",
        ),
    ],
)
