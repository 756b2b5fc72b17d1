"""Lesson 21: the capstone. Its five milestones are checked in `capstone/`."""

from shardgrade.exercises.capstone.mesh_trainer import mesh, warm_up
from shardgrade.exercises.capstone.race import entry
from shardgrade.exercises.capstone.resumable_trainer import resumable
from shardgrade.exercises.capstone.tensor_stage import stage
from shardgrade.exercises.capstone.zero_trainer import zero

__all__ = ["entry", "mesh", "resumable", "stage", "warm_up", "zero"]
