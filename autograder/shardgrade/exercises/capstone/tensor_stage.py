"""Milestone 1, `TensorStage`: some layers of a GPT, sharded by tensor parallelism."""

from functools import partial
from itertools import pairwise
from typing import Any

from torch.distributed import ProcessGroup

from shardgrade.exercises.capstone.small_jobs import (
    EMBEDDING,
    MeshJob,
    batch_of,
    count_elements,
    expect_loss,
    expect_shards,
    expect_shared_work,
    failures_in,
    gradients_of,
    milestone,
    single_device,
    small_job,
    weight_of,
)
from shardgrade.exercises.common import Answer
from shardgrade.exercises.matmuls import MarkMatmuls
from shardgrade.expect import expect, expect_memory
from shardgrade.trial import RankGroup, Trial
from shardlab.model import IGNORE
from shardlab.ranks import Run
from shardlab.trace import span

stage = milestone("TensorStage")


def _run_stages(answer: Answer, group: ProcessGroup, job: MeshJob, cuts: list[int]) -> Any:
    """Build all the stages on this rank, and run them in sequence."""
    with span("build"):
        spans = [range(*ends) for ends in pairwise(cuts)]
        stages = [answer(job.config, partial(weight_of, job), layers, group) for layers in spans]
    x, targets = batch_of(job, 0)
    with MarkMatmuls():
        for one in stages:
            x = one(x, targets)
        (x / (targets != IGNORE).sum()).backward()
    return x, [gradients_of(one.pieces) for one in stages]


def _stages_match(trial: Trial, group: RankGroup, inner_cuts: list[int]) -> tuple[MeshJob, Run]:
    job = small_job(trial)
    cuts = [0, *inner_cuts, job.config.layers + 2]
    run = trial.launch_group(_run_stages, job, cuts, group=group, travels=1000)
    ((loss, gradients, _),) = single_device(job)
    merged: list[dict] = []
    with failures_in(group):
        for rank, result in enumerate(run.results):
            merged.append({})
            if result is None:
                continue
            real = (batch_of(job, 0)[1] != IGNORE).sum()
            expect_loss(result[0], loss * real, f"rank {rank}'s summed loss")
            for name, (offset, grad) in (item for own in result[1] for item in own.items()):
                both = name in merged[-1]
                expect(not both or name == EMBEDDING, f"Two stages hold {name}.")
                merged[-1][name] = offset, (grad + merged[-1][name][1] if both else grad)
        expect_shards(merged, gradients, "gradient")
    return job, run


@stage.criterion("the whole model on one rank", points=2)
def on_one_rank(trial: Trial) -> None:
    _stages_match(trial, RankGroup(ranks=1), [])


@stage.criterion("along tp: the single-device loss and gradients", points=4, after=on_one_rank)
def along_tp(trial: Trial) -> None:
    _stages_match(trial, RankGroup(ranks=3, members=(1, 2)), [])
    _stages_match(trial, RankGroup(ranks=trial.vary(3, 3, 4)), [])


@stage.criterion("in several stages, each with only its own shards", points=2, after=along_tp)
def in_stages(trial: Trial) -> None:
    job, run = _stages_match(trial, RankGroup(ranks=4), [1, 3])
    most = 0.4 * job.config.parameters  # 1/4, a second embedding, and replicated weights
    for rank, (_, by_stage) in enumerate(run.results):
        held = sum(map(count_elements, by_stage))
        expect(
            held <= most,
            f"Along tp, rank {rank} of 4 holds {held / job.config.parameters:.0%} of the model. "
            "Shard every matrix of a block, and the embedding matrix.",
        )
        live = run.trace.within("build").spans[rank][0].memory_after
        expect_memory(
            live <= 1.1 * 4 * held,
            f"Along tp, rank {rank} keeps {live:,} bytes for shards of {4 * held:,}. A slice keeps "
            "the full tensor in memory, unless you clone it.",
        )
    expect_shared_work(job, run, "tp")


stage.safe_on_nccl(points=1, after=along_tp)
