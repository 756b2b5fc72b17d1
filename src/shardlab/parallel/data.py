"""Data parallelism: every rank has the whole model and its own share of the batch.

Gradients are summed, never averaged. Divide each rank's summed loss by the count of real tokens on
all ranks (`count_tokens`), and the sum is the gradient of one process however the tokens fall.

`sum_gradients` is the whole idea. `DataParallel` does the same in fewer messages, sent while
backward is still at work; `replicas.py` shows its training loop.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardlab.model import IGNORE
from shardlab.parallel.engine.buckets import (
    BUCKET_BYTES,
    Bucket,
    Buckets,
    Group,
    Wait,
    fill_buckets,
)
from shardlab.parallel.engine.replicas import Groups, Replicas
from shardlab.parallel.engine.replicas import broadcast_state as broadcast_state


def count_tokens(targets: Tensor, group: Group = None) -> Tensor:
    """The real tokens on all ranks: what every rank divides its summed loss by."""
    count = (targets != IGNORE).sum()
    dist.all_reduce(count, group=group)
    return count


def sum_gradients(module: nn.Module, group: Group = None) -> None:
    """The plain version. Call it after a step's last backward."""
    for param in module.parameters():
        if param.requires_grad:
            if param.grad is None:  # unused on this rank, which must still join the others
                param.grad = torch.zeros_like(param)
            dist.all_reduce(param.grad, group=group)


class DataParallel(Replicas):
    """All-reduces each bucket of gradients as soon as a step's last backward has filled it."""

    def __init__(
        self,
        module: nn.Module,
        group: Group = None,
        *,
        groups: Groups = None,
        bucket_bytes: int = BUCKET_BYTES,
        broadcast: bool = True,
        find_unused: bool = False,
    ) -> None:
        super().__init__(module, group, groups, broadcast, find_unused)
        buckets = fill_buckets(self._replicated(), bucket_bytes)
        self.buckets = Buckets(buckets, send=self._all_reduce, on_gradient=self._move_to_slot)
        # Each gradient lives in a slot of its bucket's buffer, so a message needs no more memory.
        self._buffers: dict[Bucket, Tensor] = {}
        self._slots: dict[Tensor, Tensor] = {}
        for bucket in buckets:
            first, sizes = bucket.params[0], [param.numel() for param in bucket.params]
            self._buffers[bucket] = buffer = first.new_empty(sum(sizes), dtype=first.grad_dtype)
            for param, slot in zip(bucket.params, buffer.split(sizes)):
                self._slots[param] = slot.view(param.shape)

    def _move_to_slot(self, param: Tensor) -> None:
        slot = self._slots[param]
        if param.grad is not slot:  # from here on, autograd accumulates into the slot
            param.grad = slot.zero_() if param.grad is None else slot.copy_(param.grad)

    def _all_reduce(self, bucket: Bucket) -> Wait:
        for param in bucket.params:
            self._move_to_slot(param)
        return dist.all_reduce(self._buffers[bucket], group=bucket.group, async_op=True).wait
