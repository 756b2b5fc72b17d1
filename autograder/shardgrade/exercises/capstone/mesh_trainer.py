"""Milestone 2, `MeshTrainer`: a forward and backward pass on a dp × pp × tp mesh."""

from functools import partial
from typing import Any

from shardgrade.exercises.capstone.small_jobs import (
    MeshJob,
    batch_of,
    blame_axes,
    build_trainer,
    expect_loss,
    expect_shards,
    expect_shared_work,
    failures_in,
    gradients_of,
    milestone,
    multi_axis_jobs,
    single_device,
    small_job,
)
from shardgrade.exercises.common import Answer
from shardgrade.exercises.matmuls import MarkMatmuls
from shardgrade.expect import expect
from shardgrade.trial import Trial
from shardlab.ranks import Run

mesh = milestone("MeshTrainer")


def _run_backward(answer: Answer, job: MeshJob) -> Any:
    trainer = build_trainer(answer, job)
    with MarkMatmuls():
        loss = trainer.backward(*batch_of(job, 0))
    trainer.sum_replicas()
    return loss, gradients_of(trainer.pieces)


def _backward_run(trial: Trial, job: MeshJob) -> Run:
    return trial.launch(_run_backward, job, ranks=job.ranks, case=str(job), travels=1000)


def _backward_matches(trial: Trial, job: MeshJob) -> None:
    losses, pieces = zip(*_backward_run(trial, job).results)
    ((loss, gradients, _),) = single_device(job)
    for rank, got in enumerate(losses):
        expect_loss(got, loss, f"{job}: rank {rank}'s loss")
    with failures_in(job):
        expect_shards(pieces, gradients, "gradient")


def _single_axes(trial: Trial) -> list[MeshJob]:
    job = small_job(trial)
    pipelines = [job.on(4, pp=2), job.on(1, pp=3), job.on(2, pp=3)]
    return [job.on(tp=2), job.on(3, dp=trial.vary(2, 2, 3)), *pipelines]


@mesh.criterion("each axis alone", points=4)
def each_axis(trial: Trial) -> None:
    for alone in _single_axes(trial):
        blame_axes(partial(_backward_matches, trial), alone)


@mesh.criterion("meshes with several axes", points=5, after=each_axis)
def axes_together(trial: Trial) -> None:
    for job in multi_axis_jobs(trial, small_job(trial)):
        blame_axes(partial(_backward_matches, trial), job)


@mesh.criterion("each rank does only its own share", points=1, after=each_axis)
def own_share(trial: Trial) -> None:
    cut, replicated, *_, job = _single_axes(trial)
    blocks = [
        {name.split(".")[1] for name in pieces if name.startswith("blocks.")}
        for _, pieces in _backward_run(trial, job).results
    ]
    counts = list(map(len, blocks))
    message = f"Along pp, the 3 ranks hold {counts} of the {job.config.layers} blocks."
    expect(all(counts) and sum(counts) == job.config.layers, message)
    for axis, alone in ("tp", cut), ("dp", replicated):
        expect_shared_work(alone, _backward_run(trial, alone), axis)


mesh.safe_on_nccl(points=2, after=axes_together)


# Warm-up: milestone 2 with data and tensor parallelism only.
warm_up = milestone("MeshWithoutPipeline")


@warm_up.criterion("the single-device loss and gradients along tp, dp and both", points=0)
def warm_up_matches(trial: Trial) -> None:
    job = small_job(trial, layers=1)
    for each in job.on(tp=2), job.on(3, dp=2), job.on(2, dp=2, tp=2):
        blame_axes(partial(_backward_matches, trial), each)
