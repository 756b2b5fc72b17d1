"""Three of torch's functions, each with a correction that one kind of device needs.

They compute what torch's do. You need not read them to understand the model.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_flash_attention


def log_softmax(logits: Tensor) -> Tensor:
    """`log_softmax` over the last dimension, in float32 at least."""
    log_probs = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    if log_probs.is_cpu and log_probs.size(-1) > 10_000:
        # The CPU kernel's running sum drops the smallest terms. GPT-2's probabilities then add up
        # to 1.00001, and a few steps later the gradients are off by 1e-3. `sum` is more accurate,
        # so we normalize again. Writing to `.data` also corrects the copy that autograd saved.
        log_probs.data -= log_probs.data.exp().sum(-1, keepdim=True).log()
    return log_probs


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """`scaled_dot_product_attention` under `mask`, or under a causal mask if there is none."""
    gqa = q.ndim > 3 and k.size(-3) < q.size(-3)
    if gqa and q.is_cuda and not can_use_flash_attention(SDPAParams(q, k, v, mask, 0, True, True)):
        # The memory-efficient kernel does not support GQA, so torch would fall back to the kernel
        # that stores all s × s scores. Repeating the KV heads costs far less memory.
        k, v = (t.repeat_interleave(q.size(-3) // k.size(-3), -3) for t in (k, v))
        gqa = False
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=gqa)


class RMSNorm(nn.RMSNorm):
    """`nn.RMSNorm` that saves only its input for backward, on a CPU as on a GPU.

    torch has no fused CPU kernel, and would save up to four times as many bytes there.
    """

    def forward(self, x: Tensor) -> Tensor:
        return _RMSNorm.apply(x, self.weight, self.eps) if x.is_cpu else super().forward(x)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        scale = x.to(dtype).square().mean(-1, keepdim=True).add_(eps).rsqrt_()  # one for each token
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        buffer = (x * scale).mul_(grad)
        grad_weight = buffer.reshape(-1, len(weight)).sum(0)
        # Scaling x does not change the output, so the gradient has no component along x.
        along_x = buffer.mul_(weight).mean(-1, keepdim=True)
        grad_x = buffer.copy_(grad).mul_(weight).addcmul_(x, scale * along_x, value=-1)
        return grad_x.mul_(scale).to(x.dtype), grad_weight.to(weight.dtype), None
