"""Muon: an optimizer that needs whole matrices, under ZeRO, which leaves each rank some rows.

Adam updates each element alone, so it never notices that it has only a shard. Muon takes the
momentum of a matrix and orthogonalises it, which mixes all the rows:

    momentum        element by element      on the shard
    orthogonalise   the whole matrix        on one rank, the matrix's owner
    update          element by element      on the shard

Orthogonalising is not linear. So it must come after the gradients are summed, and orthogonalised
shards are not the shards of the orthogonalised matrix. With either mistake the loss still falls.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from shardlab.errors import InputError
from shardlab.parallel.all_to_all import all_to_all
from shardlab.parallel.engine.buckets import Group
from shardlab.parallel.engine.transport import all_gather
from shardlab.parallel.shards import chunk_range, cuts
from shardlab.torch_private import copy_each

ROUND_BYTES = 16 * 2**20  # of whole matrices, that an owner holds at a time

Shape = tuple[int, int]  # of a whole matrix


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


def orthogonalize_everywhere(piece: Tensor, shape: Shape, group: Group = None) -> Tensor:
    """The plain version: gather the matrix, orthogonalise it, and keep this rank's rows.

    It is right, but every rank receives every matrix, and all of them do the same work.
    """
    whole = piece.new_empty(shape)
    wait = all_gather([whole], [piece], group)
    wait()
    start, stop = chunk_range(len(whole), dist.get_rank(group), dist.get_world_size(group))
    return orthogonalize(whole)[start:stop]


def cost(shape: Shape) -> int:
    """The multiply-adds of one turn of Newton–Schulz's loop."""
    short, long = sorted(shape)
    return 2 * short**2 * long + short**3


def choose_owners(shapes: Sequence[Shape], ranks: int, limit: float) -> list[dict[int, int]]:
    """Rounds, each of which maps the numbers of some matrices to their owners.

    The costliest matrix goes first, to the rank with the least work. A new round begins when that
    rank would hold several matrices of over `limit` elements in all. Every rank finds the same.
    """
    rounds: list[dict[int, int]] = []
    work, held = [0] * ranks, [0] * ranks
    for number in sorted(range(len(shapes)), key=lambda number: -cost(shapes[number])):
        owner, size = work.index(min(work)), math.prod(shapes[number])
        if not rounds or (held[owner] and held[owner] + size > limit):
            rounds.append({})
            owner, work, held = 0, [0] * ranks, [0] * ranks
        rounds[-1][number] = owner
        work[owner] += cost(shapes[number])
        held[owner] += size
    return rounds


