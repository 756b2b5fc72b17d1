"""One rank's share of the parameters and of a microbatch, from which time and memory follow."""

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


def stages_of(balance: list[int]) -> list[StageLayers]:
    """A balance counts the embedding and the head as a layer each."""
    stages = []
    for index, layers in enumerate(balance):
        first, last = index == 0, index == len(balance) - 1
        stages.append(StageLayers(layers - int(first) - int(last), first, last))
    return stages


def merged(stages: Iterable[StageLayers]) -> StageLayers:
    """A rank's stages, counted as one."""
    blocks, first, last = zip(*stages)
    return StageLayers(sum(blocks), any(first), any(last))


class Microbatch:
    """The sizes of a microbatch on one rank. Experts' loads count as even."""

    def __init__(self, job: Job, sequences: int, cp: int, tp: int, sp: bool, ep: int) -> None:
        self.job, self.sequences = job, sequences
        self.cp, self.tp, self.sp, self.ep = cp, tp, sp, ep
        config, counts, size = job.config, job.counts, job.itemsize

        # Numbers.
        self.tokens = tokens = sequences * job.seq / cp
        self.logits = tokens * config.vocab / tp

        # Bytes of activations.
        self.unit = tokens * config.width * size  # one of shape (b, s, h), before tp cuts it
        self.boundary = self.unit / tp if sp else self.unit  # between two blocks
        self.queries = tokens * counts.score_width * size / tp
        self.keys = tokens * counts.key_value_width * size / tp  # with the values
        self.attended = tokens * counts.value_width * size / tp  # attention's output
        self.slots = counts.routed_share * config.top_k * self.unit  # a row for each chosen expert
        routed_width = counts.routed_share * config.top_k * counts.expert_width
        self.hidden = tokens * (counts.dense_mlp_width + routed_width) * size / tp
        self.saved = self._saved_by_a_block()  # without the scores
        self.scores = 0.0
        if job.software.scores != "fused":  # the softmax, its dropout, and a byte of mask
            self.scores = (2 * size + 1) * tokens * job.seq * config.heads / tp

    @property
    def has_dropout(self) -> bool:
        return self.job.software.dropout or bool(self.job.config.dropout)

    def _saved_by_a_block(self) -> float:
        """For a GPT-2 block, lesson 11's 4 + 12/p units, or 16/p with sp."""
        job, counts = self.job, self.job.counts
        # The inputs of two norms, and their outputs unless those are made again.
        outside_regions = 2.0 if job.software.selective else 4.0
        if self.has_dropout:
            outside_regions += 2 / job.itemsize  # two masks, of a byte an element
        in_attention = self.queries + self.keys + self.attended
        in_attention += FP32 * self.tokens * job.config.heads / self.tp  # the log-sum-exp
        in_mlp = counts.mlp_matrices * self.hidden  # each matrix makes or takes one
        if job.software.selective:  # what the last one takes is made again
            in_mlp -= self.hidden
        elif job.config.mlp == "swiglu" and not job.software.fuses_kernels:
            in_mlp += self.hidden  # SiLU's output, for the multiplication
        saved = outside_regions * self.boundary + in_attention + in_mlp
        router_input = counts.routed_share * (self.unit - self.boundary)  # whole, even with sp
        saved += router_input + 2 * self.slots  # each slot's row before and after its expert
        return saved


# Many layouts have the same microbatch. They get one object, by which its costs are remembered.
_microbatch = lru_cache(maxsize=4096)(Microbatch)


class Share:
    """The parameters and the microbatch that a layout leaves to one rank."""

    def __init__(self, job: Job, layout: Layout, microbatches: int) -> None:
        self.job, self.layout, self.microbatches = job, layout, microbatches
        config, counts, tp = job.config, job.counts, layout.tp
        sequences = math.ceil(job.batch / (layout.dp * microbatches))
        self.microbatch = _microbatch(job, sequences, layout.cp, tp, layout.sp, layout.ep)

        self.replicas = layout.dp * layout.cp  # ranks with the same weights
        self.zero = layout.zero if self.replicas > 1 else 0
        if layout.keep_gathered and self.zero == 2:
            self.zero = 1  # stage 2 that reduces only once is stage 1
        self.keeps_gathered = layout.keep_gathered and self.zero == 3
        # The ranks that share out one copy of the model, and of an expert. HSDP makes them fewer.
        self.shards = layout.shard_size or self.replicas
        self.expert_shards = math.gcd(self.shards, self.replicas // layout.ep)
        self.grad_size = FP32 if microbatches > 1 else job.itemsize  # they accumulate in fp32

        # Numbers of parameters.
        self.block = counts.block_parameters(tp)  # without its routed experts
        experts = counts.routed_share * config.experts / layout.ep
        self.experts = experts * counts.mlp_weights / tp  # of a block
        self.table = config.vocab * config.width / tp  # the embedding, or the head

    def tables(self, stage: StageLayers) -> int:
        """How many of the embedding and the head it holds. Tied, they are one."""
        ends = stage.first + stage.last
        return min(1, ends) if self.job.config.tied else ends

    def parameters(self, stage: StageLayers) -> tuple[float, float]:
        """How many a rank computes with, and how many of them are its own under ZeRO."""
        dense = stage.blocks * self.block + self.tables(stage) * self.table
        if stage.first:
            dense += self.job.counts.position_parameters
        experts = stage.blocks * self.experts
        held = dense + experts
        if not self.zero:
            return held, held
        return held, dense / self.shards + experts / self.expert_shards
