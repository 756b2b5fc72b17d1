"""Dropout for a sharded sequence, where each shard needs a mask of its own."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup


class ShardDropout(nn.Dropout):
    """Dropout on one shard of a sequence, with a mask that differs from those of other shards.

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
                outer = getattr(
                    old, "shard", 0
                )  # another strategy may have sharded the sequence first
                new.shard = outer * dist.get_world_size(group) + dist.get_rank(group)
                setattr(parent, name, new)