def orthogonalize_at_owners(
    pieces: Sequence[Tensor], shapes: Sequence[Shape], owners: Sequence[int], group: Group = None
) -> list[Tensor]:
    """`orthogonalize_everywhere` for several matrices, each done once, by its owner.

    One all-to-all takes all the shards to their owners, and another brings the results back.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    by_owner = sorted(range(len(pieces)), key=lambda number: owners[number])
    to_each = [0] * ranks
    for piece, owner in zip(pieces, owners):
        to_each[owner] += piece.numel()
    mine = [shape for shape, owner in zip(shapes, owners) if owner == rank]
    sizes = [[_shard_size(shape, sender, ranks) for shape in mine] for sender in range(ranks)]
    from_each = [sum(row) for row in sizes]

    message = torch.cat([pieces[number].flatten() for number in by_owner])
    message = all_to_all(message, to_each, from_each, group)
    # It now has rank 0's shard of each matrix in `mine`, then rank 1's of each, and so on.
    arrived = message.split([size for row in sizes for size in row])
    for place, shape in enumerate(mine):
        shards = arrived[place :: len(mine)]
        result = orthogonalize(torch.cat(shards).view(shape)).flatten()
        copy_each(shards, result.split([len(shard) for shard in shards]))  # in the same places
    message = all_to_all(message, from_each, to_each, group)

    returned = dict(zip(by_owner, message.split([pieces[number].numel() for number in by_owner])))
    return [returned[number].view_as(piece) for number, piece in enumerate(pieces)]


def _shard_size(shape: Shape, rank: int, ranks: int) -> int:
    start, stop = chunk_range(shape[0], rank, ranks)
    return (stop - start) * shape[1]


class ShardedMuon(Optimizer):
    """`torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, over ZeRO's shards or whole matrices.

    Every rank calls `step`, once the gradients are summed. A parameter of three dimensions is a
    stack of experts' matrices. `dtype` is that of Newton–Schulz and of the messages.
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
        sharded: dict[Group, list[Tensor]] = defaultdict(list)
        for param in self._settings():
            _require_matrices(param)
            self.state[param]["momentum_buffer"] = torch.zeros_like(param)
            if _lacks_rows(param):
                sharded[cuts(param)[0].group].append(param)
        self.rounds: list[dict[Tensor, int]] = []  # in each, some shards with their owners
        for group, pieces in sharded.items():
            shapes, ranks = [_whole_shape(piece) for piece in pieces], dist.get_world_size(group)
            for owners in choose_owners(shapes, ranks, round_bytes / dtype.itemsize):
                self.rounds.append({pieces[number]: owner for number, owner in owners.items()})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """A parameter with no gradient is left alone. If it is sharded, no rank may have one."""
        due = {param: each for param, each in self._settings().items() if param.grad is not None}
        for param, settings in due.items():
            if not _lacks_rows(param):
                self._step_alone(param, settings)
        for owner_of in self.rounds:
            if pieces := {piece: due[piece] for piece in owner_of if piece in due}:
                self._step_together(pieces, [owner_of[piece] for piece in pieces])

    def _step_alone(self, param: Tensor, settings: dict[str, Any]) -> None:
        direction = self._direction(param, settings)
        matrices = zip(param, direction) if param.ndim == 3 else [(param, direction)]
        for weight, matrix in matrices:
            _update(weight, orthogonalize(matrix), matrix.shape, settings)

    def _step_together(self, pieces: dict[Tensor, dict[str, Any]], owners: list[int]) -> None:
        directions = [self._direction(piece, settings) for piece, settings in pieces.items()]
        shapes, group = [_whole_shape(piece) for piece in pieces], cuts(next(iter(pieces)))[0].group
        updates = orthogonalize_at_owners(directions, shapes, owners, group)
        for (piece, settings), update, shape in zip(pieces.items(), updates, shapes):
            _update(piece, update, shape, settings)

    def _direction(self, param: Tensor, settings: dict[str, Any]) -> Tensor:
        """Nesterov's momentum: update the running mean, and look one step further along it."""
        assert param.grad is not None
        mean, momentum = self.state[param]["momentum_buffer"], settings["momentum"]
        mean.lerp_(param.grad, 1 - momentum)
        return param.grad.lerp(mean, momentum).to(self.dtype)

    def _settings(self) -> dict[Tensor, dict[str, Any]]:
        return {param: settings for settings in self.param_groups for param in settings["params"]}


def _update(weight: Tensor, update: Tensor, whole: Sequence[int], settings: dict[str, Any]) -> None:
    # An orthogonal matrix's elements have a root mean square of 1 / √(its longer side), and
    # AdamW's updates have about 0.2. Scaled to match, the two optimizers can share one rate.
    scale = 0.2 * math.sqrt(max(whole))
    weight.mul_(1 - settings["lr"] * settings["weight_decay"])
    weight.add_(update, alpha=-settings["lr"] * scale)


def _lacks_rows(param: Tensor) -> bool:
    """A stack never does: its dimension 0 counts experts, so a shard of it has whole matrices."""
    return param.ndim == 2 and any(dist.get_world_size(cut.group) > 1 for cut in cuts(param))


def _whole_shape(piece: Tensor) -> Shape:
    return cuts(piece)[0].size, piece.size(1)


def _require_matrices(param: Tensor) -> None:
    if param.ndim not in (2, 3):
        raise InputError(
            f"Muon updates matrices, and one parameter has the shape {tuple(param.shape)}: give "
            "biases and norms to AdamW"
        )
    is_cut_twice = param.ndim == 2 and len(cuts(param)) > 1
    if is_cut_twice or any(cut.dim != 0 for cut in cuts(param)):
        raise InputError(
            "Muon gathers a matrix from ZeRO's shards, and not from tensor parallelism's slices: "
            "leave tensor parallelism out, or use AdamW"
        )
