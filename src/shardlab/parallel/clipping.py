"""Gradient clipping for a sharded model: norm² = Σ over the distinct shards of their norm²."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardlab.parallel.shards import cuts
from shardlab.torch_private import norm_of_each

_ELEMENTS_AT_ONCE = 2**16


def gradient_norm(
    shards: Iterable[Tensor],
    group: ProcessGroup | None = None,
    holders: Mapping[Tensor, int] | None = None,
) -> float:
    """Return the norm of the full model's gradient, on every rank of `group`.

    `holders` maps a parameter to the number of ranks that hold it or a shard of it, which is all
    ranks by default. A shard that several ranks hold is counted once.
    """
    return squared_norm(shards, group, holders).sqrt().item()


def squared_norm(
    shards: Iterable[Tensor],
    group: ProcessGroup | None = None,
    holders: Mapping[Tensor, int] | None = None,
) -> Tensor:
    """The square of `gradient_norm`, as a tensor, so that the host need not wait for the GPU."""
    shards = list(shards)
    grads_by_kind: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
    for shard in shards:
        if shard.grad is not None and shard.numel():
            distinct = math.prod(dist.get_world_size(cut.group) for cut in cuts(shard))
            replicas = (holders or {}).get(shard, dist.get_world_size(group)) // distinct
            grads_by_kind[replicas, shard.grad.dtype].append(shard.grad)
    total = torch.zeros((), dtype=torch.float64, device=shards[0].device)
    for (replicas, _), grads in grads_by_kind.items():
        total += _sum_of_squares(grads) / replicas
    dist.all_reduce(total, group=group)
    return total


def _sum_of_squares(grads: list[Tensor]) -> Tensor:
    """The sum is in float64, because in float32 it would depend on the layout."""
    if not grads[0].is_cpu:
        return torch.stack(list(norm_of_each(grads, torch.float64))).square().sum()
    # Converting to float64 is a slow copy on a CPU. So we take short sums in fp32, and add those.
    dtype = torch.promote_types(grads[0].dtype, torch.float32)
    parts = (part.to(dtype) for grad in grads for part in grad.flatten().split(_ELEMENTS_AT_ONCE))
    return torch.stack([part.dot(part) for part in parts]).double().sum()


def clip_factor(norm: float, limit: float) -> float:
    """The factor for every gradient, as in `clip_grad_norm_`. A limit of 0 is no limit."""
    return min(1.0, limit / (norm + 1e-6)) if limit else 1.0
