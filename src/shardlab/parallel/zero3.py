"""ZeRO-3, or FSDP: a layer's weights exist only while it runs.

    forward    gather the layer, run it, free it
    backward   gather it again, run it, free it, and reduce-scatter its gradients

That is the plain version. The one speed-up is that the next layer is on its way meanwhile.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from shardlab.errors import InputError
from shardlab.parallel.engine.buckets import Bucket, Buckets, Group, fill_buckets
from shardlab.parallel.engine.replicas import Groups, Replicas
from shardlab.parallel.engine.unsharded import Wholes, serve_state_dict
from shardlab.torch_private import tree_leaves


class Zero3(Replicas):
    """`layers` must run in the order given, on every rank, and hold all the parameters.

    A layer travels in one bucket, unless `bucket_bytes` sets a limit. So that the model need never
    exist whole, its parameters may be `hollow`; fill the shards afterwards.

    With `keep_gathered`, weights and gradients stay whole from a step's first microbatch to its
    last backward: one gather and one reduction a step, for nearly the memory of stage 1.
    """

    def __init__(
        self,
        module: nn.Module,
        group: Group = None,
        *,
        layers: Sequence[nn.Module] | None = None,
        groups: Groups = None,
        bucket_bytes: float = math.inf,
        broadcast: bool = True,
        find_unused: bool = False,
        keep_gathered: bool = False,
    ) -> None:
        super().__init__(module, group, groups, broadcast, find_unused)
        self._layers = layers_of(module) if layers is None else list(layers)
        self._spans = self._buckets_by_layer(bucket_bytes)
        last_first = sorted(self._spans, key=lambda bucket: -self._spans[bucket].start)
        self.buckets = Buckets(last_first, send=Bucket.reduce_to_shards)
        self._wholes: dict[Bucket, Wholes] = {}
        for bucket in last_first:
            bucket.make_shards()
            self._wholes[bucket] = Wholes(bucket)
        self._optimize_shards_of(last_first)
        serve_state_dict(module, last_first)

        self._requested: list[Bucket] = []  # whole now, or on the way
        self._in_backward: int | None = None  # the layer that backward has reached
        self._overlap = True
        self._keep_gathered, self._in_last_backward = keep_gathered, False
        module.register_load_state_dict_pre_hook(lambda *_: self.publish())
        for index, layer in enumerate(self._layers):
            layer.register_forward_pre_hook(partial(self._before_forward, index), prepend=True)
            layer.register_forward_hook(partial(self._after_forward, index))

    def _buckets_by_layer(self, limit: float) -> dict[Bucket, range]:
        """Each with the layers during which it is whole: for a tied weight, first to last."""
        users: dict[Tensor, list[int]] = defaultdict(list)
        for index, layer in enumerate(self._layers):
            for param in layer.parameters():
                users[param].append(index)
        by_span: dict[range, dict[nn.Parameter, Group]] = defaultdict(dict)
        for name, param in self.module.named_parameters():
            if not users[param]:
                raise InputError(f"{name} is in none of the layers; pass layers=")
            by_span[range(users[param][0], users[param][-1] + 1)][param] = self.group_of[param]
        return {
            bucket: span
            for span, params in by_span.items()
            for bucket in fill_buckets(params, limit, sharded=True)
        }

    def _before_forward(self, index: int, *_: object) -> None:
        recomputing = self._in_backward is not None
        needed = (index,) if recomputing else (index, index + 1)
        self._free_all_but(*needed)
        self._gather(*needed)

    def _after_forward(self, index: int, layer: nn.Module, inputs: object, output: object) -> None:
        if index == len(self._layers) - 1:
            self._free_all_but()
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(partial(self._before_layers_backward, index))

    def before_backward(self, *, last: bool = True, overlap: bool = True) -> None:
        """Without `keep_gathered`, every backward is reduced, whether it is the `last` or not."""
        self._in_last_backward, self._overlap = last, overlap
        # Gathers and reductions share a group, so both go at layer boundaries, which every rank
        # reaches in the same order whichever parameters it used.
        if last or not self._keep_gathered:
            self.buckets.expect(send_when_full=False)

    def _before_layers_backward(self, index: int, grad: Tensor) -> None:
        """Backward is about to enter this layer, so it has finished with all the later ones."""
        self._in_backward = index
        self._free_all_but()
        if self._overlap:
            self._reduce_layers_after(index)
        self._gather(index, index - 1)

    def after_backward(self) -> None:
        self._in_backward = None
        self._free_all_but()
        self._reduce_layers_after(-1)
        self._in_last_backward = False

    def publish(self) -> None:
        """The next forward gathers the new weights, so none of the old may be left."""
        while self._requested:
            self._wholes[self._requested.pop()].free()

    def _reduce_layers_after(self, index: int) -> None:
        due = sum(self._spans[bucket].start > index for bucket in self.buckets.unsent)
        if due:
            self.buckets.wait()  # one layer's gradients in flight at a time
        for _ in range(due):
            self.buckets.send_next()

    def _gather(self, now: int, soon: int | None = None) -> None:
        """Have the layer `now` whole, and the layer `soon` on its way."""
        for bucket in self._request(now):
            self._wholes[bucket].arrive()
        if soon is not None:
            self._request(soon)

    def _request(self, index: int) -> list[Bucket]:
        buckets = [bucket for bucket, span in self._spans.items() if index in span]
        for bucket in buckets:
            if bucket not in self._requested:
                self._requested.append(bucket)
                self._wholes[bucket].request()
        return buckets

    def _free_all_but(self, *keep: int) -> None:
        if self._keep_gathered and not self._in_last_backward:
            return
        if self._keep_gathered and self._in_backward is not None:
            keep += tuple(range(self._in_backward))  # backward has yet to reach them
        if self._in_backward is not None:  # a recomputed forward must leave backward its weights
            keep += (self._in_backward, self._in_backward - 1)
        for bucket in list(self._requested):
            if not any(index in self._spans[bucket] for index in keep):
                self._requested.remove(bucket)
                self._wholes[bucket].free()


def layers_of(module: nn.Module) -> list[nn.Module]:
    """The children that have parameters, with lists opened: for a GPT, embed, blocks and head."""
    lists = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
    layers: list[nn.Module] = []
    for child in module.children():
        layers += child.children() if isinstance(child, lists) else [child]
    return [layer for layer in layers if list(layer.parameters())]


def hollow(param: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A tensor of `param`'s shape, all of whose elements share one place in memory."""
    return torch.zeros((), device=device, dtype=dtype).expand(param.shape)
