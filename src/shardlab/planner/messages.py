"""What a layout's messages take, with ranks placed as the trainer places them: tp innermost."""

import math
from typing import NamedTuple

from shardlab.parallel.engine.buckets import BUCKET_BYTES
from shardlab.planner.job import Job
from shardlab.planner.share import Share, StageLayers
from shardlab.train.layout import Layout


def _nodes(job: Job, ranks: int, stride: int) -> int:
    """How many nodes a group spans, if its ranks are `stride` apart."""
    return math.ceil(ranks / max(1, job.cluster.per_node // stride))


def stall(job: Job, layout: Layout) -> float:
    """What `Account.stall` adds to the posting of each of tensor parallelism's calls."""
    if not job.software.stalls:
        return 0.0
    if _nodes(job, layout.pp, layout.ranks // layout.pp) > 1:
        return job.account.stall(layout.tp)
    # Where only the tensor-parallel group crosses nodes, some runs stalled as much and most far
    # less. Half of the stall, for only the ranks on other nodes, lies between the two.
    return job.account.stall(max(0, layout.tp - job.cluster.per_node)) / 2


def collective(job: Job, kind: str, whole: float, ranks: int, stride: int) -> float:
    return job.account.collective(kind, whole, ranks, _nodes(job, ranks, stride))


def gather(job: Job, whole: float, ranks: int, stride: int) -> float:
    """An all-gather or a reduce-scatter. Across nodes it uses each local member's network card."""
    return collective(job, "all_gather", whole, ranks, stride)


def send(job: Job, size: float, ranks: int, stride: int) -> float:
    """Every rank of a group to its neighbour: as slow as the slowest link among them."""
    return job.account.message(size, same_node=_nodes(job, ranks, stride) == 1)


def boundary(share: Share) -> float:
    """Seconds to pass one microbatch's activations, or their gradient, to the next stage."""
    job, layout, micro = share.job, share.layout, share.microbatch
    size = micro.unit / layout.tp if job.software.scatters_boundaries else micro.boundary
    return send(job, size, layout.pp, layout.ranks // layout.pp)


class Pass(NamedTuple):
    """One collective for each bucket of a stage's parameters."""

    seconds: float
    first_layer: float  # the seconds for that layer. Forward waits for it, and backward ends on it
    calls: float

    def beside(self, compute: float) -> float:
        """The seconds that are left over when it runs beside `compute`."""
        return max(self.seconds - compute, self.first_layer)


def across_shards(share: Share, stage: StageLayers, kind: str, itemsize: int) -> Pass:
    """Among the ranks that share out one copy of the model: without HSDP, all its replicas."""
    return _pass(share, stage, kind, itemsize, between_copies=False)


def across_copies(share: Share, stage: StageLayers) -> Pass:
    """HSDP's all-reduce of each shard's gradients, among the ranks that hold that shard."""
    return _pass(share, stage, "all_reduce", share.grad_size, between_copies=True)


def _pass(share: Share, stage: StageLayers, kind: str, itemsize: int, between_copies: bool) -> Pass:
    job, layout, counts = share.job, share.layout, share.job.counts

    def buckets(parameters: float, matrices: int, ep: int = 1) -> tuple[float, float]:
        """The seconds and the calls. Experts have 1/`ep` as many replicas as the rest."""
        shards = share.shards if ep == 1 else share.expert_shards
        ranks, stride = shards, layout.tp * ep
        if between_copies:
            parameters /= shards
            ranks, stride = share.replicas // ep // shards, stride * shards
        if ranks == 1:
            return 0.0, 0.0
        # ZeRO-3 sends a layer at a time. Any other bucket closes with the matrix that fills it.
        calls = min(matrices, parameters * job.itemsize / BUCKET_BYTES)
        if share.zero == 3 and not between_copies:
            calls = 1
        return calls * collective(job, kind, parameters * itemsize / calls, ranks, stride), calls

    matrices = len(counts.attention_matrices) + counts.mlp_matrices
    if layout.ep == 1:
        block, block_calls = buckets(share.block + share.experts, matrices)
    else:
        dense = buckets(share.block, matrices)
        experts = buckets(share.experts, counts.mlp_matrices, layout.ep)
        block, block_calls = dense[0] + experts[0], dense[1] + experts[1]
    tables = share.tables(stage)
    table, table_calls = buckets(share.table, matrices=1) if tables else (0.0, 0.0)
    return Pass(
        seconds=stage.blocks * block + tables * table,
        first_layer=table if stage.first or not stage.blocks else block,
        calls=stage.blocks * block_calls + tables * table_calls,
    )
