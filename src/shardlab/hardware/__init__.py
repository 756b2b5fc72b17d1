"""GPUs and clusters (`gpus`), and how long work takes on them (`cost_model`). Needs no torch."""

from shardlab.hardware.cost_model import COLLECTIVES, Account, Constants
from shardlab.hardware.gpus import GPU, GPUS, Cluster, peak_flops

__all__ = ["COLLECTIVES", "GPU", "GPUS", "Account", "Cluster", "Constants", "peak_flops"]
