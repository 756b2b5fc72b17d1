"""The sizes from which the planner computes a block's time and memory."""

import math
from typing import Literal, NamedTuple

from shardlab.model.config import Config, block_parameters, block_shapes

Split = Literal["column", "row", "replicated"]  # what tensor parallelism does with a parameter


class Matrix(NamedTuple):
    inputs: int
    outputs: int
    split: Split


class Counts:
    """Sizes derived from a `Config`. If blocks differ, a size per block is their average."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.parameters = config.parameters
        self.flops_per_token = config.flops_per_token
        self.position_parameters = 0 if config.rope_base else config.positions * config.width

        # Attention. A width is the size of one token's vector, over all heads.
        self.query_width = config.heads * config.head_dim
        self.value_width = config.heads * config.value_dim
        self.key_value_width = config.kv_heads * (config.head_dim + config.value_dim)
        self.attention_matrices = [
            Matrix(shape[1], shape[0], _split(name))
            for name, shape in block_shapes(config, moe=False).items()
            if name.startswith("attention.") and len(shape) == 2
        ]

        # MLPs. Shared experts count as a dense MLP, because they process every token.
        self.mlp_matrices = 3 if config.mlp == "swiglu" else 2  # up, down, and SwiGLU's gate
        self.mlp_weights = self.mlp_matrices * config.width * config.mlp_width  # per MLP or expert
        self.expert_width = config.mlp_width if config.experts else 0
        self.moe_fraction = config.moe_blocks / config.layers
        self.dense_mlp_width: float = config.mlp_width
        if config.experts:
            shared = config.moe_blocks * config.shared_experts * config.mlp_width
            dense = config.dense_blocks * config.dense_inner
            self.dense_mlp_width = (dense + shared) / config.layers

        # The parameters of all blocks, without the routed experts.
        self._sharded = self._replicated = 0
        for name, shape, count in block_parameters(config):
            if _split(name) == "replicated":
                self._replicated += count * math.prod(shape)
            elif not name.startswith("mlp.experts."):
                self._sharded += count * math.prod(shape)

    def block_parameters(self, tp: int = 1) -> float:
        """Return a block's parameters on one of `tp` ranks, without the routed experts."""
        return (self._sharded / tp + self._replicated) / self.config.layers


def _split(name: str) -> Split:
    """Return how tensor parallelism splits the block's parameter with this name."""
    # Every head reads the output of MLA's compressing projections, so those are not sharded.
    if "norm" in name or "router" in name or "compress" in name:
        return "replicated"
    if ".out." in name or ".down." in name:
        return "row" if name.endswith("weight") else "replicated"
    return "column"
