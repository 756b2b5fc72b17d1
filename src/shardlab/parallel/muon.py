"""Muon under ZeRO: an optimizer that needs full matrices, when each rank holds only some rows.

    W ← W - lr × orthogonalize(momentum of the gradient)

Adam updates each element separately, so it works on shards unchanged. Orthogonalization mixes all
the rows of a matrix, and is not linear. So it must run on the full matrix, after the gradients are
summed. Both mistakes are hard to notice, because the loss still falls. The momentum and the update
work on each element, and stay on the shards.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim.optimizer import Optimizer, ParamsT

from shardlab.errors import InputError
from shardlab.parallel.engine.matrix_owners import Shape, apply_at_owners, choose_owners
from shardlab.parallel.shards import cuts

ROUND_BYTES = 16 * 2**20  # the bytes of full matrices that a rank holds at a time

# The plain version. It uses only torch.


def orthogonalize(matrix: Tensor) -> Tensor:
    """Newton–Schulz: keep the singular vectors, and bring the singular values near 1."""
    if matrix.size(0) > matrix.size(1):
        return orthogonalize(matrix.T).T  # so that `gram` is the smaller of the two squares
    a, b, c = 3.4445, -4.7750, 2.0315  # Keller Jordan's, which torch uses too
    x = matrix / matrix.norm().clamp(min=1e-7)  # now no singular value is above 1
    for _ in range(5):  # each turns every singular value s into a s + b s³ + c s⁵
        gram = x @ x.T
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)  # b gram + c gram²
        x = torch.addmm(x, factor, x, beta=a)  # a x + factor x
    return x


def orthogonalize_everywhere(shard: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """Gather a matrix from equal shards of rows, orthogonalize it, and return this rank's rows."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    full = shard.new_empty(ranks * shard.size(0), shard.size(1))
    dist.all_gather_single(full, shard.contiguous(), group=group)
    return orthogonalize(full).chunk(ranks)[rank]


# Above, every rank receives every matrix and repeats the same work. The general version sends each
# matrix to one rank, its owner, which orthogonalizes it and sends the shards back.


class ShardedMuon(Optimizer):
    """`torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, over ZeRO's shards or unsharded matrices.

    Every rank calls `step`, once the gradients are summed. A parameter of three dimensions is a
    stack of experts' matrices. Newton–Schulz and the messages use `dtype`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        *,
        dtype: torch.dtype = torch.bfloat16,
        round_bytes: float = ROUND_BYTES,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.dtype = dtype
        sharded: dict[ProcessGroup | None, list[Tensor]] = defaultdict(list)
        for param in self._settings():
            _require_matrices(param)
            self.state[param]["momentum_buffer"] = torch.zeros_like(param)
            if _is_row_sharded(param):
                sharded[cuts(param)[0].group].append(param)
        self.rounds: list[dict[Tensor, int]] = []  # in each, some shards with their owners
        for group, shards in sharded.items():
            shapes, ranks = [_full_shape(shard) for shard in shards], dist.get_world_size(group)
            for owners in choose_owners(shapes, ranks, round_bytes / dtype.itemsize):
                self.rounds.append({shards[number]: owner for number, owner in owners.items()})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Every rank must call this. A parameter with no gradient on any rank is skipped."""
        active = {param: each for param, each in self._settings().items() if param.grad is not None}
        for param, settings in active.items():
            if not _is_row_sharded(param):
                self._step_locally(param, settings)
        for owner_of in self.rounds:
            if shards := {shard: active[shard] for shard in owner_of if shard in active}:
                self._step_at_owners(shards, [owner_of[shard] for shard in shards])

    def _step_locally(self, param: Tensor, settings: dict[str, Any]) -> None:
        direction = self._direction(param, settings)
        matrices = zip(param, direction) if param.ndim == 3 else [(param, direction)]
        for weight, matrix in matrices:
            _update(weight, orthogonalize(matrix), matrix.shape, settings)

    def _step_at_owners(self, shards: dict[Tensor, dict[str, Any]], owners: list[int]) -> None:
        directions = [self._direction(shard, settings) for shard, settings in shards.items()]
        shapes, group = [_full_shape(shard) for shard in shards], cuts(next(iter(shards)))[0].group
        updates = apply_at_owners(orthogonalize, directions, shapes, owners, group)
        for (shard, settings), update, shape in zip(shards.items(), updates, shapes):
            _update(shard, update, shape, settings)

    def _direction(self, param: Tensor, settings: dict[str, Any]) -> Tensor:
        """Nesterov's momentum: update the running mean, and look one step further along it."""
        assert param.grad is not None
        mean, momentum = self.state[param]["momentum_buffer"], settings["momentum"]
        mean.lerp_(param.grad, 1 - momentum)
        return param.grad.lerp(mean, momentum).to(self.dtype)

    def _settings(self) -> dict[Tensor, dict[str, Any]]:
        return {param: settings for settings in self.param_groups for param in settings["params"]}


def _update(weight: Tensor, update: Tensor, shape: Sequence[int], settings: dict[str, Any]) -> None:
    # An orthogonal matrix's elements have a root mean square of 1 / √(its longer side), and
    # AdamW's updates have about 0.2. Scaled to match, the two optimizers can share one rate.
    scale = 0.2 * math.sqrt(max(shape))
    weight.mul_(1 - settings["lr"] * settings["weight_decay"])
    weight.add_(update, alpha=-settings["lr"] * scale)


def _is_row_sharded(param: Tensor) -> bool:
    """False for a stack of experts: its dimension 0 counts experts, so it has full matrices."""
    return param.ndim == 2 and any(dist.get_world_size(cut.group) > 1 for cut in cuts(param))


def _full_shape(shard: Tensor) -> Shape:
    return cuts(shard)[0].size, shard.size(1)


def _require_matrices(param: Tensor) -> None:
    if param.ndim not in (2, 3):
        raise InputError(
            f"Muon updates matrices, and one parameter has the shape {tuple(param.shape)}: give "
            "biases and norms to AdamW"
        )
    is_sharded_twice = param.ndim == 2 and len(cuts(param)) > 1
    if is_sharded_twice or any(cut.dim != 0 for cut in cuts(param)):
        raise InputError(
            "Muon gathers a matrix from ZeRO's shards, and not from tensor parallelism's shards: "
            "leave tensor parallelism out, or use AdamW"
        )
