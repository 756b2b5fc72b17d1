"""Gradients travel in buckets: few messages, each sent while backward works on the next.

Data parallelism and every stage of ZeRO use this. They differ in what sending a bucket means.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.parallel.engine.transport import all_gather, goes_direct, reduce_scatter
from shardlab.parallel.shards import shard

BUCKET_BYTES = 4 * 2**20

Group = ProcessGroup | None
Wait = Callable[[], object]  # returns once a message has arrived and been put in its place


@dataclass(eq=False)
class Bucket:
    """Parameters whose gradients, or whose weights, travel in one message."""

    group: Group
    params: list[nn.Parameter] = field(default_factory=list)
    arrived: set[Tensor] = field(default_factory=set)  # in the backward that is under way
    shards: list[nn.Parameter] = field(default_factory=list)  # under ZeRO, one for each parameter

    @property
    def ranks(self) -> int:
        return dist.get_world_size(self.group)

    @property
    def direct(self) -> bool:
        return goes_direct(self.params[0], self.ranks)

    def make_shards(self) -> None:
        self.shards = [shard(param, 0, self.group) for param in self.params]
        for param, piece in zip(self.params, self.shards):
            piece.grad_dtype = param.grad_dtype

    def reduce_to_shards(self) -> Wait:
        """Start a reduce-scatter that adds to the shards' gradients, and drop the whole ones."""
        grads = []
        for param in self.params:
            if param.grad is None:  # unused on this rank
                param.grad = torch.zeros_like(param, dtype=param.grad_dtype)
            grads.append(param.grad.contiguous())
            param.grad = None
        arrive = reduce_scatter(grads, self.group, direct=self.direct)

        def wait() -> None:
            for piece, grad in zip(self.shards, arrive()):
                piece.grad = grad if piece.grad is None else piece.grad.add_(grad)

        return wait

    def gather_into(self, wholes: list[Tensor]) -> Wait:
        """Start an all-gather of the shards' weights."""
        shards = [piece.data for piece in self.shards]
        return all_gather(wholes, shards, self.group, direct=self.direct)


def fill_buckets(
    group_of: Mapping[nn.Parameter, Group], limit: float, *, sharded: bool = False
) -> list[Bucket]:
    """Buckets of about `limit` bytes, last parameter first: nearly the order of their gradients."""
    filling: dict[tuple, tuple[Bucket, int]] = {}
    full: list[Bucket] = []
    for param, group in reversed(list(group_of.items())):
        direct = sharded and goes_direct(param, dist.get_world_size(group))
        kind = group, param.dtype, param.grad_dtype, param.requires_grad, direct  # one to a message
        bucket, size = filling.pop(kind, (Bucket(group), 0))
        bucket.params.append(param)
        if size + param.nbytes < limit:
            filling[kind] = bucket, size + param.nbytes
        else:
            full.append(bucket)
    return full + [bucket for bucket, _ in filling.values()]


class Buckets:
    """Calls `send` for each bucket once backward has filled it, and keeps track of the messages.

    `on_gradient` is called with each parameter when its gradient arrives.
    """

    def __init__(
        self,
        buckets: Iterable[Bucket],
        send: Callable[[Bucket], Wait],
        on_gradient: Callable[[Tensor], None] | None = None,
    ) -> None:
        self._buckets = [bucket for bucket in buckets if bucket.params[0].requires_grad]
        self._send, self._on_gradient = send, on_gradient
        self._send_when_full = False
        self._in_flight: deque[Wait] = deque()
        self.unsent: deque[Bucket] = deque()
        self.used: set[Tensor] = set()  # the parameters that have had a gradient on this rank
        for bucket in self._buckets:
            for param in bucket.params:
                param.register_post_accumulate_grad_hook(partial(self._arrive, bucket))

    def __iter__(self) -> Iterator[Bucket]:
        return iter(self._buckets)

    def expect(self, *, send_when_full: bool) -> None:
        """Every bucket is to be sent for the backward that follows."""
        self._send_when_full = send_when_full
        self.unsent = deque(self._buckets)
        for bucket in self._buckets:
            bucket.arrived.clear()

    def send_next(self) -> None:
        self._in_flight.append(self._send(self.unsent.popleft()))

    def send_the_rest(self) -> None:
        while self.unsent:
            self.send_next()

    def wait(self) -> None:
        while self._in_flight:
            self._in_flight.popleft()()

    def _arrive(self, bucket: Bucket, param: Tensor) -> None:
        if self._on_gradient:
            self._on_gradient(param)
        bucket.arrived.add(param)
        self.used.add(param)
        # In order, not as they fill: calls on a group are matched by their order alone.
        while self._send_when_full and self.unsent:
            if len(self.unsent[0].arrived) < len(self.unsent[0].params):
                break
            self.send_next()

    def drop_unused(self) -> None:
        """Leave no gradient on a parameter, or its shard, that no rank has used since last time."""
        for bucket in self._buckets:
            mine = [int(param in self.used) for param in bucket.params]
            users = torch.tensor(mine, device=bucket.params[0].device)
            dist.all_reduce(users, group=bucket.group)
            for updated, count in zip(bucket.shards or bucket.params, users.tolist()):
                if not count:
                    updated.grad = None
        self.used.clear()
