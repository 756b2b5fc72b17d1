"""Where a rank's piece of a parameter belongs in the whole.

A scheme cuts a parameter with `cut_parameter`, which declares the cut on the layer that holds it,
in `layer.declared`. It stays there when `deepcopy`, `to_empty` or `load_state_dict` replaces the
tensor. Filling, the gradient norm and checkpoints ask `cuts`, and know nothing of the schemes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.errors import InputError
from shardlab.model import Weights
from shardlab.parallel.engine.optimizer_guard import refuse_whole_tensor_optimizers
from shardlab.torch_private import keep_labelled


@dataclass(frozen=True)
class Cut:
    """Of `size` indices on `dim`, shared out over `group`, this rank has `start` to `stop`.

    A fused layer's weight is several `sections` joined end to end, such as gate and up. The rank
    then has an equal share of each, and only `ranges` says where those are.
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
        return shares_of(self.sections, self.start // length, self.size // length)


def shares_of(sections: Sequence[int], rank: int, ranks: int) -> list[range]:
    """The indices of that rank's chunk of each section."""
    starts = accumulate(sections, initial=0)
    bounds = (chunk_range(size, rank, ranks) for size in sections)
    return [range(start + low, start + high) for start, (low, high) in zip(starts, bounds)]


def take(whole: Tensor, dim: int, ranges: Sequence[range]) -> Tensor:
    """Those indices on `dim`: a view if they are one range, and otherwise a copy."""
    pieces = [whole.narrow(dim, each.start, len(each)) for each in ranges]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def chunk_range(size: int, index: int, parts: int) -> tuple[int, int]:
    """The bounds of `torch.chunk`'s piece. Several at the end may be short or empty."""
    length = -(-size // parts)
    return min(index * length, size), min((index + 1) * length, size)


def cuts(param: Tensor) -> tuple[Cut, ...]:
    """The cuts that made this piece, first to last; none for a whole parameter."""
    return getattr(param, "cuts", ())


def shard(
    param: Tensor, dim: int, group: ProcessGroup | None = None, sections: tuple[int, ...] = ()
) -> nn.Parameter:
    """This rank's chunk of `param` as a new parameter. It may be on `meta`, or a piece already."""
    if param.ndim == 0:
        raise InputError("a parameter with no dimensions cannot be cut: give it the shape (1,)")
    refuse_whole_tensor_optimizers()
    dim, size = dim % param.ndim, param.shape[dim]
    start, stop = chunk_range(size, dist.get_rank(group), dist.get_world_size(group))
    cut = Cut(dim, size, start, stop, group, sections)
    data = take(param.detach(), dim, cut.ranges)
    piece = nn.Parameter(data.clone(memory_format=torch.contiguous_format), param.requires_grad)
    vars(piece).update(vars(param), cuts=(*cuts(param), cut))
    return piece


def cut_parameter(
    layer: nn.Module,
    name: str,
    dim: int,
    group: ProcessGroup | None,
    sections: tuple[int, ...] = (),
) -> None:
    """Leave `layer` with this rank's chunk of one of its own parameters."""
    piece = shard(getattr(layer, name), dim, group, sections)
    setattr(layer, name, piece)
    declare(layer, name, cuts=cuts(piece))


def declare(layer: nn.Module, name: str, **facts: Any) -> None:
    """Record facts on `layer`. Whichever parameter has that name shows them as attributes."""
    declared = vars(layer).setdefault("declared", {})
    declared[name] = declared.get(name, {}) | facts
    keep_labelled(layer, declared)


def piece_of(whole: Tensor, param: Tensor) -> Tensor:
    """The part of a one-process tensor, a weight or its gradient, that matches `param`."""
    for cut in cuts(param):
        whole = take(whole, cut.dim, cut.ranges)
    return whole


def fill(
    module: nn.Module, weights: Weights, device: torch.device, dtype: torch.dtype | None = None
) -> None:
    """Give each parameter its piece of `weights`, with one whole parameter alive at a time."""
    for name, param in module.named_parameters():
        data = torch.empty_like(param, device=device, dtype=dtype)
        set_data(param, data.copy_(piece_of(weights(name), param)))


def set_data(param: nn.Parameter, data: Tensor) -> None:
    """Like `param.data = data`, but it also brings a parameter off `meta`."""
    new = nn.Parameter(data, param.requires_grad)
    vars(new).update(vars(param))
    torch.utils.swap_tensors(param, new)  # the same object, so tied weights stay tied
