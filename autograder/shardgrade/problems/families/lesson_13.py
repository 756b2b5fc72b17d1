"""Expert parallelism: expert capacity, and the all-to-alls of dispatch and combine."""

import random
from typing import no_type_check

import torch
import torch.distributed as dist
from torch import Tensor

from shardgrade.problems.families.sizes import draw_model
from shardgrade.problems.hunts import SETTING, Hunt, HuntCase, Pitfall, Randn
from shardgrade.problems.problem import Calculation, calculation, family


@family
def dropped_tokens(rng: random.Random) -> Calculation:
    experts, mean = rng.choice([6, 8]), 20 * rng.randint(4, 25)
    factor, total = rng.choice([1.1, 1.2, 1.25, 1.5]), experts * mean
    shares = [rng.uniform(0.2, 1) ** 2 for _ in range(experts)]
    loads = [int(total * share / sum(shares)) for share in shares]
    loads[0] += total - sum(loads)
    capacity = round(factor * mean)
    over = [load for load in loads if load > capacity]

    def dropped(limit: float) -> float:
        return sum(max(0, load - limit) for load in loads)

    return calculation(
        f"Each of **{total // 2:,}** tokens chooses two experts, which gives the experts loads of "
        f"**{', '.join(map(str, loads))}**. An expert's capacity is **{factor}** times the mean "
        "load, and further assignments are dropped. How many assignments are dropped?",
        measure="count",
        why=f"The mean load is {mean}, so the capacity is {capacity}. An expert cannot use another "
        "expert's unused capacity.",
        working=" + ".join(f"({load} - {capacity})" for load in over) or "0",
        mistakes={
            "The capacity is the mean load times the capacity factor.": dropped(mean),
            "Each token counts twice in the mean load.": dropped(capacity / 2),
            "An expert that is over its capacity still takes what fits.": sum(over),
            "The experts cannot share their capacity.": 0,
        },
    )


@family
def all_to_all_bytes(rng: random.Random) -> Calculation:
    model, p, k = draw_model(rng), rng.choice([4, 8, 16]), rng.choice([3, 6, 8])
    tokens = model.seq * rng.randint(1, 4)
    once = tokens * k * model.width * 2
    away = (p - 1) / p
    return calculation(
        f"An MoE layer with hidden size **{model.width:,}** is sharded over **{p}** ranks. Each "
        f"rank has **{tokens:,}** tokens in bf16, and each token chooses **{k}** experts. "
        "Routing is balanced, and each assignment sends its own copy of the token. How many "
        "bytes does a rank send to other ranks for this layer, in the forward and backward "
        "passes together?",
        measure="bytes",
        why="Dispatch and combine each have an all-to-all in each pass. In each one, 1/p of the "
        "rows stay on their rank.",
        working=f"4 * ({p} - 1) / {p} * {tokens} * {k} * {model.width} * 2 bytes",
        mistakes={
            "There are four all-to-alls: dispatch and combine, in both passes.": 2 * away * once,
            "Tokens for the rank's own experts are not sent.": 4 * once,
            "A token travels once for each expert that it chose.": 4 * away * once / k,
        },
    )


@no_type_check
def expert_on_each_rank(x: Tensor, chosen: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    ranks, order = dist.get_world_size(), chosen.argsort(stable=True)
    going = chosen.bincount(minlength=ranks)
    coming = torch.empty_like(going)
    dist.all_to_all_single(coming, going)
    arrived = x.new_empty(int(coming.sum()), x.size(1))
    dist.all_to_all_single(arrived, x[order], coming.tolist(), going.tolist())
    y, returned = arrived @ weight, torch.zeros_like(x)
    dist.all_to_all_single(returned, y, going.tolist(), coming.tolist())
    grad_y = SETTING * y / ranks
    return returned[order.argsort()], arrived.T @ grad_y


def _case(randn: Randn, factor: int) -> HuntCase:
    x, weights = randn(3, 5, 4), randn(3, 4, 4).requires_grad_()
    # No token chooses expert 2.
    chosen = torch.tensor([[1, 1, 0, 1, 0], [1, 0, 0, 0, 1], [0, 1, 0, 0, 0]])
    y = (x[..., None, :] @ weights[chosen]).squeeze(-2)
    (gradients,) = torch.autograd.grad(factor / 2 * y.square().sum((1, 2)).mean(), weights)
    return HuntCase(list(zip(x, chosen, weights.detach())), list(zip(y.detach(), gradients)))


HUNT = Hunt(
    program=expert_on_each_rank,
    contract="Rank r holds expert r, which computes x @ weight. Each token of `x` goes to the one "
    "expert that it has `chosen`. A rank's loss is {} times half the sum of squares of its tokens' "
    "outputs, and the total loss is the mean over the ranks. A rank should return its tokens' "
    "outputs in their original order, and its expert's gradient.",
    settings=range(2, 6),
    case=_case,
    pitfalls=[
        Pitfall("the tokens return in the wrong order", "[order.argsort()]", "[order]"),
        Pitfall(
            "a rank whose expert got no tokens skips an all-to-all",
            "    dist.all_to_all_single(returned,",
            "    if len(y):\n        dist.all_to_all_single(returned,",
        ),
        Pitfall(
            "the experts' gradients are too large by a factor of the number of ranks",
            "y / ranks",
            "y",
        ),
    ],
)
