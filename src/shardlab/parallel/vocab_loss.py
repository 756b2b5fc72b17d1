"""Cross-entropy for logits that are sharded by vocabulary, without gathering them.

    loss = log Σ exp(logits - max) - (logits[target] - max)

For each token, that needs three numbers: the maximum, the sum and the target's logit. Each rank
computes them on its own shard, and only these numbers are all-reduced.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardlab.errors import InputError
from shardlab.model import IGNORE
from shardlab.parallel.shards import chunk_range
from shardlab.torch_private import assert_on_device


def local_range(size: int, group: ProcessGroup | None) -> tuple[int, int]:
    return chunk_range(size, dist.get_rank(group), dist.get_world_size(group))


def local_indices(tokens: Tensor, vocab: int, group: ProcessGroup | None) -> tuple[Tensor, Tensor]:
    """Each token's index in this rank's shard of the vocabulary, and whether it is in the shard."""
    start, stop = local_range(vocab, group)
    # A token that is in no rank's shard would silently get zeros. This check does not stall a GPU.
    in_range = ((tokens >= 0) & (tokens < vocab)) | (tokens == IGNORE)
    assert_on_device(in_range.all(), f"a token is outside the vocabulary of {vocab}")
    is_local = (tokens >= start) & (tokens < stop)
    return (tokens - start) * is_local, is_local


class _VocabParallelLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, vocab: int, group: ProcessGroup | None
    ) -> Tensor:
        columns, is_local = local_indices(targets.unsqueeze(-1), vocab, group)  # both (b, s, 1)
        is_real = targets.unsqueeze(-1) != IGNORE
        maximum = logits.amax(-1, keepdim=True).to(torch.promote_types(logits.dtype, torch.float32))
        dist.all_reduce(maximum, dist.ReduceOp.MAX, group=group)
        shifted = logits - maximum  # in float32 at least; the one large tensor that this makes
        target_logit = shifted.gather(-1, columns).masked_fill_(~is_local, 0)
        exps = shifted.exp_()
        sums = torch.stack([exps.sum(-1, keepdim=True), target_logit])
        dist.all_reduce(sums, group=group)
        total, target_logit = sums
        ctx.save_for_backward(exps, total, columns, is_local, is_real)
        return ((total.log() - target_logit) * is_real).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        exps, total, columns, is_local, is_real = ctx.saved_tensors
        softmax = exps.mul_(grad * is_real / total)  # in place: this is the step's largest tensor
        return softmax.scatter_add_(-1, columns, -grad * is_local), None, None, None


def vocab_parallel_loss(
    logits: Tensor, targets: Tensor, vocab: int, group: ProcessGroup | None = None
) -> Tensor:
    """`token_loss` for this rank's shard of the logits. `vocab` is the full vocabulary size."""
    start, stop = local_range(vocab, group)
    if logits.size(-1) != stop - start:
        raise InputError(
            f"these logits have {logits.size(-1)} columns, but this rank's shard of {vocab} is "
            f"{stop - start}; pass the full vocabulary size and the group that sharded the head"
        )
    return _VocabParallelLoss.apply(logits, targets, vocab, group)
