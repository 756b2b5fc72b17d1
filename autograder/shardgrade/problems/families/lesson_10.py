"""Tensor parallelism: the bytes and the time of its all-reduces."""

import random
from typing import no_type_check

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardgrade.problems.families.sizes import GB, draw_gpu, draw_model
from shardgrade.problems.hunts import SETTING, Hunt, HuntCase, Pitfall, Randn
from shardgrade.problems.problem import Calculation, calculation, family


@family
def tensor_parallel_bytes(rng: random.Random) -> Calculation:
    model, p, b = draw_model(rng), rng.choice([2, 4, 8]), rng.randint(1, 4)
    tensors = model.layers * b * model.seq * model.width * 2
    ring = 2 * (p - 1) / p
    return calculation(
        f"A model of **{model.layers}** blocks with hidden size **{model.width:,}** is sharded "
        f"over **{p}** tensor-parallel ranks, as in Megatron-LM, without sequence parallelism. A "
        f"microbatch has **{b * model.seq:,}** tokens, in bf16. With ring all-reduces, how many "
        "bytes does one rank send for the blocks, in one forward and one backward pass?",
        measure="bytes",
        why="Attention and the MLP each all-reduce one activation tensor in each pass. In "
        "one all-reduce, a rank sends 2(p - 1)/p of the tensor.",
        working=f"4 * {model.layers} * 2 * ({p} - 1) / {p} * {b * model.seq} * {model.width} * 2 "
        "bytes",
        mistakes={
            "A block has four all-reduces, and an all-reduce has two halves.": 2 * ring * tensors,
            "That is the size of the tensors. A ring sends 2(p - 1)/p of that.": 4 * tensors,
            "A partial sum has the full hidden size, not 1/p of it.": 4 * ring * tensors / p,
        },
    )


@family
def tensor_parallel_share(rng: random.Random) -> Calculation:
    model, p, (name, gpu) = draw_model(rng), rng.choice([2, 4, 8]), draw_gpu(rng)
    rate, h = 10 * round(gpu.tflops * rng.uniform(0.04, 0.07)), model.width
    ratio = 2 * (p - 1) * rate * 1e12 / (9 * h * gpu.nvlink * GB)
    return calculation(
        f"Blocks with hidden size h = **{h:,}** are sharded over **{p}** tensor-parallel "
        f"{name}s. A GPU reaches **{rate:,} TFLOP/s**, and sends at **{gpu.nvlink} GB/s**. Forward "
        "and backward, an unsharded block takes 72h² FLOPs per token, and has four ring "
        "all-reduces of h numbers per token, in bf16. Nothing overlaps. What share of the block's "
        "time goes to communication?",
        measure="share",
        why="For a token, a rank sends 4 · 2(p - 1)/p · 2h bytes, and does 72h²/p FLOPs. "
        "Multiplied by p/h, these are 16(p - 1) and 72h. The share is the communication time "
        "divided by the sum of the two times.",
        working=f"1 / (1 + (72 * {h} / {rate}e12) / (16 * ({p} - 1) / {gpu.nvlink}e9))",
        mistakes={
            "That is communication time over compute time. Divide by their sum.": ratio,
            "Each rank does only 1/p of the FLOPs.": ratio / (ratio + p),
            "A number has 2 bytes, and a ring all-reduce sends it twice.": ratio / (ratio + 2),
        },
    )


@no_type_check
def split_mlp(x: Tensor, up: Tensor, down: Tensor, bias: Tensor, grad: Tensor) -> tuple:
    x = x.clone().requires_grad_()
    term = F.leaky_relu(x @ up.T, SETTING) @ down.T
    y = term.detach().clone()
    dist.all_reduce(y)
    y += bias
    term.backward(grad)
    dist.all_reduce(x.grad)
    return y, x.grad


def _case(randn: Randn, slope: float) -> HuntCase:
    x, up, down = randn(5, 4).requires_grad_(), randn(12, 4), randn(4, 12)
    bias, grad = randn(4), randn(5, 4)
    y = F.linear(F.leaky_relu(F.linear(x, up), slope), down, bias)
    shards = zip(up.chunk(3), down.chunk(3, 1))
    expected = y.detach(), *torch.autograd.grad(y, x, grad)
    return HuntCase([(x.detach(), *shard, bias, grad) for shard in shards], [expected] * 3)


HUNT = Hunt(
    program=split_mlp,
    contract="An MLP is a column-parallel layer `up`, a leaky ReLU of slope {}, and a "
    "row-parallel layer `down` with a `bias`. A rank has its own shards of the two matrices. All "
    "have the full input `x`, the bias, and the output's gradient `grad`. Each should return "
    "the full output, and the full gradient of `x`.",
    settings=(0.1, 0.2, 0.3, 0.4),
    case=_case,
    pitfalls=[
        Pitfall(
            "the bias is added before the all-reduce, and so once for each rank",
            "    dist.all_reduce(y)\n    y += bias\n",
            "    y += bias\n    dist.all_reduce(y)\n",
        ),
        Pitfall("the input's gradient is not summed", "    dist.all_reduce(x.grad)\n", ""),
        Pitfall(
            "the output's gradient is all-reduced too, though every rank already has it",
            "    term.backward(grad)\n",
            "    dist.all_reduce(grad)\n    term.backward(grad)\n",
        ),
    ],
)
