"""ZeRO: data parallelism that stops keeping N copies of what one rank could keep.

    stage 1   a rank's optimizer sees only its shard of each parameter
    stage 2   and each backward's gradients are reduced to that shard at once
    stage 3   and the shard is all that it keeps of the weights (`zero3.py`)

An all-reduce is a reduce-scatter and then an all-gather. ZeRO puts the optimizer between the two.
A shard is a chunk of a parameter's dimension 0. `replicas.py` shows the training loop.
"""

from collections.abc import Mapping

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from shardlab.parallel.data import DataParallel
from shardlab.parallel.engine.buckets import (
    BUCKET_BYTES,
    Bucket,
    Buckets,
    Group,
    Wait,
    fill_buckets,
)
from shardlab.parallel.engine.replicas import Groups, Replicas
from shardlab.parallel.engine.transport import all_gather, reduce_scatter
from shardlab.parallel.partial import sum_together
from shardlab.parallel.shards import cuts
from shardlab.parallel.zero3 import Zero3 as Zero3
from shardlab.parallel.zero3 import hollow as hollow
from shardlab.parallel.zero3 import layers_of as layers_of


def sharded_step(
    shard_of: Mapping[nn.Parameter, nn.Parameter], optimizer: Optimizer, group: Group = None
) -> None:
    """The plain version of stage 1, for after backward. `optimizer` is over the shards."""
    for param, piece in shard_of.items():
        assert param.grad is not None, "the plain version needs a gradient for every parameter"
        wait = reduce_scatter([param.grad.contiguous()], group)
        piece.grad, param.grad = wait()[0], None
    optimizer.step()
    for param, piece in shard_of.items():
        wait_for_weights = all_gather([param.data], [piece.data], group)
        wait_for_weights()


class Zero1(Replicas):
    """The same in buckets. Whole gradients accumulate until a step's last backward."""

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
        buckets = fill_buckets(self._replicated(), bucket_bytes, sharded=True)
        self.buckets = Buckets(buckets, send=self._reduce_scatter)
        for bucket in buckets:
            bucket.make_shards()
            for param, piece in zip(bucket.params, bucket.shards):
                cut = cuts(piece)[-1]
                piece.data = param.data[cut.start : cut.stop]  # a view: no memory of its own
        self._optimize_shards_of(buckets)

    def _reduce_scatter(self, bucket: Bucket) -> Wait:
        self.buckets.wait()  # one message at a time, or whole gradients would pile up in them
        return bucket.reduce_to_shards()

    def publish(self) -> None:
        """All-gather the updated shards into every rank's weights."""
        self.buckets.wait()
        waits: list[Wait] = []
        for bucket in self.buckets:
            waits.append(bucket.gather_into([param.data for param in bucket.params]))
            while not bucket.direct and len(waits) > 1:  # a packed message takes memory meanwhile
                waits.pop(0)()
        while waits:
            waits.pop(0)()


class Zero2(Zero1):
    """Stage 1 with one change: every backward is reduced, so no whole gradient is kept."""

    sends_every_backward = True


def sum_over_copies(group_of: Mapping[nn.Parameter, Group]) -> None:
    """HSDP: where several groups of ranks each shard a whole model, sum each shard's copies.

    Call it once a step, after `wait`, with the group of the ranks that hold each shard.
    """
    copied = {
        piece: group
        for piece, group in group_of.items()
        if piece.grad is not None and piece.numel() and dist.get_world_size(group) > 1
    }
    for bucket in fill_buckets(copied, BUCKET_BYTES):
        grads = [piece.grad for piece in bucket.params if piece.grad is not None]
        sum_together(grads, bucket.group)


STAGES = (DataParallel, Zero1, Zero2, Zero3)


def state_bytes(
    parameters: float, ranks: int, stage: int, held: tuple[int, int, int] = (4, 4, 8)
) -> float:
    """The model state on a rank. `held` is bytes a parameter of weights, gradients, optimizer."""
    whole, sharded = held[: 3 - stage], held[3 - stage :]
    return parameters * (sum(whole) + sum(sharded) / ranks)
