"""What a parameter is under ZeRO-3 while its weights are not there.

Autograd saves views of a weight in forward and reads them in backward. So the weight's storage
stays the same one, and is resized to nothing and back. A tensor on such a storage crashes the
process when read, so meanwhile the parameter itself shows NaNs that take no memory.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardlab.errors import InputError
from shardlab.parallel.engine.buckets import Bucket, Group, Wait
from shardlab.parallel.engine.transport import all_gather
from shardlab.parallel.shards import cuts


class ShardedParameter(nn.Parameter):
    present = False

    def __repr__(self) -> str:  # type: ignore[override]
        if self.present:
            return repr(nn.Parameter(self.data, self.requires_grad))
        return (
            f"Parameter of shape {tuple(self.shape)}, sharded by ZeRO-3: this rank's part is in "
            "`shards`, and the module's state_dict() gathers the whole"
        )

    def _refuse_copy(self, _: object) -> NoReturn:
        raise InputError("a model under ZeRO-3 cannot be copied or pickled: use its state_dict()")

    __deepcopy__ = __reduce_ex__ = _refuse_copy


class Wholes:
    """The whole weights of one bucket, which come and go."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._wait: Wait | None = None
        self._tensors = []
        for param in bucket.params:
            param.__class__ = ShardedParameter
            self._tensors.append(torch.empty_like(param, memory_format=torch.contiguous_format))
            self._tensors[-1].untyped_storage().resize_(0)
        first = bucket.params[0]
        nan = first.new_full((), torch.nan if first.is_floating_point() else 0)
        self._stand_ins = [nan.expand(param.shape) for param in bucket.params]
        self.free()

    def request(self) -> None:
        # Through .data, or autograd would take a refill for a change to what it has saved.
        self._wait = self._bucket.gather_into([whole.data for whole in self._tensors])

    def arrive(self) -> None:
        if self._wait:
            self._wait()
            self._wait = None
            self._show(self._tensors, present=True)

    def free(self) -> None:
        self.arrive()
        self._show(self._stand_ins, present=False)
        for whole in self._tensors:
            whole.untyped_storage().resize_(0)

    def _show(self, tensors: list[Tensor], *, present: bool) -> None:
        for param, tensor in zip(self._bucket.params, tensors):
            param.data = tensor
            vars(param)["present"] = present


_Shards = dict[Tensor, tuple[nn.Parameter, Group]]  # by parameter


def serve_state_dict(module: nn.Module, buckets: Iterable[Bucket]) -> None:
    """Make `state_dict` gather whole weights to the CPU, and `load_state_dict` fill the shards.

    The first is a collective, so every rank must call it.
    """
    shards: _Shards = {
        param: (piece, bucket.group)
        for bucket in buckets
        for param, piece in zip(bucket.params, bucket.shards)
    }
    for layer in module.modules():
        layer.register_state_dict_post_hook(partial(_gather_state, shards))
        layer.register_load_state_dict_pre_hook(partial(_load_shards, shards))


def _gather_state(shards: _Shards, layer: nn.Module, state: dict, prefix: str, *_: Any) -> None:
    for name, param in layer.named_parameters(recurse=False, remove_duplicate=False):
        piece, group = shards[param]
        whole = piece.new_empty(param.shape)
        wait = all_gather([whole], [piece.data], group)
        wait()
        state[prefix + name] = whole.cpu()


def _load_shards(shards: _Shards, layer: nn.Module, state: dict, prefix: str, *_: Any) -> None:
    for name, param in layer.named_parameters(recurse=False, remove_duplicate=False):
        whole = state.get(prefix + name)
        if (
            isinstance(whole, Tensor) and whole.shape == param.shape
        ):  # else torch says what is wrong
            piece, cut = shards[param][0], cuts(shards[param][0])[-1]
            piece.data.copy_(whole.detach()[cut.start : cut.stop])
            state[prefix + name] = param  # which leaves torch nothing to copy
