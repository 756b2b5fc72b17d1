"""Milestone 3, `ZeroTrainer`: training steps with sharded Adam, and their bytes and memory."""

import gc
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shardgrade.exercises.capstone.small_jobs import (
    ADAM,
    MeshJob,
    axis_of,
    batch_of,
    blame_axes,
    build_trainer,
    bytes_by_formula,
    count_elements,
    expect_shards,
    failures_in,
    milestone,
    multi_axis_jobs,
    single_device,
    small_job,
    weight_of,
)
from shardgrade.exercises.common import Answer
from shardgrade.expect import expect, expect_close, expect_memory
from shardgrade.trial import Trial
from shardlab.ranks import Run
from shardlab.trace import span

STEPS = 3

zero = milestone("ZeroTrainer")


def run_steps(answer: Answer, job: MeshJob, steps: int) -> Any:
    trainer, losses = build_trainer(answer, job, **ADAM), []
    for step in range(steps):
        with span("step" if step == steps - 1 else "warm-up"):
            losses.append(trainer.step(*batch_of(job, step)))
    gc.collect()
    with span("state"):
        return losses, trainer.pieces


def _steps_run(trial: Trial, job: MeshJob, steps: int = STEPS, driver: Any = run_steps) -> Run:
    return trial.launch(driver, job, steps, ranks=job.ranks, case=str(job), travels=1000)


def expect_baseline_steps(trial: Trial, job: MeshJob, driver: Any = run_steps) -> None:
    losses, pieces = zip(*_steps_run(trial, job, driver=driver).results)
    truth = single_device(job, STEPS)
    for step, (loss, _, _) in enumerate(truth):
        for rank, own in enumerate(losses):
            what = f"{job}: rank {rank}'s loss in step {step + 1}"
            expect_close(own[step], loss, what, rtol=1e-3)
    with failures_in(f"{job}, after {STEPS} steps"):
        expect_shards(pieces, truth[-1][2], "weight")


def _on_three_axes(trial: Trial) -> MeshJob:
    return multi_axis_jobs(trial, small_job(trial, layers=2))[0]


@zero.criterion("three steps match the single-device baseline on several meshes", points=4)
def trains(trial: Trial) -> None:
    replicas = small_job(trial, layers=1).on(2, dp=trial.vary(3, 3, 5))
    for each in _on_three_axes(trial), replicas:
        blame_axes(partial(expect_baseline_steps, trial), each)


@zero.criterion("bytes within the formulas", points=3, after=trains)
def sends_little(trial: Trial) -> None:
    job = _on_three_axes(trial)
    sent: Counter[str] = Counter()
    for calls in _steps_run(trial, job).trace.within("step").calls:
        for call in calls:
            sent[axis_of(call, job.shape)] += call.sent
    advice = {
        "tp": "A block needs four all-reduces. The loss does not need other ranks' logits.",
        "pp": "Send only activations and their gradients, and the tied gradient once per step.",
        "dp": "One reduce-scatter and one all-gather per step are enough.",
    }
    tokens = job.rows * job.config.positions
    for axis, needed in bytes_by_formula(job.config, job.shape, tokens, 4).items():
        expect(
            sent[axis] <= 1.1 * needed,
            f"{job}: along {axis}, the ranks send {sent[axis]:,} bytes in a step, and the formula "
            f"gives {needed:,.0f}.\n{advice[axis]}",
        )


@zero.criterion("model state within the formula", points=2, after=trains)
def holds_little(trial: Trial) -> None:
    job = small_job(trial, layers=1, width=48).on(dp=4)
    run = _steps_run(trial, job, 2)
    for rank, (_, pieces) in enumerate(run.results):
        each = run.trace.within("state").spans[rank][0].memory_before / count_elements(pieces)
        expect_memory(
            each <= 1.04 * (8 + 12 / 4),
            f"Along dp, rank {rank} of 4 keeps {each:.1f} bytes per parameter between steps, and "
            "8 + 12/N is 11. Keep Adam's state for this rank's shard only.",
        )


@zero.criterion("activations do not grow with the microbatches", points=2, after=trains)
def holds_few(trial: Trial) -> None:
    job = small_job(trial, layers=2, positions=64)
    few, many = (
        _steps_run(trial, replace(job, rows=4 * m).on(m, pp=2), 1).trace.within("step").peak_memory
        for m in (2, 8)
    )
    for rank in 0, 1:
        expect_memory(
            many[rank] <= 1.15 * few[rank],
            f"Along pp, rank {rank} peaks at {few[rank]:,} bytes with 2 microbatches, and at "
            f"{many[rank]:,} with 8 of the same size. Use 1F1B, and free each microbatch's "
            "tensors after its backward pass.",
        )


def run_in_bf16(answer: Answer, job: MeshJob) -> Any:
    trainer = build_trainer(answer, job, lr=1e-3)
    for _ in range(8):
        trainer.step(*batch_of(job, 0))
    return trainer.pieces


def expect_small_updates_kept(trial: Trial, driver: Any) -> None:
    """Test for master weights: for a weight over 1/2, bf16 rounds each single update away."""
    job = replace(small_job(trial, layers=2), dtype=torch.bfloat16).on(pp=2)
    moved = []
    for pieces in trial.launch(driver, job, ranks=job.ranks, case=f"{job}, in bf16").results:
        for name, (_, piece) in pieces.items():
            expect(piece.dtype == job.dtype, f"{name} was given in bf16, and is in {piece.dtype}.")
            if "norm" in name and (first := weight_of(job, name)).shape == piece.shape:
                moved += (piece != first)[first > 0.6].tolist()
    expect(
        sum(moved) > len(moved) / 4,
        "In bf16, the norms' weights do not change in 8 steps of 0.001. Each update is rounded "
        "away.\nLet Adam update fp32 master weights.",
    )


@zero.criterion("keeps small updates in bf16", points=1, after=trains)
def has_master_weights(trial: Trial) -> None:
    expect_small_updates_kept(trial, run_in_bf16)


zero.safe_on_nccl(points=1, after=trains)
