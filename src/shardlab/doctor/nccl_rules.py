"""A small program for each of the referee's NCCL rules, to run on the real NCCL.

Each follows or breaks its rule, and returns whether this rank got the right data. Both versions
finish on gloo. The messages are large, because NCCL buffers small ones, which hides a broken rule.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardlab.ranks import init


def _filled(value: float) -> Tensor:
    device = init()
    return torch.full((2**24 if device.type == "cuda" else 4,), float(value), device=device)


def _contains(tensor: Tensor, value: float) -> bool:
    return tensor[-1].item() == value


def _wait(handles: Iterable[Any]) -> None:
    for handle in handles:
        handle.wait()


def _exchange(outgoing: Tensor, incoming: Tensor) -> list[dist.Work]:
    peer = 1 - dist.get_rank()
    calls = [dist.P2POp(dist.isend, outgoing, peer), dist.P2POp(dist.irecv, incoming, peer)]
    return dist.batch_isend_irecv(calls)


def one_queue(follow: bool) -> bool:
    me, peer = dist.get_rank(), 1 - dist.get_rank()
    outgoing, incoming = _filled(me), _filled(-1)
    if follow:
        _wait(_exchange(outgoing, incoming))
    else:
        _wait([dist.isend(outgoing, peer), dist.irecv(incoming, peer)])
    return _contains(incoming, peer)


def one_order_of_groups(follow: bool) -> bool:
    calls: list[Any] = [(dist.new_group(), _filled(value)) for value in (1, 2)]
    order = calls if follow or dist.get_rank() == 0 else calls[::-1]
    _wait([dist.all_reduce(tensor, group=group, async_op=True) for group, tensor in order])
    return _contains(calls[0][1], 2) and _contains(calls[1][1], 4)


def no_tags(follow: bool) -> bool:
    if dist.get_rank() == 0:
        outgoing = {tag: _filled(tag) for tag in (1, 2)}
        _wait([dist.isend(tensor, 1, tag=tag) for tag, tensor in outgoing.items()])
        return True
    incoming = {tag: _filled(0) for tag in ((1, 2) if follow else (2, 1))}
    _wait([dist.irecv(tensor, 0, tag=tag) for tag, tensor in incoming.items()])
    return all(_contains(tensor, tag) for tag, tensor in incoming.items())


def one_form(follow: bool) -> bool:
    me, tensor = dist.get_rank(), _filled(1 - dist.get_rank())
    dist.all_reduce(_filled(0))
    if me == 0 or follow:
        call = dist.P2POp(dist.irecv if me else dist.isend, tensor, 1 - me)
        _wait(dist.batch_isend_irecv([call]))
    else:
        dist.recv(tensor, 0)
    return _contains(tensor, 1)


def first_batch(follow: bool) -> bool:
    me, incoming = dist.get_rank(), _filled(-1)
    if follow:
        dist.all_reduce(_filled(0))
    if me < 2:
        _wait(_exchange(_filled(me), incoming))
    return me == 2 or _contains(incoming, 1 - me)


def every_group(follow: bool) -> bool:
    me, tensor = dist.get_rank(), _filled(1)
    pair: Any = dist.new_group([0, 1]) if follow or me < 2 else None
    if me < 2:
        dist.all_reduce(tensor, group=pair)
    return me == 2 or _contains(tensor, 2)


def one_handle(follow: bool) -> bool:
    incoming = _filled(-1)
    handles = _exchange(_filled(dist.get_rank()), incoming)
    _wait(handles if follow else [handles[0], handles[1]])
    return _contains(incoming, 1 - dist.get_rank())


def named_source(follow: bool) -> bool:
    tensor = _filled(1 - dist.get_rank())
    if dist.get_rank() == 0:
        dist.send(tensor, 1)
    else:
        dist.recv(tensor, 0 if follow else None)
    return _contains(tensor, 1)


class Rule(NamedTuple):
    program: Callable[[bool], bool]
    ranks: int = 2
    lazy: bool = False  # the rule matters only if the group is created without `device_id`


RULES = {  # as docs/referee.md lists them
    "a rank's calls run in order": Rule(one_queue),
    "several groups need one order": Rule(one_order_of_groups),
    "tags are ignored": Rule(no_tags),
    "batched and unbatched may not meet": Rule(one_form, lazy=True),
    "a first batch needs all ranks": Rule(first_batch, ranks=3, lazy=True),
    "every rank creates every group": Rule(every_group, ranks=3),
    "a batch may return one handle": Rule(one_handle),
    "no receive from any source": Rule(named_source),
}
