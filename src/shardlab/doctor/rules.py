"""A small program for each of the referee's NCCL rules, to run on the real NCCL.

Each keeps its rule or breaks it, and returns whether this rank got the right data. Both forms
finish on gloo. Messages are large, because NCCL buffers small ones, and that hides a broken rule.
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


def _holds(tensor: Tensor, value: float) -> bool:
    return tensor[-1].item() == value


def _wait(handles: Iterable[Any]) -> None:
    for handle in handles:
        handle.wait()


def _swap(outgoing: Tensor, incoming: Tensor) -> list[dist.Work]:
    peer = 1 - dist.get_rank()
    calls = [dist.P2POp(dist.isend, outgoing, peer), dist.P2POp(dist.irecv, incoming, peer)]
    return dist.batch_isend_irecv(calls)


def one_queue(keep: bool) -> bool:
    me, peer = dist.get_rank(), 1 - dist.get_rank()
    outgoing, incoming = _filled(me), _filled(-1)
    if keep:
        _wait(_swap(outgoing, incoming))
    else:
        _wait([dist.isend(outgoing, peer), dist.irecv(incoming, peer)])
    return _holds(incoming, peer)


def one_order_of_groups(keep: bool) -> bool:
    calls: list[Any] = [(dist.new_group(), _filled(value)) for value in (1, 2)]
    order = calls if keep or dist.get_rank() == 0 else calls[::-1]
    _wait([dist.all_reduce(tensor, group=group, async_op=True) for group, tensor in order])
    return _holds(calls[0][1], 2) and _holds(calls[1][1], 4)


def no_tags(keep: bool) -> bool:
    if dist.get_rank() == 0:
        outgoing = {tag: _filled(tag) for tag in (1, 2)}
        _wait([dist.isend(tensor, 1, tag=tag) for tag, tensor in outgoing.items()])
        return True
    incoming = {tag: _filled(0) for tag in ((1, 2) if keep else (2, 1))}
    _wait([dist.irecv(tensor, 0, tag=tag) for tag, tensor in incoming.items()])
    return all(_holds(tensor, tag) for tag, tensor in incoming.items())


def one_form(keep: bool) -> bool:
    me, tensor = dist.get_rank(), _filled(1 - dist.get_rank())
    dist.all_reduce(_filled(0))
    if me == 0 or keep:
        call = dist.P2POp(dist.irecv if me else dist.isend, tensor, 1 - me)
        _wait(dist.batch_isend_irecv([call]))
    else:
        dist.recv(tensor, 0)
    return _holds(tensor, 1)


def first_batch(keep: bool) -> bool:
    me, incoming = dist.get_rank(), _filled(-1)
    if keep:
        dist.all_reduce(_filled(0))
    if me < 2:
        _wait(_swap(_filled(me), incoming))
    return me == 2 or _holds(incoming, 1 - me)


def every_group(keep: bool) -> bool:
    me, tensor = dist.get_rank(), _filled(1)
    pair: Any = dist.new_group([0, 1]) if keep or me < 2 else None
    if me < 2:
        dist.all_reduce(tensor, group=pair)
    return me == 2 or _holds(tensor, 2)


def one_handle(keep: bool) -> bool:
    incoming = _filled(-1)
    handles = _swap(_filled(dist.get_rank()), incoming)
    _wait(handles if keep else [handles[0], handles[1]])
    return _holds(incoming, 1 - dist.get_rank())


def named_source(keep: bool) -> bool:
    tensor = _filled(1 - dist.get_rank())
    if dist.get_rank() == 0:
        dist.send(tensor, 1)
    else:
        dist.recv(tensor, 0 if keep else None)
    return _holds(tensor, 1)


class Rule(NamedTuple):
    program: Callable[[bool], bool]
    ranks: int = 2
    lazy: bool = False  # it matters only without `device_id`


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
