"""Track the buffers of calls in flight, to detect an operator that uses one before `wait()`."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardlab.torch_private import operator_arguments, operator_name


class Claim(NamedTuple):
    """A range of memory that belongs to a call until the rank has waited for that call."""

    call: int
    first: int  # byte addresses
    stop: int
    written: bool  # a buffer that is only being sent may still be read


def address_range(tensor: Tensor) -> tuple[int, int]:
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + reach * tensor.element_size()


def overlaps(tensor: Tensor, claim: Claim) -> bool:
    first, stop = address_range(tensor)
    if stop <= claim.first or claim.stop <= first:
        return False
    if tensor.is_contiguous():
        return True
    size = tensor.element_size()  # a strided view may step over the claim
    addresses = torch.arange(first, stop, size).as_strided(tensor.shape, tensor.stride())
    return bool(((claim.first < addresses + size) & (addresses < claim.stop)).any())


def storage_key(tensor: Any) -> int | None:
    if isinstance(tensor, Tensor) and tensor.layout == torch.strided and tensor.numel():
        return id(tensor.untyped_storage())
    return None


class Buffers:
    def __init__(self, report_fault: Callable[[str, int], None]) -> None:
        self._report_fault = report_fault
        self.claims: dict[int, list[Claim]] = {}  # by storage

    def claim(self, call: int, tensors: list[Tensor], written: bool) -> None:
        for tensor in tensors:
            if (key := storage_key(tensor)) and tensor.is_contiguous():
                self.claims.setdefault(key, []).append(Claim(call, *address_range(tensor), written))

    def release(self, call: int) -> None:
        if not self.claims:
            return
        by_storage = list(self.claims.items())
        kept = {key: [c for c in claims if c.call != call] for key, claims in by_storage}
        self.claims = {key: claims for key, claims in kept.items() if claims}

    def check(self, tensor: Any, writing: bool) -> None:
        """Report a fault if reading or writing `tensor` conflicts with a call in flight."""
        for claim in self.claims.get(storage_key(tensor) or 0, ()):
            if (writing or claim.written) and overlaps(tensor, claim):
                return self._report_fault("changed" if writing else "read", claim.call)


@cache
def _written_arguments(operator: Any) -> set[int | str] | None:
    """Return the positions and names of the written arguments. None if it uses no data."""
    name = operator_name(operator)
    if operator.is_view or name.endswith("_like") or name.startswith(("new_", "sym_", "is_same")):
        return None
    if name in ("_unsafe_view", "record_stream") or torch.Tag.inplace_view in operator.tags:
        return None
    formals = enumerate(operator_arguments(operator))
    return {key for index, formal in formals if formal.is_write for key in (index, formal.name)}


def used_arguments(
    operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[Any, bool]]:
    """Yield each argument whose data the operator uses, and whether it writes to it."""
    written = _written_arguments(operator)
    if written is not None:
        for key, value in (*enumerate(args), *kwargs.items()):
            for item in value if isinstance(value, list) else (value,):
                yield item, key in written
