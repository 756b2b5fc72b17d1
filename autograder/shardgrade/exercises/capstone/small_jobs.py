"""Small training jobs for the capstone, and their comparison with the single-device baseline."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations, product
from typing import Any

import torch
from torch import Tensor

from shardgrade.criteria import Check
from shardgrade.exercises.matmuls import matmuls_of
from shardgrade.expect import Failure, expect, expect_close
from shardgrade.trial import LimitExceeded, Trial
from shardlab.model import GPT, IGNORE, Config, token_loss
from shardlab.ranks import Run
from shardlab.trace import Call

LESSON = "21_capstone"
EMBEDDING = "embed.tokens.weight"
# With so large an epsilon, Adam no longer hides a wrong factor in the gradients.
ADAM = {"lr": 0.02, "eps": 0.01}
FORBIDDEN = (
    "shardlab.train",
    "shardlab.planner",
    "torch.distributed.pipelining",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "torch.distributed.optim",
    "torch.nn.parallel.distributed",
)
Pieces = Mapping[str, tuple[Sequence[int], Tensor | None]]  # by name: global offset, shard


def milestone(name: str, seconds: float = 40) -> Check:
    return Check(name=name, lesson=LESSON, forbid=FORBIDDEN, seconds=seconds)


@dataclass(frozen=True)
class MeshJob:
    """Everything that a rank needs to build the trainer and its batches."""

    config: Config
    shapes: dict[str, tuple[int, ...]]
    seed: int
    rows: int
    shape: dict[str, int] = field(default_factory=lambda: {"pp": 1, "dp": 1, "tp": 1})
    microbatches: int = 1
    dtype: torch.dtype = torch.float32

    @property
    def ranks(self) -> int:
        return math.prod(self.shape.values())

    def on(self, microbatches: int = 1, **sizes: int) -> "MeshJob":
        """Return this job on another mesh. The named axes come last, in the order given."""
        others = {axis: 1 for axis in self.shape if axis not in sizes}
        return replace(self, shape=others | sizes, microbatches=microbatches)

    def __str__(self) -> str:
        mesh = " × ".join(f"{axis} {size}" for axis, size in self.shape.items() if size > 1)
        parts = f", {self.microbatches} microbatches" * (self.microbatches > 1)
        return (mesh or "1 rank") + parts


def small_job(trial: Trial, rows: int = 11, **changes: int) -> MeshJob:
    """Return a job on one rank. Its vocabulary is not divisible by 2, 3 or 4."""
    vocab, layers = trial.vary((47, 3), (43, 3), (53, 4))
    config = replace(Config(vocab, positions=8, layers=layers, width=24, heads=12), **changes)  # type: ignore[arg-type]
    return MeshJob(config, config.shapes(), trial.seed, rows)


def weight_of(job: MeshJob, name: str) -> Tensor:
    generator = torch.Generator().manual_seed(job.seed + zlib.crc32(name.encode()))
    value = 0.2 * torch.randn(job.shapes[name], generator=generator)
    return (value + ("norm" in name and name.endswith("weight"))).to(job.dtype)


def batch_of(job: MeshJob, step: int) -> tuple[Tensor, Tensor]:
    """Return tokens and targets. Padding varies, so microbatches have unequal token counts."""
    length, generator = job.config.positions, torch.Generator().manual_seed(job.seed + step)
    tokens, targets = torch.randint(job.config.vocab, (2, job.rows, length), generator=generator)
    real = torch.linspace(length, 1, job.rows)
    return tokens, targets.masked_fill(torch.arange(length) >= real[:, None], IGNORE)


def build_trainer(answer: Any, job: MeshJob, **adam: float) -> Any:
    return answer(job.config, partial(weight_of, job), dict(job.shape), job.microbatches, **adam)


def single_device(job: MeshJob, steps: int = 1) -> list[tuple[Tensor, dict, dict]]:
    """Train the baseline. Return each step's loss, gradients and updated weights."""
    model, found = GPT(job.config), []
    params = dict(model.named_parameters())
    for name, param in params.items():
        param.detach().copy_(weight_of(job, name))
    optimizer = torch.optim.Adam(params.values(), lr=ADAM["lr"], eps=ADAM["eps"])
    for step in range(steps):
        tokens, targets = batch_of(job, step)
        loss = token_loss(model(tokens), targets) / (targets != IGNORE).sum()
        loss.backward()
        optimizer.step()
        weights = {name: param.detach().clone() for name, param in params.items()}
        found.append((loss.detach(), {name: p.grad for name, p in params.items()}, weights))
        optimizer.zero_grad()
    return found


def scale_hint(expected: Tensor, otherwise: str = "") -> Callable[[Any], str]:
    def hint(got: Any) -> str:
        got = torch.as_tensor(got).float()
        factor = (got * expected).sum() / expected.square().sum()
        full = max(factor, 1 / factor).round()  # as a count of ranks or microbatches would give
        is_whole = full > 1 and abs(max(factor, 1 / factor) / full - 1) < 0.005
        if is_whole and torch.allclose(got, factor * expected, rtol=1e-2, atol=1e-5):
            return (
                f"All of it is {factor:.3g} times what it should be. Check your sums and divisions."
            )
        return otherwise

    return hint


def gradients_of(pieces: Pieces) -> Pieces:
    return {name: (offset, getattr(p, "grad", None)) for name, (offset, p) in pieces.items()}


def count_elements(pieces: Pieces) -> int:
    return sum(piece.numel() for _, piece in pieces.values() if piece is not None)


def expect_loss(got: Any, loss: torch.Tensor, what: str) -> None:
    expect_close(got, loss, what, scale_hint(loss), rtol=1e-3)


