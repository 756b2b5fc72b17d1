"""Attention to one block of keys, and how the results for several blocks add up.

`scaled_dot_product_attention` hides the log-sum-exp of the scores, which merging needs, so this
calls the kernels behind it. Tensors are (batch, heads, seq, head_dim); `lse` lacks the last axis.
Where FlashAttention does not apply, as in fp32 or with documents, the queries are taken in tiles.
"""

from collections.abc import Iterator
from itertools import starmap
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from shardlab.torch_private import fused_attention, fused_attention_backward

Documents = tuple[Tensor, Tensor] | None  # the document of each query and of each key: (batch, seq)
TILE_SCORES = 2**25  # where no fused kernel applies, this many scores exist at a time


def at_least_fp32(tensor: Tensor) -> Tensor:
    """Sums over many blocks lose too much precision in 16 bits."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def kernel_for(q: Tensor, k: Tensor, v: Tensor, causal: bool, documents: Documents = None) -> str:
    """Which implementation to use: "cpu" or "flash" for a fused kernel, or "plain" for matmuls."""
    if q.is_cpu:
        return "cpu"
    fits = documents is None and q.is_cuda and q.size(-1) % 8 == 0  # torch's own pads other sizes
    if fits and can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, causal, False)):
        return "flash"
    return "plain"


def _tiles(q: Tensor, k: Tensor, causal: bool) -> Iterator[tuple[slice, slice]]:
    """Yield slices of a few queries and of the keys that they see, so that few scores exist."""
    length = max(1, TILE_SCORES // (q.size(0) * q.size(1) * k.size(2)))
    for first in range(0, q.size(2), length):
        end = min(first + length, q.size(2))
        yield slice(first, end), slice(0, end if causal else k.size(2))


def _mask(q: Tensor, rows: slice, keys: slice, causal: bool, documents: Documents) -> Tensor | None:
    """What to add to a tile's scores.

    It is finite, so a query that sees none of a block gets a tiny `lse` and not a NaN.
    """
    hidden = None
    if documents is not None:
        hidden = documents[0][:, None, rows, None] != documents[1][:, None, None, keys]
    if causal:
        shape = rows.stop - rows.start, keys.stop
        future = torch.ones(shape, dtype=torch.bool, device=q.device).triu_(rows.start + 1)
        hidden = future if hidden is None else hidden | future
    return None if hidden is None else hidden.to(q.dtype).mul_(torch.finfo(q.dtype).min / 2)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    scores = (at_least_fp32(q) * q.size(-1) ** -0.5) @ at_least_fp32(k).mT
    return scores if mask is None else scores.add_(mask)


def repeat_kv_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Under grouped-query attention, each KV head repeated for the query heads that share it."""
    if (sharing := q.size(1) // k.size(1)) == 1:
        return k, v
    return k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1)


def attend(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, documents: Documents = None
) -> tuple[Tensor, Tensor]:
    """The output if these were the only keys, and the log-sum-exp of each query's scores."""
    k, v = repeat_kv_heads(q, k, v)
    kernel = kernel_for(q, k, v, causal, documents)
    if kernel != "plain" and documents is None:
        return fused_attention(q, k, v, causal, kernel)

    def tile(rows: slice, keys: slice) -> tuple[Tensor, Tensor]:
        mask, inputs = _mask(q, rows, keys, causal, documents), (q[:, :, rows], k[:, :, keys])
        if kernel != "plain":
            return fused_attention(*inputs, v[:, :, keys], False, kernel, mask)
        scores = _scores(*inputs, mask)
        lse = scores.logsumexp(-1)
        return scores.sub_(lse[..., None]).exp_().to(v.dtype) @ v[:, :, keys], lse

    outs, lses = zip(*starmap(tile, _tiles(q, k, causal)))
    return torch.cat(outs, 2), torch.cat(lses, 2)


def attend_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    documents: Documents = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """This block's part of the gradients of q, k and v. `out` and `lse` are over *all* keys."""
    if (kv_heads := k.size(1)) < q.size(1):
        repeated = repeat_kv_heads(q, k, v)
        dq, *dkv = attend_backward(grad, q, *repeated, out, lse, causal, documents)
        dk, dv = (at_least_fp32(t).unflatten(1, (kv_heads, -1)).sum(2) for t in dkv)
        return dq, dk, dv
    kernel = kernel_for(q, k, v, causal, documents)
    if kernel != "plain" and documents is None:
        return fused_attention_backward(grad, q, k, v, out, lse, causal, kernel)
    dtype = torch.promote_types(q.dtype, torch.float32)
    dq, dk, dv = (torch.zeros_like(t, dtype=dtype) for t in (q, k, v))
    for rows, keys in _tiles(q, k, causal):
        mask = _mask(q, rows, keys, causal, documents)
        wanted = zip((grad, q, k, v, out, lse), (rows, rows, keys, keys, rows, rows))
        tile: Any = tuple(t[:, :, tokens] for t, tokens in wanted)
        if kernel == "plain":
            found = _plain_backward(*tile, mask=mask)  # type: ignore[misc]
        else:
            found = fused_attention_backward(*tile, causal=False, kernel=kernel, mask=mask)  # type: ignore[misc]
        for total, tokens, share in zip((dq, dk, dv), (rows, keys, keys), found):
            total[:, :, tokens] += share
    return dq, dk, dv


def _plain_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    grad, q, k, v, out = map(at_least_fp32, (grad, q, k, v, out))
    weights = _scores(q, k, mask).sub_(lse[..., None]).exp_()
    grad_scores = (grad @ v.mT).sub_((grad * out).sum(-1, keepdim=True))
    grad_scores.mul_(weights).mul_(q.size(-1) ** -0.5)
    return grad_scores @ k, grad_scores.mT @ q, weights.mT @ grad


def merge_(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> None:
    """The online softmax: merge one more block into `out` and `lse`, in place."""
    share = torch.sigmoid(block_lse - lse)  # the block's part of the softmax's denominator
    out.lerp_(block_out.to(out.dtype), share[..., None])
    lse.copy_(torch.logaddexp(lse, block_lse))
