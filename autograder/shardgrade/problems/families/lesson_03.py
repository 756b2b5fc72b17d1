"""Memory and precision."""

import random
from typing import no_type_check

import torch
import torch.distributed as dist
from torch import Tensor

from shardgrade.problems.families.sizes import draw_model
from shardgrade.problems.hunts import SETTING, Hunt, HuntCase, Pitfall, Randn
from shardgrade.problems.problem import Calculation, calculation, family


@family
def step_memory(rng: random.Random) -> Calculation:
    layers, h = rng.randrange(12, 37, 2), 256 * rng.randint(4, 12)
    b, s = rng.randint(2, 16), rng.choice([512, 1024, 2048])
    weights, numbers = 12 * layers * h**2, 16 * layers * h * b * s
    return calculation(
        f"A model has **{layers}** blocks of hidden size h = **{h:,}**. A block has 12h² "
        "parameters, and saves 16h activations per token. Ignore the embedding and the output "
        "layer. The model trains with Adam in mixed precision: weights, gradients and activations "
        f"are in bf16, and the master weights and moments in fp32. A batch has **{b}** sequences "
        f"of **{s:,}** tokens. How much memory do the model state and the saved activations take "
        "together?",
        measure="bytes",
        why="A parameter takes 2 + 2 + 12 bytes, and a saved activation takes 2 bytes.",
        working=f"{layers} * (12 * {h}^2 * 16 + 16 * {h} * {b} * {s} * 2) bytes",
        mistakes={
            "That is only the model state. Add the activations.": 16 * weights,
            "The master copy is missing: it takes 4 more bytes.": 12 * weights + 2 * numbers,
            "An activation in bf16 has 2 bytes, not 4.": 16 * weights + 4 * numbers,
            "16h counts numbers, and each has 2 bytes.": 16 * weights + numbers,
        },
    )


@family
def recomputed_memory(rng: random.Random) -> Calculation:
    model, k, b = draw_model(rng), rng.choice([2, 4, 8]), rng.randint(1, 8)
    tensor, segments = 2 * b * model.seq * model.width, model.layers // k
    return calculation(
        f"A model has **{model.layers}** blocks of hidden size h = **{model.width:,}**. With "
        "activation checkpointing, the forward pass keeps only each segment's input, which is h "
        f"numbers per token. A segment has **{k}** blocks. The backward pass recomputes one "
        "segment at a time, and each of its blocks saves 16h more numbers per token. A batch has "
        f"**{b * model.seq:,}** tokens, in bf16. How much memory do the activations take at their "
        "peak?",
        measure="bytes",
        why=f"The peak comes when the last segment has been recomputed, since all {segments} "
        "inputs are still in memory.",
        working=f"({segments} + 16 * {k}) * {model.width} * {b * model.seq} * 2 bytes",
        mistakes={
            "That is only the inputs. Add the recomputed segment.": segments * tensor,
            "The segments' inputs are still in memory.": 16 * k * tensor,
            "A whole segment is recomputed at once, not one block.": (segments + 16) * tensor,
            "That is the peak without checkpointing.": 16 * model.layers * tensor,
        },
    )


@no_type_check
def mixed_precision_steps(weight: Tensor, steps: Tensor) -> Tensor:
    updated = weight.to(torch.float32, copy=True)
    for microbatches in steps:
        total = torch.zeros(weight.shape, dtype=torch.float32)
        for scaled in microbatches:
            total += scaled.float() / 1024
        overflow = (~total.isfinite()).sum()
        dist.all_reduce(overflow)
        if overflow:
            continue
        dist.all_reduce(total)
        updated -= SETTING * total
    return updated.float()


def _case(randn: Randn, rate: float) -> HuntCase:
    weight, scaled = (0.1 * randn(32)).bfloat16(), (1024 * randn(2, 3, 6, 32)).half()
    scaled[1, 1, 2, 5] = torch.inf  # on one rank, in the second step
    expected = weight.double() - rate * scaled[:, [0, 2]].double().sum((0, 1, 2)) / 1024
    return HuntCase([(weight, steps) for steps in scaled], [expected] * 2, tolerance=1e-4)


HUNT = Hunt(
    program=mixed_precision_steps,
    contract="`weight` is in bf16. `steps` has this rank's fp16 gradients by step and microbatch, "
    "scaled by 1,024. A step of SGD should subtract {} times their sum over the microbatches and "
    "the ranks, unless any of them has overflowed. Every rank should return the weight after all "
    "the steps, as exact as fp32 allows.",
    settings=(0.01, 0.02, 0.03, 0.04),
    case=_case,
    pitfalls=[
        Pitfall(
            "the gradients are accumulated in bf16", "dtype=torch.float32)", "dtype=weight.dtype)"
        ),
        Pitfall(
            "there is no master copy in fp32, so each update is rounded",
            "weight.to(torch.float32, copy=True)",
            "weight.clone()",
        ),
        Pitfall(
            "each rank decides alone whether to skip a step",
            "        dist.all_reduce(overflow)\n",
            "",
        ),
    ],
)
