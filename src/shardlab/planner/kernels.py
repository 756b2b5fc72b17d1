"""The kernels that run `model/gpt.py`, eagerly or fused: their shapes, bytes and number.

Nothing here is fitted. A kernel other than a matmul reads each input once and writes each output
once, so `x + y` moves the bytes of three tensors. The cost model converts each kernel to seconds.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from shardlab.hardware import Account
from shardlab.planner.job import Job
from shardlab.planner.workload import FP32, Microbatch

FP8 = 1  # bytes


@dataclass
class KernelCosts:
    """The total cost of some kernels. `seconds` is GPU time."""

    account: Account
    seconds: float = 0
    kernels: float = 0
    flops: float = 0  # of matmuls and attention
    bytes_moved: float = 0  # by all other kernels

    def matmul(
        self,
        m: float,
        n: float,
        k: float,
        itemsize: int,
        batch: float = 1,
        times: float = 1,
        alignment: int = 8,
    ) -> None:
        self.seconds += times * self.account.product(m, n, k, itemsize, batch, alignment)
        self.kernels += times
        self.flops += times * 2 * batch * m * n * k

    def attention(self, flops: float, itemsize: int, times: float = 1, **shape: Any) -> None:
        self.seconds += times * self.account.attention(flops, itemsize, **shape)
        self.kernels += times
        self.flops += times * flops

    def elementwise(self, nbytes: float, kernels: float = 1) -> None:
        """Add `kernels` memory-bound kernels, which read and write `nbytes` in total."""
        if kernels:
            self.seconds += kernels * self.account.traffic(nbytes / kernels)
            self.kernels += kernels
            self.bytes_moved += nbytes

    def add(self, other: "KernelCosts", times: float = 1) -> None:
        self.seconds += times * other.seconds
        self.kernels += times * other.kernels
        self.flops += times * other.flops
        self.bytes_moved += times * other.bytes_moved


class LayerCosts(NamedTuple):
    """A layer's forward (F), backward for the input (I), and backward for the weights (W)."""

    F: KernelCosts
    I: KernelCosts
    W: KernelCosts

    @classmethod
    def empty(cls, job: Job) -> "LayerCosts":
        return cls(KernelCosts(job.account), KernelCosts(job.account), KernelCosts(job.account))

    def add(self, *others: "LayerCosts") -> None:
        for other in others:
            for costs, added in zip(self, other):
                costs.add(added)


class BlockCosts(NamedTuple):
    """The kernels of a block. `total` has all of them, and the other fields have subsets."""

    total: LayerCosts
    attention: LayerCosts  # from the queries, keys and values to attention's output
    columns: LayerCosts  # the column-parallel layers
    norms_and_activation: LayerCosts
    output: LayerCosts  # the MLP's last matmul, and the residual addition after it
    every_second_matmul: KernelCosts  # the forward passes of k, attention's output layer, and up


@lru_cache(maxsize=4096)
def block(micro: Microbatch) -> BlockCosts:
    """Return the kernels of one block for one microbatch."""
    job, tp = micro.job, micro.tp
    config, counts = job.model, job.counts
    rest, columns, norms_and_activation, output = (LayerCosts.empty(job) for _ in range(4))

    for inputs, outputs, split in counts.attention_matrices:
        if split == "column":
            _linear(columns, micro, inputs, outputs / tp, bias=config.qkv_bias)
        elif split == "row":
            _linear(rest, micro, inputs / tp, outputs, bias=config.bias)
        else:
            _linear(rest, micro, inputs, outputs, bias=config.qkv_bias)
    if ffn_size := counts.dense_mlp_width / tp:
        for _ in range(counts.mlp_matrices - 1):  # up, and any gate
            _linear(columns, micro, config.width, ffn_size, bias=config.has_mlp_bias)
        _linear(output, micro, ffn_size, config.width, bias=config.has_mlp_bias)
    if config.experts:
        _moe(rest, micro)

    norms_and_activation.F.elementwise(2 * 2 * micro.block_input, kernels=2)  # the norms
    norms_and_activation.I.elementwise(2 * 3 * micro.block_input, kernels=2)
    _activation(norms_and_activation, micro)
    rest.F.elementwise(3 * micro.block_input)  # the residual additions
    output.F.elementwise(3 * micro.block_input)
    _before_attention(rest, micro)
    if not job.software.fuses_kernels:
        _unfused(rest, micro)
    is_batch_first = job.software.framework == "torchtitan" or not job.software.fuses_kernels
    if micro.sp and micro.sequences > 1 and is_batch_first:
        # copies between the message's order and the activation's order
        rest.F.elementwise(4 * 2 * micro.activation, kernels=4)
        rest.I.elementwise(6 * 2 * micro.activation, kernels=6)

    attention = _attention(micro)
    rest.add(attention, columns, norms_and_activation, output)
    return BlockCosts(rest, attention, columns, norms_and_activation, output, _every_second(micro))


