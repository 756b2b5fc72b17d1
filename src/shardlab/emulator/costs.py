"""The time that one torch operator takes on an emulated GPU, from its shapes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from shardlab.emulator import properties
from shardlab.hardware import Account
from shardlab.torch_private import operator_name

# For each matmul, the position of its first matrix among the arguments.
_MATMULS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_scaled_mm_v2": 0, "addmm": 1, "baddbmm": 1}
GROUPED_MATMULS = {"_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"}
_MATMULS |= dict.fromkeys(GROUPED_MATMULS, 0)
# These write their first argument, or a new tensor, without reading what is there.
_OVERWRITING = {"copy", "_foreach_copy", "fill", "zero", "_foreach_zero", "normal", "uniform"}
# These touch only some rows of a tensor that may be far larger than their result, or their source.
_GATHERING = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}
_SCATTERING = {"index_add_", "index_copy_", "index_put_", "scatter_", "scatter_add_"}
_TENSORS_PER_LAUNCH = 36  # for the kernels that take lists of tensors
# The `scale` that marks the flash operator as a stand-in for the kernel that torch would choose.
BEST_KERNEL_SCALE = float("inf")

NO_BF16 = "this GPU has no bf16 arithmetic, so such matmuls run at the rate of fp32: use fp16"


class Cost(NamedTuple):
    seconds: float
    launches: int
    flops: float = 0.0  # as MFU counts them: only matmuls, and none that a kernel recomputes
    peak_tflops: float = 0.0  # the GPU's, in their precision. For FP8 it is the 16-bit peak.


def only_allocates(name: str) -> bool:
    return name.removeprefix("new_").startswith("empty")


def reads_first_argument(name: str) -> bool:
    takes_its_shape = name.endswith("_like") or name.startswith("new_")
    return not (takes_its_shape or name.removesuffix("_") in _OVERWRITING)


def _is_matmul(operator: Any) -> bool:
    name = operator_name(operator)
    return name.removesuffix("_") in _MATMULS or name.startswith("convolution")


def lacks_bf16(account: Account, operator: Any, read: Sequence[Tensor]) -> bool:
    is_bf16 = _is_matmul(operator) and read[0].dtype == torch.bfloat16
    return is_bf16 and not account.cluster.has_bf16


def in_tf32(account: Account, operator: Any, read: Sequence[Tensor]) -> Account | None:
    """Return the cost model for a matmul in TF32, at half the 16-bit rate, if it can use TF32."""
    cluster = account.cluster  # TF32 came with bf16, in Ampere
    if not (_is_matmul(operator) and read[0].dtype == torch.float32 and cluster.has_bf16):
        return None
    return replace(account, cluster=replace(cluster, fp32_tflops=cluster.tflops / 2))


def uses_tf32(operator: Any) -> bool:
    """Read torch's current setting. By default convolutions use TF32, and matmuls do not."""
    is_convolution = operator_name(operator).startswith("convolution")
    backends: Any = torch.backends
    settings = backends.cudnn.conv if is_convolution else backends.cuda.matmul
    return settings.fp32_precision == "tf32"


def _bytes_of(tensor: Tensor) -> int:
    """Count the bytes that a kernel reads. An expanded dimension is read only once."""
    count = tensor.element_size()
    for length, step in zip(tensor.shape, tensor.stride()):
        count *= length if step else min(length, 1)
    return count


