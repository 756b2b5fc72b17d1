"""The parameters and activations of one rank under a layout. They decide its time and memory."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from shardlab.planner.job import Job
from shardlab.train.layout import Layout

FP32 = 4  # bytes


class StageLayers(NamedTuple):
    """The layers that a pipeline stage holds."""

    blocks: int
    first: bool  # has the embedding
    last: bool  # has the head


def stage_layers(balance: list[int]) -> list[StageLayers]:
    """Convert layers per stage, in which the embedding and the head count as one layer each."""
    stages = []
    for index, layers in enumerate(balance):
        first, last = index == 0, index == len(balance) - 1
        stages.append(StageLayers(layers - int(first) - int(last), first, last))
    return stages


def merge_stages(stages: Iterable[StageLayers]) -> StageLayers:
    """Combine a rank's stages into one."""
    blocks, first, last = zip(*stages)
    return StageLayers(sum(blocks), any(first), any(last))


class Microbatch:
    """The sizes of one microbatch on one rank. We assume that all experts get equal loads."""

    def __init__(self, job: Job, sequences: int, cp: int, tp: int, sp: bool, ep: int) -> None:
        self.job, self.sequences = job, sequences
        self.cp, self.tp, self.sp, self.ep = cp, tp, sp, ep
        config, counts, size = job.model, job.counts, job.itemsize

        # Numbers of elements.
        self.tokens = tokens = sequences * job.seq / cp
        self.logits = tokens * config.vocab / tp

        # Bytes of activations.
        self.activation = tokens * config.width * size  # shape (b, s, h), not sharded
        self.block_input = self.activation / tp if sp else self.activation  # sharded under sp
        self.queries = tokens * counts.query_width * size / tp
        self.keys_values = tokens * counts.key_value_width * size / tp  # keys and values together
        self.attention_output = tokens * counts.value_width * size / tp
        # Each token is copied once for each of its experts.
        self.routed_tokens = counts.moe_fraction * config.top_k * self.activation
        routed_width = counts.moe_fraction * config.top_k * counts.expert_width
        self.ffn = tokens * (counts.dense_mlp_width + routed_width) * size / tp
        self.saved = self._saved_by_a_block()  # without the attention scores
        self.scores = 0.0
        if job.software.scores != "fused":  # the softmax, its dropout, and a one-byte mask
            self.scores = (2 * size + 1) * tokens * job.seq * config.heads / tp

    @property
    def has_dropout(self) -> bool:
        return self.job.software.dropout or bool(self.job.model.dropout)

    def _saved_by_a_block(self) -> float:
        """Return the bytes saved for backward. For GPT-2, that is 4 + 12/tp tensors of (b, s, h).

        With sequence parallelism it is 16/tp of them.
        """
        job, counts = self.job, self.job.counts
        # The inputs of the two norms, and their outputs unless those are recomputed.
        outside_regions = 2.0 if job.software.selective else 4.0
        if self.has_dropout:
            outside_regions += 2 / job.itemsize  # two masks, of one byte per element
        in_attention = self.queries + self.keys_values + self.attention_output
        in_attention += FP32 * self.tokens * job.model.heads / self.tp  # the log-sum-exp
        in_mlp = counts.mlp_matrices * self.ffn  # the input or output of each matmul
        if job.software.selective:  # the input of the last matmul is recomputed
            in_mlp -= self.ffn
        elif job.model.mlp == "swiglu" and not job.software.fuses_kernels:
            in_mlp += self.ffn  # SiLU's output, for the multiplication
        saved = outside_regions * self.block_input + in_attention + in_mlp
        # The router's input is not sharded, even with sp.
        router_input = counts.moe_fraction * (self.activation - self.block_input)
        saved += router_input + 2 * self.routed_tokens  # the experts' inputs and outputs
        return saved


# Many layouts have the same microbatch. They share one object, which is the cache key of its costs.
_microbatch = lru_cache(maxsize=4096)(Microbatch)


class Workload:
    """The parameters and the microbatch of one rank under a layout."""

    def __init__(self, job: Job, layout: Layout, microbatches: int) -> None:
        self.job, self.layout, self.microbatches = job, layout, microbatches
        config, counts, tp = job.model, job.counts, layout.tp
        sequences = math.ceil(job.batch / (layout.dp * microbatches))
        self.microbatch = _microbatch(job, sequences, layout.cp, tp, layout.sp, layout.ep)

        self.replicas = layout.dp * layout.cp  # ranks with the same weights
        self.zero = layout.zero if self.replicas > 1 else 0
        if layout.keep_gathered and self.zero == 2:
            self.zero = 1  # ZeRO-2 that reduces once per step is ZeRO-1
        self.keeps_gathered = layout.keep_gathered and self.zero == 3
        # The ranks over which ZeRO shards the model, and an expert. With HSDP there are fewer.
        self.shards = layout.shard_size or self.replicas
        self.expert_shards = math.gcd(self.shards, self.replicas // layout.ep)
        self.grad_size = FP32 if microbatches > 1 else job.itemsize  # accumulated in fp32

        # Numbers of parameters.
        self.block = counts.block_parameters(tp)  # without its routed experts
        experts = counts.moe_fraction * config.experts / layout.ep
        self.experts = experts * counts.mlp_weights / tp  # per block
        self.embedding = config.vocab * config.width / tp  # the embedding, or the head

    def embeddings(self, stage: StageLayers) -> int:
        """Count the stage's embedding and head matrices. If they are tied, they count as one."""
        ends = stage.first + stage.last
        return min(1, ends) if self.job.model.tied else ends

    def parameters(self, stage: StageLayers) -> tuple[float, float]:
        """Return how many parameters a rank computes with, and how many it owns under ZeRO."""
        dense = stage.blocks * self.block + self.embeddings(stage) * self.embedding
        if stage.first:
            dense += self.job.counts.position_parameters
        experts = stage.blocks * self.experts
        used = dense + experts
        if not self.zero:
            return used, used
        return used, dense / self.shards + experts / self.expert_shards
