"""The capstone's warm-up: milestone 2 with data and tensor parallelism only."""

from functools import partial

from shardgrade.exercises.capstone.mesh_trainer import backward_matches
from shardgrade.exercises.capstone.small_jobs import blame_axes, milestone, small_job
from shardgrade.trial import Trial

CHECK = milestone("MeshWithoutPipeline")


@CHECK.criterion("the single-device loss and gradients along tp, dp and both", points=0)
def matches(trial: Trial) -> None:
    job = small_job(trial, layers=1)
    for mesh in job.on(tp=2), job.on(3, dp=2), job.on(2, dp=2, tp=2):
        blame_axes(partial(backward_matches, trial), mesh)