def _every_second(micro: Microbatch) -> KernelCosts:
    """Return the linear layers that torchtitan's selective recomputation runs again."""
    job, layer = micro.job, LayerCosts.empty(micro.job)
    if micro.repeats_matmuls:
        for inputs, outputs, split in job.counts.attention_matrices[1::2]:
            _linear(layer, micro, inputs, outputs / (1 if split == "replicated" else micro.tp))
        if ffn_size := job.counts.dense_mlp_width / micro.tp:
            _linear(layer, micro, job.model.width, ffn_size)
        if job.model.experts:  # it saves no grouped matmul
            _moe(layer, micro)
    return layer.F


def _matmul_itemsize(job: Job) -> int:
    """Return the itemsize that sets the speed of matmuls. Emulated bf16 is as slow as fp32."""
    is_emulated = job.precision == "bf16" and not job.cluster.has_bf16
    return FP32 if is_emulated else job.itemsize


def _matmuls(
    layer: LayerCosts,
    rows: float,
    inputs: float,
    outputs: float,
    itemsize: int,
    times: float = 1,
    batch: float = 1,
) -> None:
    """Add the three matmuls of a linear layer: y = x Aᵀ, dx = dy A and dA = dyᵀ x."""
    # Megatron-LM pads the vocabulary, and torchtitan's compiler can pad a matmul's operands.
    is_padded = layer.F.account.software.framework != "eager"
    alignment = 8 if is_padded else math.gcd(math.ceil(inputs), math.ceil(outputs))
    layer.F.matmul(rows, outputs, inputs, itemsize, batch, times, alignment)
    layer.I.matmul(rows, inputs, outputs, itemsize, batch, times, alignment)
    layer.W.matmul(outputs, inputs, rows, itemsize, batch, times, alignment)


def _linear(
    layer: LayerCosts,
    micro: Microbatch,
    inputs: float,
    outputs: float,
    *,
    bias: bool = False,
    rows: float | None = None,
    times: float = 1,
    batch: float = 1,
) -> None:
    """Add `times` kernels of `batch` linear layers. By default the input has a row per token."""
    job, rows = micro.job, rows or micro.tokens
    is_fp8 = job.precision == "fp8"
    _matmuls(layer, rows, inputs, outputs, FP8 if is_fp8 else _matmul_itemsize(job), times, batch)
    if bias and job.software.framework != "megatron":  # its matmul sums the gradient as well
        layer.I.elementwise(rows * outputs * job.itemsize)
    if not is_fp8:
        return
    # One kernel finds a tensor's maximum. Another writes it in FP8, also transposed.
    reads, weights = 2, inputs * outputs
    if (
        job.software.framework == "megatron"
    ):  # it casts weights once per step, and fuses the maximum
        reads, weights = 1, 0
    cast = times * batch * (reads * job.itemsize + 2 * FP8)
    layer.F.elementwise(
        cast * (rows * inputs + weights), kernels=reads * (1 + bool(weights)) * times
    )
    layer.I.elementwise(cast * rows * outputs, kernels=reads * times)


def _expert_kernels(micro: Microbatch) -> float:
    """Return the kernels per operation of a rank's experts. The frameworks use grouped kernels."""
    job = micro.job
    return job.model.experts / micro.ep if job.software.framework == "eager" else 1


