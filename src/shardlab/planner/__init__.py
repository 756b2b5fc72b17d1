"""Predicting the step time and the memory of a layout, and searching for the best layouts.

Read the modules in this order:

- `job`, `models`: the model, the batch and the cluster.
- `workload`: the parameters and the activations of one rank.
- `kernels`, `communication`, `timing`, `memory`: the costs of one pipeline stage.
- `prediction`: the costs of a step, from the schedule simulator.
- `candidates`, `formula`, `search`: ranking many layouts quickly.
- `framework`, `torchtitan`, `megatron`: a plan as the flags of another framework.
"""

from shardlab.hardware import GPUS, Cluster
from shardlab.planner.job import Job
from shardlab.planner.models import MODELS, find_config
from shardlab.planner.prediction import Plan, estimate
from shardlab.planner.search import FRAMEWORKS, plan, rank_layouts

CONFIGS = MODELS  # Another name for `MODELS`.

__all__ = [
    "CONFIGS",
    "FRAMEWORKS",
    "GPUS",
    "MODELS",
    "Cluster",
    "Job",
    "Plan",
    "estimate",
    "find_config",
    "plan",
    "rank_layouts",
]
