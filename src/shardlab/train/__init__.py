"""A trainer that combines all the strategies, with checkpoints and a training loop."""

from shardlab.train.layout import Layout, Mesh
from shardlab.train.trainer import Trainer

__all__ = ["Layout", "Mesh", "Trainer"]
