"""A differentiable all-to-all, for Ulysses and expert parallelism.

Its backward is the same all-to-all in the opposite direction.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def _exchange(
    rows: Tensor, send: list[int], receive: list[int], group: ProcessGroup | None
) -> Tensor:
    received = rows.new_empty(sum(receive), *rows.shape[1:])
    dist.all_to_all_single(received, rows.contiguous(), receive, send, group=group)
    return received


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, send: list[int], receive: list[int], group: ProcessGroup | None
    ) -> Tensor:
        ctx.reverse_args = receive, send, group
        return _exchange(rows, send, receive, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(grad, *ctx.reverse_args), None, None, None


def all_to_all(
    rows: Tensor, send: list[int], receive: list[int], group: ProcessGroup | None
) -> Tensor:
    """Send the next `send[j]` rows to each rank j, and receive `receive[j]` rows from it.

    The result has the received rows in the order of the ranks. Counts may be uneven, or zero.
    """
    return _AllToAll.apply(rows, send, receive, group)
