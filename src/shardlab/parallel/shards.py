"""Where a rank's shard of a parameter lies in the full parameter.

Every strategy that shards a parameter records a `Cut` on it. Loading weights, the gradient norm and
checkpoints read those records with `cuts`, so they need to know nothing about the strategies.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.model import Weights


@dataclass(frozen=True)
class Cut:
    """Dimension `dim`, of length `size`, is sharded over `group`. This rank has `start` to `stop`.

    The weight of a fused layer consists of several `sections`, such as gate and up. The rank then
    has an equal shard of each section, and `ranges` says where those shards are.
    """

    dim: int
    size: int
    start: int
    stop: int
    group: ProcessGroup | None
    sections: tuple[int, ...] = ()

    @property
    def ranges(self) -> list[range]:
        """This rank's indices on `dim`, in the order in which it stores them."""
        if not self.sections:
            return [range(self.start, self.stop)]
        length = self.stop - self.start
        return section_ranges(self.sections, self.start // length, self.size // length)


def section_ranges(sections: Sequence[int], rank: int, ranks: int) -> list[range]:
    """The indices of that rank's chunk of each section."""
    starts = accumulate(sections, initial=0)
    bounds = (chunk_range(size, rank, ranks) for size in sections)
    return [range(start + low, start + high) for start, (low, high) in zip(starts, bounds)]


def take(whole: Tensor, dim: int, ranges: Sequence[range]) -> Tensor:
    """Select the `ranges` on `dim`. The result is a view for one range, and otherwise a copy."""
    slices = [whole.narrow(dim, each.start, len(each)) for each in ranges]
    return slices[0] if len(slices) == 1 else torch.cat(slices, dim)


def chunk_range(size: int, index: int, parts: int) -> tuple[int, int]:
    """The bounds of one of `torch.chunk`'s chunks. The last chunks may be short or empty."""
    length = -(-size // parts)
    return min(index * length, size), min((index + 1) * length, size)


def cuts(param: Tensor) -> tuple[Cut, ...]:
    """Return the splits that made the shard `param`, in order. An unsharded parameter has none."""
    return getattr(param, "cuts", ())


def piece_of(whole: Tensor, param: Tensor) -> Tensor:
    """Return the shard of an unsharded weight or gradient that corresponds to `param`."""
    for cut in cuts(param):
        whole = take(whole, cut.dim, cut.ranges)
    return whole


def fill(
    module: nn.Module, weights: Weights, device: torch.device, dtype: torch.dtype | None = None
) -> None:
    """Allocate a sharded model on `device`, and load its shards of `weights`.

    Only one full parameter is in memory at a time.
    """
    for name, param in module.named_parameters():
        data = torch.empty_like(param, device=device, dtype=dtype)
        set_data(param, data.copy_(piece_of(weights(name), param)))


def set_data(param: nn.Parameter, data: Tensor) -> None:
    """Like `param.data = data`, but it also brings a parameter off `meta`."""
    new = nn.Parameter(data, param.requires_grad)
    vars(new).update(vars(param))
    torch.utils.swap_tensors(param, new)  # the same object, so tied weights stay tied
