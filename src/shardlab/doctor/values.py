"""The schemes' values on this machine's devices, against plain fp32 on the CPU.

Each function runs on every rank, and returns the rank's largest relative error.
"""

import math
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from shardlab.doctor import schemes
from shardlab.model import Config, causal_attention
from shardlab.parallel.context import ring_attention, zigzag
from shardlab.parallel.engine.block_attention import kernel_for
from shardlab.parallel.shards import piece_of
from shardlab.ranks import init
from shardlab.train import Layout, Trainer, checkpoint


def tolerance(dtype: torch.dtype, experts: bool = False) -> float:
    """In 16 bits, three times what rounding does on a CPU. A lost or doubled term is off by 0.5."""
    if dtype == torch.float32:
        return schemes.TOLERANCE
    return 0.3 if experts else 0.06  # rounding sends a few tokens to another expert


def _trainer(config: Config, layout: Layout, dtype: torch.dtype = torch.float32) -> Trainer:
    return Trainer(config, layout, init(), batch=schemes.BATCH, seq=schemes.SEQ, dtype=dtype)


def _error(found: Tensor, right: Tensor, size: Tensor) -> float:
    error = ((found.detach().cpu().double() - right).norm() / size).item()
    return error if math.isfinite(error) else math.inf


def scheme(name: str, dtype: torch.dtype) -> float:
    """In every gradient of the first step, and in the loss and the gradient norm of each step."""
    config, layout = schemes.CASES[name]
    model, trainer = schemes.plain_model(config), _trainer(config, layout, dtype)
    schemes.plain_backward(model, 0)
    right = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    # Some are 0 but for rounding, as the keys' bias is. They are measured against the rest.
    least = torch.nn.utils.get_total_norm(right.values()) / 100

    scale = 2.0**10 if dtype == torch.float16 else 1.0
    trainer.gradients(*schemes.own_rows(trainer, 0), scale)
    errors = []
    for key, shard in trainer.shards.items():
        whole = right[config.canonical(key)]
        found = torch.zeros_like(shard) if shard.grad is None else shard.grad.float() / scale
        errors.append(_error(found, piece_of(whole, shard), whole.norm().maximum(least)))
    trainer.optimizer.zero_grad()
    return max(*errors, schemes.distance(config, schemes.history(trainer)))


def ring(dtype: torch.dtype) -> tuple[float, str]:
    """In ring attention's output and gradients, at a real head size; and the kernel that ran."""
    device, generator = init(), torch.Generator().manual_seed(0)
    length = 64 * dist.get_world_size()
    *whole, grad = torch.randn(4, 2, 4, length, 64, generator=generator, device="cpu").to(dtype)
    inputs = [tensor.float().requires_grad_() for tensor in whole]
    out = causal_attention(*inputs)
    right = [out.detach(), *torch.autograd.grad(out, inputs, grad.float())]

    own = zigzag(length, dist.get_world_size())[dist.get_rank()]
    q, k, v = (tensor[:, :, own].to(device).requires_grad_() for tensor in whole)
    out = ring_attention(q, k, v)
    found = [out, *torch.autograd.grad(out, (q, k, v), grad[:, :, own].to(device))]
    errors = [_error(a, b[:, :, own], b[:, :, own].norm()) for a, b in zip(found, right)]
    return max(errors), kernel_for(q, k, v, causal=True)


def resumed(folder: Path) -> float:
    """In a run that is saved after a step under ZeRO-3, and goes on as a pipeline."""
    before = _trainer(schemes.DENSE, Layout(dp=2, zero=3))
    found = schemes.history(before, [0])
    saved = checkpoint.save(before, checkpoint.Progress(step=1), folder)
    after = _trainer(schemes.DENSE, Layout(pp=2))
    step = checkpoint.load(after, saved).step
    return schemes.distance(
        schemes.DENSE, found + schemes.history(after, range(step, schemes.STEPS))
    )
