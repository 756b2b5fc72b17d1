"""1F1B: a rank's saved activations, and the order of its schedule."""

import random
from typing import no_type_check

import torch
import torch.distributed as dist
from torch import Tensor

from shardgrade.problems.families.sizes import draw_model
from shardgrade.problems.hunts import SETTING, Hunt, HuntCase, Pitfall, Randn
from shardgrade.problems.problem import Calculation, MultipleChoice, calculation, family
from shardgrade.problems.timelines import Lanes, of_schedule, reading
from shardlab.schedule import Costs, Schedule


@family
def held_activations(rng: random.Random) -> Calculation:
    model, p = draw_model(rng), rng.choice([4, 8])
    rank, m, b = rng.randint(1, p - 2), rng.randint(p + 1, 64), rng.choice([1, 2])
    one = model.layers // p * 16 * model.width * b * model.seq * 2
    return calculation(
        f"A model of **{model.layers}** blocks of hidden size h = **{model.width:,}** runs 1F1B on "
        f"**{p}** equal stages, with **{m}** microbatches of **{b * model.seq:,}** tokens. A "
        f"block saves 16h numbers per token, in bf16. What is rank **{rank}**'s peak memory "
        "for saved activations? The first rank is rank 0.",
        measure="bytes",
        why="Rank r runs p - r - 1 warm-up forward passes, and one more before any backward pass. "
        "Each of those microbatches has passed through L/p blocks.",
        working=f"({p} - {rank}) * {model.layers} / {p} * 16 * {model.width} * {b * model.seq} "
        "* 2 bytes",
        mistakes={
            "That is GPipe, which holds every microbatch.": m * one,
            "That is rank 0. A later rank gets its gradients back sooner.": p * one,
            "That is the warm-up. The steady state adds one more.": (p - rank - 1) * one,
            "A rank has only its own stage's blocks.": (p - rank) * p * one,
        },
    )


@family
def which_warm_up(rng: random.Random) -> MultipleChoice | None:
    p = rng.randint(3, 4)
    m, forward = p + rng.randint(2, 4), rng.randint(2, 6)
    costs = Costs(F=forward, B=rng.randint(forward + 1, 2 * forward))

    def lanes(warm_ups: list[int]) -> Lanes:
        rows = []
        for rank, warm_up in enumerate(warm_ups):
            row = [f"{rank}B{i}" for i in range(m)]
            for i in range(m):  # forward pass i comes after i - warm_up backward passes
                row.insert(i + max(0, i - warm_up), f"{rank}F{i}")
            rows.append(row)
        return of_schedule(Schedule.parse(rows), costs)

    usual = [p - rank - 1 for rank in range(p)]
    return reading(
        rng,
        f"**{p}** ranks run **{m}** microbatches. Which schedule made this timeline?",
        {
            "1F1B": (
                lanes(usual),
                "In 1F1B, rank r runs p - r forward passes before its first backward pass.",
            ),
            "GPipe": (lanes([m] * p), "In GPipe, every rank runs all its forward passes first."),
            "1F1B with one forward pass too many in each warm-up": (
                lanes([n + 1 for n in usual]),
                "Then rank r runs p - r + 1 forward passes first, and even the last rank runs two.",
            ),
            "1F1B with one forward pass too few in each warm-up that has any": (
                lanes([max(0, n - 1) for n in usual]),
                "Then rank 0 runs only p - 1 forward passes first, and every rank keeps waiting.",
            ),
            "1F1B, except that rank 0 runs GPipe's order": (
                lanes([m, *usual[1:]]),
                "Then rank 0 alone runs all its forward passes first, and holds every microbatch.",
            ),
        },
    )


@no_type_check
def two_stage_1f1b(weight: Tensor, microbatches: Tensor) -> Tensor:
    def swap(tensor: Tensor, peer: int) -> Tensor:
        received = torch.empty_like(tensor)
        batch = [dist.P2POp(dist.isend, tensor, peer), dist.P2POp(dist.irecv, received, peer)]
        for handle in dist.batch_isend_irecv(batch):
            handle.wait()
        return received

    weight, buffer = weight.clone().requires_grad_(), torch.empty_like(microbatches[0])
    if dist.get_rank() == 0:
        outputs = [(microbatches[0] @ weight).tanh()]
        dist.send(outputs[0].detach(), 1)
        for x in microbatches[1:]:
            outputs.append((x @ weight).tanh())
            grad = swap(outputs[-1].detach(), 1)
            outputs.pop(0).backward(grad)
        dist.recv(buffer, 1)
        outputs.pop().backward(buffer)
    else:
        dist.recv(x := buffer, 0)
        for to_come in reversed(range(len(microbatches))):
            loss = SETTING * (x.requires_grad_() @ weight).square().mean()
            (loss / len(microbatches)).backward()
            x = swap(x.grad, 0) if to_come else dist.send(x.grad, 0)
    return weight.grad


def _case(randn: Randn, factor: int) -> HuntCase:
    weights, microbatches = (0.5 * randn(2, 4, 4)).requires_grad_(), randn(4, 3, 4)
    loss = factor * ((microbatches @ weights[0]).tanh() @ weights[1]).square().mean()
    (gradients,) = torch.autograd.grad(loss, weights)
    return HuntCase([(weight, microbatches) for weight in weights.detach()], list(gradients))


HUNT = Hunt(
    program=two_stage_1f1b,
    contract="Two ranks run 1F1B on equal microbatches. Rank 0 computes tanh(x @ weight), and "
    "rank 1 computes x @ weight. The loss is {} times the mean square of the whole batch's "
    "output. Each rank should return its weight's gradient.",
    settings=range(2, 6),
    case=_case,
    pitfalls=[
        Pitfall(
            "the sends of the steady state are not fused with the receives, and cross",
            "        batch = [dist.P2POp(dist.isend, tensor, peer), dist.P2POp(dist.irecv, "
            "received, peer)]\n        for handle in dist.batch_isend_irecv(batch):\n",
            "        for handle in [dist.isend(tensor, peer), dist.irecv(received, peer)]:\n",
        ),
        Pitfall(
            "a gradient is given to the newest output, although it belongs to the oldest output",
            "outputs.pop(0)",
            "outputs.pop()",
        ),
        Pitfall(
            "the loss is not divided by the number of microbatches",
            "(loss / len(microbatches)).backward()",
            "loss.backward()",
        ),
        Pitfall(
            "the gradient that has been accumulated is divided again and again",
            "(loss / len(microbatches)).backward()",
            "loss.backward()\n            weight.grad /= len(microbatches)\n"
            "            x.grad /= len(microbatches)",
        ),
    ],
)
