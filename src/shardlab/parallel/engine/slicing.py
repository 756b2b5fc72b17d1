"""What the schemes that slice a layer have in common: sizes, zigzag shards and dropout."""

from collections.abc import Iterator
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.errors import InputError

Layer = TypeVar("Layer", bound=nn.Module)


def layers(module: nn.Module, kind: type[Layer]) -> Iterator[Layer]:
    return (layer for layer in list(module.modules()) if isinstance(layer, kind))


def require_ranks_divide(count: int, things: str, ranks: int) -> None:
    if count % ranks:
        divisors = ", ".join(str(n) for n in range(1, count + 1) if count % n == 0)
        raise InputError(
            f"{ranks} ranks cannot share {count} {things}; use one of {divisors} ranks"
        )


def require_length_divides(length: int, parts: int, why: str) -> None:
    if length % parts:
        below = length - length % parts
        nearest = f"{below} or {below + parts}" if below else parts
        raise InputError(
            f"a sequence of {length} tokens does not split into {parts} equal parts ({why}); "
            f"use a multiple of {parts}, such as {nearest}"
        )


def zigzag(length: int, ranks: int, device: torch.device | str = "cpu") -> Tensor:
    """The positions that each rank holds, as (ranks, length / ranks)."""
    require_length_divides(length, 2 * ranks, "two for each context-parallel rank")
    chunks = torch.arange(length, device=device).view(2 * ranks, -1)
    return torch.cat([chunks[:ranks], chunks[ranks:].flip(0)], dim=1)


class ShardDropout(nn.Dropout):
    """Dropout on one shard of a sequence, with another mask than the other shards have.

    The mask still follows from torch's seed, so recomputation draws it again unchanged.
    """

    shard = 0

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        seed = int(torch.randint(2**31, (), device="cpu")) + self.shard
        generator = torch.Generator(x.device).manual_seed(seed)
        keep = torch.rand(x.shape, generator=generator, device=x.device) >= self.p
        return x * keep * (1 / (1 - self.p) if self.p < 1 else 0)


def separate_dropout(module: nn.Module, group: ProcessGroup | None) -> None:
    """Give each rank of `group` its own masks, even if all were seeded alike."""
    for parent in list(module.modules()):
        for name, old in list(parent.named_children()):
            if isinstance(old, nn.Dropout) and old.p > 0:
                new = ShardDropout(old.p).train(old.training)
                outer = getattr(old, "shard", 0)  # another scheme may have cut the sequence first
                new.shard = outer * dist.get_world_size(group) + dist.get_rank(group)
                setattr(parent, name, new)
