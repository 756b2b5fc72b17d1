"""Sharding a parameter, and recording how it was sharded.

The record is kept on the layer that holds the parameter, in `layer.declared`. It therefore survives
when `deepcopy`, `to_empty` or `load_state_dict` replaces the tensor.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.errors import InputError
from shardlab.parallel.engine.optimizer_guard import refuse_whole_tensor_optimizers
from shardlab.parallel.shards import Cut, chunk_range, cuts, take
from shardlab.torch_private import keep_parameter_attributes


def shard(
    param: Tensor, dim: int, group: ProcessGroup | None = None, sections: tuple[int, ...] = ()
) -> nn.Parameter:
    """Return this rank's chunk of `param`, which may be on `meta` or be a shard already."""
    if param.ndim == 0:
        raise InputError("a parameter with no dimensions cannot be sharded: give it the shape (1,)")
    refuse_whole_tensor_optimizers()
    dim, size = dim % param.ndim, param.shape[dim]
    start, stop = chunk_range(size, dist.get_rank(group), dist.get_world_size(group))
    cut = Cut(dim, size, start, stop, group, sections)
    data = take(param.detach(), dim, cut.ranges)
    local = nn.Parameter(data.clone(memory_format=torch.contiguous_format), param.requires_grad)
    vars(local).update(vars(param), cuts=(*cuts(param), cut))
    return local


def shard_parameter(
    layer: nn.Module,
    name: str,
    dim: int,
    group: ProcessGroup | None,
    sections: tuple[int, ...] = (),
) -> None:
    """Replace the parameter `name` of `layer` by this rank's chunk of it."""
    local = shard(getattr(layer, name), dim, group, sections)
    setattr(layer, name, local)
    declare(layer, name, cuts=cuts(local))


def declare(layer: nn.Module, name: str, **facts: Any) -> None:
    """Record `facts` on `layer`. Its parameter `name` has them as attributes, even if replaced."""
    declared = vars(layer).setdefault("declared", {})
    declared[name] = declared.get(name, {}) | facts
    keep_parameter_attributes(layer, declared)


def declare_partial(layer: nn.Module, name: str, group: ProcessGroup | None) -> None:
    """Record that this parameter's gradient must be summed over `group`: see `partial.py`."""
    declare(layer, name, partial_over=group or dist.group.WORLD)
