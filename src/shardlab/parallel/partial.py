"""Replicated parameters whose gradient on each rank is only a partial sum.

Under tensor parallelism, these are the unsharded parameters inside a region, such as a router.
Under sequence parallelism, they are all the unsharded parameters. Each has the attribute
`partial_over`, which is the group to sum its gradient over.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.torch_private import copy_each


def sum_partial_gradients(module: nn.Module) -> None:
    """Sum the model's partial gradients, in one all-reduce. Call it after the last backward."""
    sum_marked(module.parameters())


def sum_marked(params: Iterable[Tensor]) -> None:
    """As `sum_partial_gradients`, for a list of parameters or of ZeRO's shards of them."""
    by_group: dict[ProcessGroup, list[Tensor]] = defaultdict(list)
    for param in params:
        if hasattr(param, "partial_over") and param.grad is not None and param.numel():
            by_group[param.partial_over].append(param.grad)
    for group, grads in by_group.items():
        all_reduce_together(grads, group)


def all_reduce_together(tensors: list[Tensor], group: ProcessGroup | None) -> None:
    """Sum each tensor over the ranks, in place, with one all-reduce for all of them."""
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat, group=group)
    totals = flat.split([tensor.numel() for tensor in tensors])
    copy_each(tensors, [total.view_as(tensor) for tensor, total in zip(tensors, totals)])
