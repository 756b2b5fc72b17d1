"""Gradient buckets: several gradients share one message, which is sent while backward continues.

Data parallelism all-reduces each bucket, and ZeRO reduce-scatters it.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.parallel.engine.sharding import shard
from shardlab.parallel.engine.transport import all_gather, message_kind, reduce_scatter

BUCKET_BYTES = 4 * 2**20

Group = ProcessGroup | None
Wait = Callable[[], object]  # returns when a collective has finished and its result is stored


@dataclass(eq=False)
class Bucket:
    """Parameters whose gradients, or whose weights, travel in one message."""

    group: Group
    params: list[nn.Parameter] = field(default_factory=list)
    ready: set[Tensor] = field(default_factory=set)  # the gradients that this backward has computed
    shards: list[nn.Parameter] = field(default_factory=list)  # under ZeRO, one for each parameter

    def make_shards(self) -> None:
        self.shards = [shard(param, 0, self.group) for param in self.params]
        for param, local in zip(self.params, self.shards):
            local.grad_dtype = param.grad_dtype

    def reduce_to_shards(self) -> Wait:
        """Start a reduce-scatter that adds to the shards' gradients, and free the full ones."""
        grads = []
        for param in self.params:
            if param.grad is None:  # unused on this rank
                param.grad = torch.zeros_like(param, dtype=param.grad_dtype)
            grads.append(param.grad.contiguous())
            param.grad = None
        wait_for_sums = reduce_scatter(grads, self.group)

        def wait() -> None:
            for local, grad in zip(self.shards, wait_for_sums()):
                local.grad = grad if local.grad is None else local.grad.add_(grad)

        return wait

    def gather_into(self, full_weights: list[Tensor]) -> Wait:
        """Start an all-gather of the shards into `full_weights`."""
        shards = [local.data for local in self.shards]
        return all_gather(full_weights, shards, self.group)


def fill_buckets(
    group_of: Mapping[nn.Parameter, Group], limit: float, *, sharded: bool = False
) -> list[Bucket]:
    """Make buckets of about `limit` bytes, last parameter first, as backward will fill them.

    `sharded` says that they are for ZeRO's collectives.
    """
    filling: dict[tuple, tuple[Bucket, int]] = {}  # one bucket for each kind of parameter
    full: list[Bucket] = []
    for param, group in reversed(list(group_of.items())):
        transport = message_kind(param, group) if sharded else None
        kind = group, param.dtype, param.grad_dtype, param.requires_grad, transport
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
                param.register_post_accumulate_grad_hook(partial(self._on_gradient_ready, bucket))

    def __iter__(self) -> Iterator[Bucket]:
        return iter(self._buckets)

    def expect(self, *, send_when_full: bool) -> None:
        """Prepare to send every bucket during or after the next backward pass."""
        self._send_when_full = send_when_full
        self.unsent = deque(self._buckets)
        for bucket in self._buckets:
            bucket.ready.clear()

    def send_next(self) -> None:
        self._in_flight.append(self._send(self.unsent.popleft()))

    def send_the_rest(self) -> None:
        while self.unsent:
            self.send_next()

    def wait(self) -> None:
        while self._in_flight:
            wait = self._in_flight.popleft()
            wait()

    def _on_gradient_ready(self, bucket: Bucket, param: Tensor) -> None:
        if self._on_gradient:
            self._on_gradient(param)
        bucket.ready.add(param)
        self.used.add(param)
        # Send in a fixed order, because collectives are matched across ranks only by their order.
        while self._send_when_full and self.unsent:
            if len(self.unsent[0].ready) < len(self.unsent[0].params):
                break
            self.send_next()

    def drop_unused(self) -> None:
        """Set `.grad` to None for the parameters that no rank has used since the last call."""
        for bucket in self._buckets:
            used_here = [int(param in self.used) for param in bucket.params]
            users = torch.tensor(used_here, device=bucket.params[0].device)
            dist.all_reduce(users, group=bucket.group)
            for updated, count in zip(bucket.shards or bucket.params, users.tolist()):
                if not count:
                    updated.grad = None
        self.used.clear()
