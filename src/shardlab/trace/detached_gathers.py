"""Detect a loss that depends on the output of an all-gather, which autograd does not record.

Gathering a tensor that requires a gradient is harmless in itself, as when a loss is logged. So we
taint the rank's own shard of the output, and propagate the taint through operators until the next
backward pass. Copying the original back, `detach` and `no_grad` show that the user intends this.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardlab.torch_private import operator_name
from shardlab.trace import patching
from shardlab.trace.buffers import Claim, address_range, overlaps, storage_key, used_arguments
from shardlab.trace.operations import tensors_in
from shardlab.trace.rank_state import PendingCall

CHECKS_PER_LINE = 2


class DetachedGathers:
    def __init__(self, on_backward: Callable[[set[int]], None]) -> None:
        self._on_backward = on_backward  # gets the indices of the calls that a loss depends on
        self.tainted: dict[int, tuple[Claim, weakref.ref]] = {}  # by storage
        self._checks: Counter[object] = Counter()
        self._is_patched = False

    def track(self, call: PendingCall, group_rank: int) -> None:
        """Taint this rank's part of the output of an all-gather or an all-to-all."""
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.reads)):
            return
        line = call.site and tuple(call.site.lines)
        self._checks[line] += 1
        if self._checks[line] > CHECKS_PER_LINE:
            return
        if not self._is_patched:
            self._patch()
        if call.kind == "all_to_all":
            shards = call.writes
        elif len(call.writes) > 1:
            shards = call.writes[group_rank : group_rank + 1]
        else:
            size = call.reads[0].numel()
            own = slice(group_rank * size, (group_rank + 1) * size)
            shards = [full.view(-1)[own] for full in call.writes]
        for shard in shards:
            self._mark(shard, call.index)

    def _mark(self, tensor: Tensor, call: int) -> None:
        if (key := storage_key(tensor)) and tensor.is_floating_point():
            freed = weakref.ref(tensor.untyped_storage(), lambda _: self.tainted.pop(key, None))
            self.tainted[key] = Claim(call, *address_range(tensor), written=True), freed

    def _source(self, tensor: Any) -> int | None:
        """Return the index of the call whose output this tensor depends on, if any."""
        found = self.tainted.get(storage_key(tensor) or 0)
        return found[0].call if found and overlaps(tensor, found[0]) else None

    def follow(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        if operator_name(operator) == "copy_" and self._source(args[1]) is None:
            if self._source(args[0]) is not None:
                del self.tainted[storage_key(args[0]) or 0]
        elif torch.is_grad_enabled():
            sources = (self._source(tensor) for tensor, _ in used_arguments(operator, args, kwargs))
            if (call := next((call for call in sources if call is not None), None)) is not None:
                for out in tensors_in(result):
                    self._mark(out, call)

    def _patch(self) -> None:
        self._is_patched = True

        @patching.around(torch.autograd, "backward", hide=False)
        def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if self.tainted:
                sources = {self._source(root) for root in tensors_in(tensors)}
                self.tainted.clear()
                self._on_backward({call for call in sources if call is not None})
            return original(tensors, *args, **kwargs)

        @patching.around(Tensor, "detach")
        def detach(original: Any, tensor: Tensor) -> Tensor:
            if self.tainted and type(tensor) is Tensor:
                self.tainted.pop(storage_key(tensor) or 0, None)
            return original(tensor)
