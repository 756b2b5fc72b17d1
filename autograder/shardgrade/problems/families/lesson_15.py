"""All together: MFU, choosing a layout, and a norm over a mesh."""

import random
from typing import no_type_check

import torch
import torch.distributed as dist
from torch import Tensor

from shardgrade.problems.families.sizes import BILLION, GB, draw_gpu, draw_model
from shardgrade.problems.hunts import SETTING, Hunt, HuntCase, Pitfall, Randn
from shardgrade.problems.problem import Calculation, MultipleChoice, calculation, choice, family


@family
def utilisation(rng: random.Random) -> Calculation:
    model, (name, gpu), gpus = draw_model(rng), draw_gpu(rng), 2 ** rng.randint(6, 11)
    batch, length = 2 ** rng.randint(7, 10), 4 * model.seq
    size = round(12 * model.layers * model.width**2 / BILLION, 1)
    weights, scores = 6 * size * BILLION, 6 * model.layers * model.width * length
    at_peak = batch * length / (gpus * gpu.tflops * 1e12)  # seconds, for one FLOP per token
    seconds = float(f"{(weights + scores) * at_peak / rng.uniform(0.25, 0.55):.2g}")
    by_palm = (weights + 2 * scores) * at_peak / seconds
    recomputed = (4 / 3) * (weights + scores) * (at_peak / seconds)
    return calculation(
        f"A model has **{size} billion** parameters, in L = **{model.layers}** blocks, with h "
        f"= **{model.width:,}**. On **{gpus:,}** {name}s with a peak of "
        f"**{gpu.tflops:,} TFLOP/s** each, a step of **{batch:,}** sequences of s = "
        f"**{length:,}** tokens takes **{seconds:,g} s**. Every block is recomputed. What is the "
        "MFU, by the causal count of attention?",
        measure="share",
        why="A token takes 6 FLOPs per parameter, and 6Lhs for attention. MFU counts "
        "only the FLOPs that the model needs, so recomputation adds nothing.",
        working=f"(6 * {size} billion + 6 * {model.layers} * {model.width} * {length}) * {batch} "
        f"* {length} / ({seconds:g} * {gpus} * {gpu.tflops}e12)",
        mistakes={
            "Attention's FLOPs are missing.": weights * at_peak / seconds,
            "That is PaLM's count, with the masked scores.": by_palm,
            "That counts the recomputation, which MFU leaves out.": recomputed,
        },
    )


@family
def layout_that_fits(rng: random.Random) -> MultipleChoice | None:
    model, (name, gpu), gpus = draw_model(rng), draw_gpu(rng), 2 ** rng.randint(6, 9)
    batch, percent = 2 ** rng.randint(7, 10), rng.choice([5, 10, 15, 20])
    size = round(12 * model.layers * model.width**2 / BILLION, 1)
    room = gpu.memory - rng.randint(5, 15)
    fitting: dict[str, str] = {}
    failing: dict[str, str] = {}
    only_too_large = set()
    for tp in 1, 2, 4, 8, 16:
        for pp in 1, 2, 4, 8:
            dp = gpus // (tp * pp)
            if not 1 <= dp <= batch // pp:
                continue
            state = size * (4 + 12 / dp) / (tp * pp)
            saved = 34 * model.width * model.seq * model.layers / tp / GB
            bubble = 100 * (pp - 1) / (batch // dp)
            if abs((state + saved) / room - 1) < 0.03 or abs(bubble / percent - 1) < 0.03:
                continue  # so close to a limit that rounding could change the answer
            advice = (
                f"It takes {state:.1f} GB of model state and {saved:.1f} GB of activations, and "
                f"with m = {batch // dp} its bubble is {bubble:.1f}%."
            )
            if tp > 8:
                advice += " Its tensor-parallel ranks are on two nodes."
            layout, is_quick = f"tp {tp}, pp {pp}, dp {dp}", tp <= 8 and bubble < percent
            (fitting if is_quick and state + saved < room else failing)[layout] = advice
            if is_quick and layout in failing:
                only_too_large.add(layout)
    if not fitting or len(failing) < 4:
        return None
    right = rng.choice(list(fitting))
    options = {right: fitting[right], **dict(rng.sample(list(failing.items()), 4))}
    if not only_too_large & options.keys():  # memory must be needed to rule out an option
        return None
    question = (
        f"A model has **{size} billion** parameters, in **{model.layers}** blocks, with h = "
        f"**{model.width:,}**. It trains on **{gpus}** {name}s, 8 per node, with "
        f"**{room} GB** usable on each. A step has **{batch:,}** sequences of **{model.seq:,}** "
        "tokens, in microbatches of one sequence. It uses 1F1B, sequence parallelism, and ZeRO-1 "
        "in mixed precision, at 2 + 2 + 12 bytes per parameter. An unsharded block saves 34h "
        "bytes per token, and the stages are equal. Which layout fits in memory, keeps tp "
        f"inside a node, and has a bubble (p - 1)/m below **{percent}%**?"
    )
    return choice(rng, question, options=options, right=right)


@no_type_check
def clip_on_a_mesh(cut: Tensor, copied: Tensor) -> tuple[Tensor, Tensor]:
    rank = dist.get_rank()
    dp = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
    tp = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]
    for grad in cut, copied:
        dist.all_reduce(grad, group=dp)
    squares = cut.square().sum()
    dist.all_reduce(squares, group=tp)
    squares += copied.square().sum()
    scale = min(1, SETTING / squares.sqrt())
    return scale * cut, scale * copied


def _case(randn: Randn, limit: float) -> HuntCase:
    cut, copied = randn(2, 2, 5), randn(2, 3)  # by replica, and then by tensor-parallel rank
    scale = min(1, limit / torch.cat([cut.sum(0).flatten(), copied.sum(0)]).norm().item())
    args = [(cut[rank // 2, rank % 2], copied[rank // 2]) for rank in range(4)]
    expected = [(scale * cut.sum(0)[rank % 2], scale * copied.sum(0)) for rank in range(4)]
    return HuntCase(args, expected)


_ACROSS = "    dist.all_reduce(squares, group=tp)\n"
_COPIED = "    squares += copied.square().sum()\n"
HUNT = Hunt(
    program=clip_on_a_mesh,
    contract="Ranks 0 and 1 are one tensor-parallel replica, and ranks 2 and 3 another. A rank has "
    "its shard of one gradient, `cut`, and a replicated gradient, `copied`. It should return both, "
    "summed over the replicas and then clipped to a global norm of {}, as on a single device.",
    settings=(0.1, 0.2, 0.3, 0.4),
    case=_case,
    pitfalls=[
        Pitfall(
            "a replicated gradient counts once for each rank", _ACROSS + _COPIED, _COPIED + _ACROSS
        ),
        Pitfall("each rank clips by the norm of what it holds", _ACROSS, ""),
        Pitfall("the shards count once for each replica", "(squares, group=tp)", "(squares)"),
        Pitfall(
            "the replicated gradient is not summed over the replicas",
            "    for grad in cut, copied:\n        dist.all_reduce(grad, group=dp)\n",
            "    dist.all_reduce(cut, group=dp)\n",
        ),
    ],
)