def _activation(layer: LayerCosts, micro: Microbatch) -> None:
    config, counts = micro.job.model, micro.job.counts
    mlps = bool(counts.dense_mlp_width) + counts.moe_fraction * _expert_kernels(micro)
    if config.mlp == "swiglu" and micro.job.software.fuses_kernels:
        layer.F.elementwise(3 * micro.ffn, kernels=mlps)
        layer.I.elementwise(5 * micro.ffn, kernels=mlps)
    elif config.mlp == "swiglu":
        layer.F.elementwise((2 + 3) * micro.ffn, kernels=2 * mlps)  # SiLU, and a multiplication
        layer.I.elementwise(3 * 3 * micro.ffn, kernels=3 * mlps)
    else:
        layer.F.elementwise(2 * micro.ffn, kernels=mlps)
        layer.I.elementwise(3 * micro.ffn, kernels=mlps)


def _before_attention(layer: LayerCosts, micro: Microbatch) -> None:
    """Add the norms and RoPE that are applied to the queries and the keys."""
    config = micro.job.model
    both = micro.queries * (1 + config.kv_heads / config.heads)
    if config.qk_norm:
        layer.F.elementwise(2 * both, kernels=2)
        layer.I.elementwise(3 * both, kernels=2)
    if config.rope_base and micro.job.software.fuses_kernels:
        layer.F.elementwise(2 * both)
        layer.I.elementwise(2 * both)
    elif config.rope_base:
        layer.F.elementwise(0, kernels=2 * (22 if config.rope_scaling else 11))  # the angles
        # Four multiplications and two additions, each on half of the elements, and one `cat`.
        layer.F.elementwise((4 + 3 + 2) * both, kernels=2 * 7)
        layer.I.elementwise((4 + 3 + 2 + 1) * both, kernels=2 * 8)  # and a negation


def _attention(micro: Microbatch) -> LayerCosts:
    job, cp = micro.job, micro.cp
    layer, config, counts = LayerCosts.empty(job), job.model, job.counts
    if job.software.scores == "fused":
        # The kernel skips the masked half of the scores, and backward recomputes the other half.
        flops = micro.tokens * job.seq * (counts.query_width + counts.value_width) / micro.tp
        shard = {"seq": job.seq / cp, "head_dim": (config.head_dim + config.value_dim) / 2}
        # Our ring calls FlashAttention-2 itself, because it needs the log-sum-exp.
        shard["generic"] = cp > 1 and job.software.framework == "eager"
        layer.F.attention(flops / cp, _matmul_itemsize(job), cp, **shard)
        layer.I.attention(2.5 * flops / cp, _matmul_itemsize(job), cp, **shard, backward=True)
    else:
        heads = micro.sequences * config.heads / micro.tp
        for width in (counts.query_width, counts.value_width):
            shape = job.seq / cp, job.seq, width / config.heads
            layer.F.matmul(*shape, _matmul_itemsize(job), heads)
            layer.I.matmul(*shape, _matmul_itemsize(job), heads, times=2)
        scores = micro.tokens * job.seq * config.heads / micro.tp * job.itemsize
        layer.F.elementwise(2 * scores + micro.scores, kernels=2)  # the softmax, and its dropout
        layer.I.elementwise(3 * scores + micro.scores, kernels=2)
    if cp > 1:  # approximate: each ring step's results are merged into running sums in fp32
        merging = 3 * cp * FP32 / job.itemsize
        layer.F.elementwise(merging * micro.attention_output, kernels=6 * cp)
        layer.I.elementwise(merging * (micro.queries + micro.keys_values), kernels=6 * cp)
    return layer


def _unfused(layer: LayerCosts, micro: Microbatch) -> None:
    """Add the additions and copies that need kernels of their own if nothing is fused."""
    job, config = micro.job, micro.job.model
    # adding the gradients at the residual connections
    layer.I.elementwise(2 * 3 * micro.block_input, kernels=2)
    if not micro.sp:  # adding the gradients of layers that share an input: q, k, v and up, gate
        sums = 2 + (job.counts.mlp_matrices - 2)
        layer.I.elementwise(sums * 3 * micro.activation, sums)
    if micro.has_dropout:
        for costs in (layer.F, layer.I):
            costs.elementwise(2 * (2 + 1 / job.itemsize) * micro.block_input, kernels=2)
    if micro.tp == 1:
        return
    if not micro.sp:  # an all-reduce works on a copy
        layer.F.elementwise(2 * 2 * micro.activation, kernels=2)
        layer.I.elementwise(2 * 2 * micro.activation, kernels=2)
    biases = config.bias + config.has_mlp_bias  # added after the all-reduce
    layer.F.elementwise(biases * 2 * micro.block_input, kernels=biases)


