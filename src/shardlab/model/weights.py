"""Initial weights. Each depends only on the seed and its name, so a rank draws only its own."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from shardlab.model.config import Config

Weights = Callable[[str], Tensor]
"""A source of weights: it maps a parameter's name in the unsharded model to its full CPU tensor."""


def seeded(
    config: Config, seed: int = 0, shapes: Mapping[str, Sequence[int]] | None = None
) -> Weights:
    """Return a function from a parameter's name to its initial value, by GPT-2's initialization.

    The values are the same on every rank, in any order of calls. For a model other than
    `GPT(config)`, pass the `shapes` of its parameters.
    """
    shapes = shapes or config.shapes()

    def draw(name: str) -> Tensor:
        name = name if name in shapes else config.canonical(name)
        value = torch.empty(shapes[name], dtype=torch.float32, device="cpu")
        if name.endswith("bias"):
            return value.zero_()
        if "norm" in name:
            return value.fill_(1)
        # The layers that write to the residual stream start smaller: 2 × layers of them add up.
        residual = "attention.out" in name or "down" in name
        std = 0.02 / math.sqrt(2 * config.layers) if residual else 0.02
        digest = hashlib.sha256(f"{seed} {name}".encode()).digest()  # hash() differs by process
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
        return value.normal_(0, std, generator=generator)

    return draw
