"""Pipeline parallelism: each rank holds a *stage* of consecutive layers.

The batch is split into m microbatches. Activations flow from each stage to the next, and their
gradients flow back. With p stages, GPipe and 1F1B are both idle for this share of a step:

    bubble = (p - 1) / (m + p - 1)

They differ in memory. GPipe keeps the activations of all m microbatches, and 1F1B of at most p.

In both plain versions, `inputs` are the microbatches of tokens, and every rank has them.
`loss_fn(output, i)` returns the loss of microbatch i. Between two stages, one sequence's
activations have the shape `boundary`. The gradients are left in the stage's `.grad`.
"""

from collections import deque
from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

# The general version runs any schedule, such as interleaved 1F1B, zero-bubble or DualPipe.
from shardlab.parallel.engine.pipeline import Pipeline as Pipeline

# The plain versions. They use only torch.


def gpipe_step(
    stage: nn.Module,
    inputs: Sequence[Tensor],
    loss_fn: Callable[[Tensor, int], Tensor],
    boundary: Sequence[int],
    group: ProcessGroup | None = None,
) -> None:
    """GPipe: the forward passes of all microbatches, and then all the backward passes."""
    rank, last = dist.get_rank(group), dist.get_world_size(group) - 1
    saved = []
    for i, x in enumerate(inputs):
        if rank > 0:
            x = next(stage.parameters()).new_empty(len(x), *boundary)
            dist.recv(x, group=group, group_src=rank - 1)
            x.requires_grad_()
        y = stage(x)
        if rank < last:
            dist.send(y.detach().contiguous(), group=group, group_dst=rank + 1)
        saved.append((x, y if rank < last else loss_fn(y, i)))
    for x, y in saved:
        grad = y.new_ones(y.shape)
        if rank < last:
            dist.recv(grad, group=group, group_src=rank + 1)
        y.backward(grad)
        if rank > 0 and x.grad is not None:
            dist.send(x.grad, group=group, group_dst=rank - 1)


def one_f_one_b_step(
    stage: nn.Module,
    inputs: Sequence[Tensor],
    loss_fn: Callable[[Tensor, int], Tensor],
    boundary: Sequence[int],
    group: ProcessGroup | None = None,
) -> None:
    """1F1B: after a warm-up, each stage alternates one forward pass and one backward pass."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    previous = rank - 1 if rank > 0 else None
    following = rank + 1 if rank < ranks - 1 else None
    param = next(stage.parameters())  # received tensors get its dtype and device
    in_flight: deque[tuple[Tensor, Tensor]] = deque()  # (input, output), until their backward

    def exchange(
        peer: int | None, send: Tensor | None = None, recv: int | None = None
    ) -> Tensor | None:
        """Send a tensor to `peer`, and receive its tensor for microbatch `recv`. Both are optional.

        In the steady phase, two neighbors send to each other at the same time. They would
        deadlock if each waited for its send before it received, so the two calls form one batch.
        """
        if peer is None:
            return None
        calls, received = [], None
        if send is not None:
            send = send.detach().contiguous()
            calls.append(dist.P2POp(dist.isend, send, group=group, group_peer=peer))
        if recv is not None and recv < len(inputs):
            received = param.new_empty(len(inputs[recv]), *boundary)
            calls.append(dist.P2POp(dist.irecv, received, group=group, group_peer=peer))
        for work in dist.batch_isend_irecv(calls) if calls else []:
            work.wait()
        return received

    def forward(i: int, received: Tensor | None) -> Tensor:
        x = inputs[i] if received is None else received.requires_grad_()
        y = stage(x) if following is not None else loss_fn(stage(x), i)
        in_flight.append((x, y))
        return y

    def backward(grad_output: Tensor | None) -> Tensor | None:
        x, y = in_flight.popleft()  # the oldest microbatch, whose activations are now freed
        y.backward(grad_output)  # on the last stage, y is the loss and needs no gradient
        return x.grad

    dist.barrier(group)  # NCCL needs every rank to take part in a group's first call
    m = len(inputs)
    warm_up = min(ranks - 1 - rank, m)
    for i in range(warm_up):  # warm-up: forward passes only, to fill the pipeline
        exchange(following, send=forward(i, exchange(previous, recv=i)))
    x = exchange(previous, recv=warm_up)
    for i in range(warm_up, m):  # steady phase: forward of i, then backward of i - warm_up
        grad_output = exchange(following, send=forward(i, x), recv=i - warm_up)
        x = exchange(previous, send=backward(grad_output), recv=i + 1)
    for i in range(m - warm_up, m):  # cool-down: the remaining backward passes
        exchange(previous, send=backward(exchange(following, recv=i)))