def cost(
    account: Account,
    operator: Any,
    named: dict[str, Any],
    read: Sequence[Tensor],
    written: Sequence[Tensor],
    result: Any,
) -> Cost:
    """Return an operator's cost. `named` has its arguments, and `written` includes new tensors."""
    name, args = operator_name(operator), list(named.values())
    reads, writes = [*map(_bytes_of, read)], [*map(_bytes_of, written)]
    if only_allocates(name) or not any(writes):
        return Cost(0.0, 0)
    if name in _GATHERING:
        reads = [min(size, max(writes)) for size in reads]
    elif name in _SCATTERING:
        reads[0] = writes[0] = min(writes[0], max(reads[1:]))
    elif name == "nll_loss_backward":
        reads = []
    traffic = account.traffic(sum(reads) + sum(writes))

    if lacks_bf16(account, operator, read):
        slow = replace(account.cluster, tflops=account.cluster.fp32_tflops)
        account = replace(account, cluster=slow)
    if (first := _MATMULS.get(name.removesuffix("_"))) is not None:
        left, right = args[first : first + 2]
        if left.dtype != right.dtype and "scaled" not in name:  # `meta` lets this pass
            dtypes = f"{left.dtype} and {right.dtype}"
            raise RuntimeError(f"{name} needs matrices of one dtype, not {dtypes}")
        return matmul(account, left, right, named.get("offs"))
    if name.startswith("_scaled_dot_product"):
        query, key = named["query"], named["key"]
        share = _share_of_scores(named)
        scores = share * query.shape[:-1].numel() * key.size(-2)
        fused = attention(account, name, named, scores, key.size(-2))
        return fused._replace(seconds=max(traffic, fused.seconds))
    if name.startswith("_varlen_attn"):  # `varlen_attention` gives its cost, from the lengths
        return Cost(traffic, 1)
    if formula := flop_registry.get(operator.overloadpacket):  # such as a convolution
        flops, itemsize = formula(*args, out_val=result), read[0].element_size()
        side = (flops / 2) ** (1 / 3)
        seconds = max(traffic, account.product(side, side, side, itemsize))
        return Cost(seconds, 1, flops, _peak_tflops(account, itemsize))
    is_list = args and isinstance(args[0], list) and name.startswith(("_foreach", "_fused"))
    return Cost(traffic, -(-len(args[0]) // _TENSORS_PER_LAUNCH) if is_list else 1)


def _peak_tflops(account: Account, itemsize: int) -> float:
    return account.cluster.tflops if itemsize <= 2 else account.cluster.fp32_tflops


def matmul(
    account: Account, left: Tensor, right: Tensor, offsets: Tensor | None, used: int | None = None
) -> Cost:
    """Return the cost of a plain, a batched or a grouped matmul.

    In a grouped matmul, `offsets` splits one dimension among the groups. We assume equal groups,
    which cover the first `used` entries of that dimension, or else all of it.
    """
    itemsize = left.element_size()
    if itemsize == 1 and not account.cluster.has_fp8:
        raise RuntimeError(f"this matmul is in FP8, which {account.cluster.label} does not have")
    sizes: list[float] = [left.size(-2), right.size(-1), left.size(-1)]  # m, n and k
    batch = left.shape[:-2].numel()
    if offsets is not None:
        split = {(2, 3): 0, (3, 2): 1, (2, 2): 2}[left.ndim, right.ndim]
        batch = len(offsets)
        sizes[split] = min(sizes[split], sizes[split] if used is None else used) / batch
    m, n, k = sizes
    launches = (
        batch if offsets is not None and not properties.has_grouped_kernel(account.cluster) else 1
    )
    # A matrix's larger stride is the length of its rows in memory, even if it is transposed.
    alignment = math.gcd(right.size(-1), *(max(each.stride()[-2:]) for each in (left, right)))
    seconds = launches * account.product(m, n, k, itemsize, batch / launches, alignment)
    return Cost(seconds, launches, 2 * batch * m * n * k, _peak_tflops(account, itemsize))


def generic_scale(share: float = 1.0) -> float:
    """Return the `scale` that marks a kernel as FlashAttention-2's or FlexAttention's.

    It computes only `share` of its scores. No real scale is negative, and autograd passes the scale
    on to the backward kernel.
    """
    return -max(share, 1e-9)


def _is_generic(name: str, named: dict[str, Any]) -> bool:
    scale = named.get("scale") or 0
    is_flash = "flash" in name and scale != BEST_KERNEL_SCALE  # called directly, as by a ring
    return is_flash or name.startswith("_varlen_attn") or scale < 0


def _share_of_scores(named: dict[str, Any]) -> float:
    scale = named.get("scale") or 0
    return (-scale if scale < 0 else 1.0) * (0.5 if named.get("is_causal") else 1.0)


def varlen_attention(
    account: Account, name: str, named: dict[str, Any], query_ends: Tensor, key_ends: Tensor
) -> Cost:
    """Return the cost of attention over packed sequences, which end at these positions."""
    queries, keys = query_ends.diff().double(), key_ends.diff().double()
    before, after = named.get("window_size") or (-1, -1)
    scores = queries * keys
    for reach in before, 0 if named.get("is_causal") else after:
        if reach >= 0:  # the window hides a triangle of each sequence's scores
            scores -= (queries.minimum(keys) - reach).clamp(min=0).square() / 2
    seq = float((queries * keys).sum() / queries.sum().clamp(min=1))
    return attention(account, name, named, float(scores.sum()) * named["query"].size(1), seq)


def attention(
    account: Account, name: str, named: dict[str, Any], scores: float, seq: float
) -> Cost:
    """Return the cost of a fused kernel that computes `scores` scores, in sequences of `seq`."""
    query, value = named["query"], named["value"]
    flops, itemsize = 2.0 * scores * (query.size(-1) + value.size(-1)), query.element_size()
    backward = name.endswith("backward")  # two matmuls for each forward one, and the scores again
    # A sparse mask leaves a query as few keys as a shorter sequence under a causal mask does.
    seq = min(seq, 2 * scores / max(1, query.shape[:-1].numel()))
    seconds = account.attention(
        flops * (2.5 if backward else 1),
        itemsize,
        seq=seq,
        head_dim=query.size(-1),
        backward=backward,
        generic=_is_generic(name, named),
    )
    return Cost(seconds, 1, flops * (2 if backward else 1), _peak_tflops(account, itemsize))