def _moe(layer: LayerCosts, micro: Microbatch) -> None:
    """Add the router, and this rank's experts."""
    job, tokens = micro.job, micro.moe_tokens
    config, counts, routed = job.model, job.counts, job.counts.moe_fraction
    _matmuls(layer, tokens, config.width, config.experts, _matmul_itemsize(job), routed)
    owned, ffn_size = config.experts / micro.ep, counts.expert_width / micro.expert_tp
    times = routed * _expert_kernels(micro)
    shape: dict[str, Any] = {"rows": tokens * config.top_k / owned, "batch": routed * owned / times}
    up_and_gate = counts.mlp_matrices - 1
    _linear(layer, micro, config.width, ffn_size, times=up_and_gate * times, **shape)
    _linear(layer, micro, ffn_size, config.width, times=times, **shape)
    if job.software.framework == "megatron":  # one kernel sorts the tokens, and one sums them
        for costs in (layer.F, layer.I):
            costs.elementwise(2 * (micro.routed_tokens + micro.moe_input), kernels=10 * routed)
        return
    # Approximate: many small kernels sort, concatenate, unsort, weight and sum the tokens.
    layer.F.elementwise(10 * micro.routed_tokens, kernels=30 * routed)
    layer.I.elementwise(14 * micro.routed_tokens, kernels=25 * routed)
    if job.software.framework == "eager":  # the experts' gradients are stacked
        gradient_bytes = routed * owned * counts.mlp_weights / micro.expert_tp * job.itemsize
        layer.W.elementwise(2 * gradient_bytes, kernels=counts.mlp_matrices * routed)


@lru_cache(maxsize=4096)
def embedding(micro: Microbatch) -> LayerCosts:
    """Return the kernels of the embedding for one microbatch."""
    job, config = micro.job, micro.job.model
    layer = LayerCosts.empty(job)
    layer.F.elementwise(2 * micro.activation)
    layer.I.elementwise(micro.activation + config.vocab * config.width / micro.tp * job.itemsize)
    if not config.rope_base:  # the position embedding
        layer.F.elementwise(2 * micro.block_input, kernels=3)
        layer.I.elementwise(micro.block_input, kernels=2)
    if micro.tp > 1:  # tokens in other ranks' vocabulary shards are found and set to zero
        layer.F.elementwise(2 * micro.activation, kernels=13)
        layer.I.elementwise(2 * micro.activation)
    return layer


@lru_cache(maxsize=4096)
def head(micro: Microbatch) -> LayerCosts:
    """Return the kernels of the head and of the loss, which is computed in fp32."""
    job, config, size = micro.job, micro.job.model, micro.job.itemsize
    layer = LayerCosts.empty(job)
    layer.F.elementwise(2 * micro.block_input)  # the norm
    layer.I.elementwise(3 * micro.block_input)
    _matmuls(layer, micro.tokens, config.width, config.vocab / micro.tp, _matmul_itemsize(job))
    cast = size + FP32 if size < FP32 else 0
    if job.software.fuses_kernels:  # two passes over the logits each way, through an fp32 copy
        for costs in (layer.F, layer.I):
            costs.elementwise((size + 2 * FP32) * micro.logits, kernels=4)
    elif micro.tp == 1:
        layer.F.elementwise((cast + 2 * FP32) * micro.logits, kernels=4)  # log_softmax
        # nll_loss and log_softmax
        layer.I.elementwise((FP32 + 3 * FP32 + cast) * micro.logits, kernels=4)
    else:  # forward: max, subtraction, exp and sum; backward: one multiplication
        layer.F.elementwise((size + (size + FP32) + 2 * FP32 + FP32) * micro.logits, kernels=28)
        layer.I.elementwise((2 * FP32 + cast) * micro.logits, kernels=8)
    return layer