def multi_axis_jobs(trial: Trial, job: MeshJob) -> list[MeshJob]:
    """Return the job on a 3-D and a 2-D mesh. A class gets other meshes than the notebook."""
    three = trial.vary(
        job.on(3, pp=2, dp=2, tp=2), job.on(2, dp=2, pp=2, tp=2), job.on(4, tp=2, pp=2, dp=2)
    )
    two = trial.vary(
        job.on(2, tp=2, pp=3), job.on(3, pp=3, dp=2), job.on(2, dp=3, pp=2), job.on(4, pp=2, tp=3)
    )
    return [three, two]


@contextmanager
def failures_in(case: object) -> Iterator[None]:
    """Put the name of the case in front of the message of any `Failure` in this block."""
    try:
        yield
    except Failure as failure:
        raise Failure(f"{case}: {failure}") from None


def expect_shards(by_rank: Sequence[Pieces], truth: Mapping[str, Tensor], what: str) -> None:
    """Fail unless each shard matches its region of the full tensor, and the shards cover it."""
    held = {name: torch.zeros(full.shape, dtype=torch.bool) for name, full in truth.items()}
    found = [(name, rank) for rank, pieces in enumerate(by_rank) for name in pieces]
    for name, _ in found:
        expect(name in truth, f"`pieces` has {name!r}, which is not in config.shapes().")
    # Start at the head, since a wrong gradient spreads backward. The tied embedding comes last.
    for name, rank in sorted(found, key=lambda pair: -list(truth).index(pair[0])):
        (offset, piece), full = by_rank[rank][name], truth[name]
        if not isinstance(piece, Tensor):
            raise Failure(f"Rank {rank} holds a shard of {name}, but that shard has no {what}.")
        box = tuple(slice(start, start + size) for start, size in zip(offset, piece.shape))
        expect(
            len(offset) == full.dim() and full[box].shape == piece.shape,
            f"Rank {rank}'s shard of {name} has shape {tuple(piece.shape)} at global offset "
            f"{tuple(offset)}, so it does not fit within {tuple(full.shape)}.",
        )
        tied = "The embedding and the head both use this matrix." * (name == EMBEDDING)
        hint = scale_hint(full[box], tied) if what == "gradient" else tied
        expect_close(piece, full[box], f"rank {rank}'s {what} of {name}", hint, 2e-3, 1e-4)
        held[name][box] = True
    for name, mask in held.items():
        expect(mask.all(), f"{int((~mask).sum())} elements of {name} are in no rank's `pieces`.")


def expect_shared_work(job: MeshJob, run: Run, axis: str) -> None:
    """Fail if a rank does too many of the matmuls. All the ranks must lie along `axis`."""
    config, ranks = job.config, len(run.results)
    in_matrices = (12 * config.layers * config.width + config.vocab) * config.width
    alone = 3 * in_matrices * job.rows * config.positions  # a backward is twice a forward
    advice = {
        "tp": "Multiply by the shards, and never assemble a full matrix.",
        "dp": "Each replica takes only its own sequences of the batch.",
    }
    for rank in range(ranks):
        share = sum(count for _, count in matmuls_of(run.trace, rank)) / alone
        expect(
            share <= 1.7 / ranks,  # allows for uneven shards and recomputation
            f"Along {axis}, rank {rank} of {ranks} does {share:.0%} of the model's "
            f"matmul FLOPs.\n{advice[axis]}",
        )


def blame_axes(attempt: Callable[[MeshJob], None], job: MeshJob) -> None:
    """Run `attempt`. If it fails, retry with fewer axes, and report the smallest failing mesh."""
    sizes = job.shape | {"microbatches": job.microbatches}
    used = [axis for axis, size in sizes.items() if size > 1]

    def failure_with(axes: Sequence[str]) -> Failure | None:
        kept = {axis: size if axis in axes else 1 for axis, size in sizes.items()}
        try:
            attempt(job.on(**kept))
        except LimitExceeded:
            raise
        except Failure as failure:
            return failure
        return None

    if not failure_with(used):
        return
    for axes in (some for count in range(len(used) + 1) for some in combinations(used, count)):
        if failure := failure_with(axes):
            if not axes:
                where = "even on a single rank"
            elif len(axes) == 1:
                where = f"along {axes[0]}. With size 1 there, it is right"
            else:
                where = (
                    f"when {' and '.join(axes)} are combined. With any of them at 1, it is right"
                )
            raise Failure(f"It goes wrong {where}.\n{failure}")


def axis_of(call: Call, shape: Mapping[str, int]) -> str:
    """Return the mesh axis of a call's ranks. If they span several, the first of dp, pp and tp."""
    places = [dict(zip(shape, place)) for place in product(*map(range, shape.values()))]
    ranks = (call.rank, call.peer or 0) if call.is_message else call.members
    differing = (a for a in ("dp", "pp", "tp") if len({places[rank][a] for rank in ranks}) > 1)
    return next(differing, "tp")


def bytes_by_formula(
    config: Config, shape: Mapping[str, int], tokens: int, itemsize: int
) -> dict[str, float]:
    """Return the total bytes that the ranks should send in one step, along each axis."""
    dp, pp, tp = shape["dp"], shape["pp"], shape["tp"]
    table, activations = config.vocab * config.width, tokens * config.width
    copied = (6 * config.layers + 2 + config.positions) * config.width  # norms, biases, positions
    held = config.parameters + (tp - 1) * copied + (pp > 1) * table  # by one replica
    numbers = {
        "tp": 2 * (tp - 1) * ((4 * config.layers + 2) * activations + 3 * tokens),
        "pp": 2 * (pp - 1) * tp * activations + (pp > 1) * 2 * dp * table,
        "dp": 2 * (dp - 1) * held,
    }
    return {axis: itemsize * count for axis, count in numbers.items()}
