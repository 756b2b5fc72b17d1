"""The one training loop that serves data parallelism and every stage of ZeRO.

replicas = DataParallel(model)          # or Zero1, Zero2, Zero3
optimizer = torch.optim.Adam(replicas.shards.values())
for number, microbatch in enumerate(microbatches, 1):
    loss = ...
    with replicas.backward(last=number == len(microbatches)):
        loss.backward()
replicas.wait()
optimizer.step()
replicas.publish()
optimizer.zero_grad()
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor, nn

from shardlab.parallel.engine.buckets import Bucket, Buckets, Group

Groups = Mapping[Tensor, Group] | None


def broadcast_state(module: nn.Module, group: Group = None, groups: Groups = None) -> None:
    """Give every rank the first one's parameters, frozen ones too, and buffers."""
    for tensor in (*module.parameters(), *module.buffers()):
        dist.broadcast(tensor.detach(), group=(groups or {}).get(tensor, group), group_src=0)


class Replicas:
    """The calls of that loop. Each scheme makes its own `buckets`, and says how one is sent.

    `groups` names another group for some parameters: an expert has fewer replicas than the rest.
    `broadcast=False` says that the ranks' weights are equal already. A parameter that no rank
    used gets a gradient of zeros; `find_unused` pays one more small message to leave it `None`.
    """

    buckets: Buckets
    sends_every_backward = False  # or only a step's last

    def __init__(
        self, module: nn.Module, group: Group, groups: Groups, broadcast: bool, find_unused: bool
    ) -> None:
        if broadcast:
            broadcast_state(module, group, groups)
        self.module, self.find_unused = module, find_unused
        self.shards = dict(module.named_parameters())  # what this rank's optimizer updates
        self.group_of = {param: (groups or {}).get(param, group) for param in module.parameters()}

    def before_backward(self, *, last: bool = True, overlap: bool = True) -> None:
        """`last` marks a step's last backward.

        Turn `overlap` off where a parameter's gradient may arrive in several parts.
        """
        if last or self.sends_every_backward:
            self.buckets.expect(send_when_full=overlap)

    def after_backward(self) -> None:
        """Send what backward left: buckets with a parameter that this rank did not use."""
        self.buckets.send_the_rest()

    @contextmanager
    def backward(self, *, last: bool = True) -> Iterator[None]:
        self.before_backward(last=last)
        yield
        self.after_backward()

    def wait(self) -> None:
        """When this returns, each shard's `.grad` is the sum over the ranks."""
        self.buckets.wait()
        if self.find_unused:
            self.buckets.drop_unused()

    def publish(self) -> None:
        """Bring the module up to date with the shards. Only ZeRO-1 and 2 need a message for it."""

    def _replicated(self) -> dict[nn.Parameter, Group]:
        """The parameters that are trained, and that another rank has too."""
        return {
            param: group
            for param, group in self.group_of.items()
            if param.requires_grad and dist.get_world_size(group) > 1
        }

    def _optimize_shards_of(self, buckets: Iterable[Bucket]) -> None:
        """Give the optimizer those buckets' shards in place of their parameters."""
        shard_of = {
            p: piece for bucket in buckets for p, piece in zip(bucket.params, bucket.shards)
        }
        self.shards = {name: shard_of.get(param, param) for name, param in self.shards.items()}
