"""Lesson 20: Muon, which needs full matrices, and DiLoCo, which rarely synchronizes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardgrade.criteria import Check
from shardgrade.exercises.common import SUBGROUP, THREE, Answer, diagnose, is_sequence
from shardgrade.exercises.matmuls import MarkMatmuls, longest_chain, matmuls_of
from shardgrade.exercises.sharded import draw
from shardgrade.expect import Failure, expect, expect_close, expect_memory
from shardgrade.trial import Own, RankGroup, Trial
from shardlab.ranks import Run
from shardlab.trace import Trace, live_bytes, span

LESSON = "20_beyond_adam"
TORCH_MUON = ["torch.optim._muon"]
GROUPS = THREE, SUBGROUP, RankGroup(ranks=2, members=(1,))
Shape = tuple[int, int]


def _orthogonal(matrix: Tensor, rounds: int = 5) -> Tensor:
    """Compute the Newton-Schulz iteration's result from the singular values."""
    u, values, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-30)
    for _ in range(rounds):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return u * values @ v


def _cost(shape: Sequence[int]) -> int:
    return 2 * min(shape) ** 2 * max(shape) + min(shape) ** 3


iteration = Check(name="newton_schulz", lesson=LESSON, forbid=TORCH_MUON, calls=())


def _iterate(answer: Answer, matrices: list[Tensor]) -> list[tuple[Any, Tensor]]:
    found = []
    for number, matrix in enumerate(matrices):
        with span(f"case {number}"), MarkMatmuls():
            found.append((answer(matrix), matrix))
    return found


def _expect_iterated(trial: Trial, matrices: list[Tensor], otherwise: str = "") -> Run:
    run = trial.launch(_iterate, matrices, ranks=1)
    for matrix, (got, after) in zip(matrices, run.results[0]):
        where = f"For a matrix of {tuple(matrix.shape)} with a norm of {matrix.norm():.2g}"
        expect(matrix.equal(after), f"{where}, the caller's `matrix` was changed.")
        mistakes = {f"That is {n} iterations.": _orthogonal(matrix, n) for n in (1, 4, 6)}
        hint = diagnose(mistakes, otherwise)
        expect_close(got, _orthogonal(matrix), f"{where}, the result", hint, rtol=1e-3, atol=1e-3)
        expect(got.dtype == matrix.dtype, f"{where}, it returns {got.dtype} for {matrix.dtype}.")
    return run


def _matrices(trial: Trial) -> list[Tensor]:
    short = trial.vary(4, 3, 5)
    return [
        draw(trial, short, 24),
        50 * draw(trial, 20, short),
        trial.randn(6, 6),
        draw(trial, 1, 3),
    ]


@iteration.criterion("wide, tall and square", points=2)
def iterates(trial: Trial) -> None:
    _expect_iterated(trial, _matrices(trial))


@iteration.criterion("tiny values, and zeros", points=1, after=iterates)
def takes_zeros(trial: Trial) -> None:
    tiny = [1e-3 * draw(trial, 3, 5), torch.zeros(3, 5).double()]
    _expect_iterated(trial, tiny, "What is the matrix divided by?")


@iteration.criterion("three matmuls per iteration, on the shorter side", points=1, after=iterates)
def is_cheap(trial: Trial) -> None:
    matrices = _matrices(trial)
    run = _expect_iterated(trial, matrices)
    for number, matrix in enumerate(matrices[:3]):
        counts = [count for _, count in matmuls_of(run.trace.within(f"case {number}"), 0)]
        where, budget = f"For a matrix of {tuple(matrix.shape)}", 5 * _cost(matrix.shape)
        message = f"{where}, it makes {len(counts)} matmuls, which is too few for five iterations."
        expect(len(counts) >= 5, message)
        expect(
            sum(counts) <= budget,
            f"{where}, it makes {sum(counts):,} multiplications, and five iterations need "
            f"{budget:,}.",
        )


owners = Check(name="assign_owners", lesson=LESSON, calls=())


def _models(trial: Trial) -> Iterator[tuple[str, list[Shape], int, int]]:
    """Yield a name, the shapes, the number of ranks, and a lower bound on the highest cost."""
    h = trial.vary(512, 256, 1024)
    block = [(h, h), (h // 4, h), (h // 4, h), (h, h), (4 * h, h), (4 * h, h), (h, 4 * h)]
    yield "7 blocks of a Llama", 7 * block, 7, sum(map(_cost, block))
    # A matrix of (64, n) costs 64² (2n + 64), so it is easy to make equal sums of unequal parts.
    shares = [[(64, 1408)], *([(64, 64)] * 15 for _ in range(3))]
    shapes = [shape for share in shares[::-1] for shape in share]
    yield "many small matrices, and then a large one", shapes, 4, _cost(shares[0][0])
    thin = [(16, 2**k) for k in (12, 12, 13, 13)] * 3
    shapes = [(256, 256), *thin, (256, 256)] + [(128, 128)] * 8
    yield "thin matrices beside square ones", shapes, 4, -(-sum(map(_cost, shapes)) // 4)
    share = [(900, 30), (30, 900), (30, 900), (200, 200)]
    yield "tall and wide ones", 2 * share, 2, sum(map(_cost, share))
    yield "very thin ones", [(256, 256), *[(16, 98296)] * 5], 2, 3 * _cost((256, 256))
    yield "one tall one", [(128, 8), *[(32, 32)] * 4], 2, _cost((128, 8)) + 2 * _cost((32, 32))
    yield "fewer matrices than ranks", [(8, 8), (16, 8)], 4, _cost((16, 8))


def _assignments(trial: Trial) -> Iterator[tuple[str, float]]:
    """Yield each case's name, and the busiest rank's cost divided by the best possible."""
    models = list(_models(trial))
    cases = [(shapes, ranks) for _, shapes, ranks, _ in models]
    results = trial.call(cases * 2)
    for (name, shapes, ranks, best), got, again in zip(models, results, results[len(cases) :]):
        where = f"{name.capitalize()}, on {ranks} ranks"
        is_list = is_sequence(got, len(shapes))
        expect(
            is_list and all(type(owner) is int and owner in range(ranks) for owner in got),
            f"{where}: return a rank for each of {len(shapes)} matrices, not {repr(got)[:60]}.",
        )
        expect(got == again, f"{where}: a second call gives other owners.")
        loads = [sum(_cost(s) for s, owner in zip(shapes, got) if owner == r) for r in range(ranks)]
        yield where, max(loads) / max(best, *map(_cost, shapes))


def _within(limit: float) -> Callable[[Trial], None]:
    def test(trial: Trial) -> None:
        for where, ratio in _assignments(trial):
            message = f"{where}: the busiest rank has {ratio:.2f} times the best cost."
            expect(ratio <= limit, message)

    return test


is_fair = owners.criterion("within twice the best", points=1)(_within(2))
owners.criterion("within 10% of the best", points=2, after=is_fair)(_within(1.1))


def _expect_shared_work(trace: Trace, shapes: Sequence[Shape], ranks: int) -> None:
    once = 5 * sum(map(_cost, shapes))
    total = sum(count for rank in trace.roles for _, count in matmuls_of(trace, rank))
    message = f"The ranks make {total / once:.1f} times the multiplications of a single device."
    expect(total < 2.5 * once, message)
    busiest = max(sum(count for _, count in matmuls_of(trace, rank)) for rank in trace.roles)
    expect(
        busiest <= 1.2 * total / ranks,
        f"One of {ranks} ranks makes {busiest / max(1, total):.0%} of the multiplications, and "
        "equal shares are possible. Are the owners chosen by the full matrices' costs?",
    )
    chain = longest_chain(trace)
    expect(
        chain <= 1.2 * busiest,
        f"The owners take turns: the step lasts {chain / max(1, busiest):.1f} times as long as the "
        "busiest one computes.",
    )


def _expect_few_bytes(trace: Trace, budget: float) -> None:
    sent = sum(trace.bytes_sent)
    expect(sent <= budget + 64, f"The ranks send {sent:,} bytes, and {budget:,.0f} are enough.")


def _shapes(trial: Trial) -> list[Shape]:
    """Return shapes that three ranks can share evenly, but not round-robin."""
    short = trial.vary(12, 12, 18)
    wide, tall = (short, 35 * short // 2), (4 * short, short)  # one costs as much as four
    return 2 * [wide, tall, tall]


muon = Check(name="OwnedMuon", lesson=LESSON, forbid=TORCH_MUON)
RATE, DECAY, MOMENTUM = 0.05, 0.5, 0.8


def _optimize(answer: Answer, group: Any, weights: list[Tensor], steps: list[list[Tensor]]) -> Any:
    params = [nn.Parameter(weight.clone()) for weight in weights]
    before = live_bytes()
    optimizer = answer(iter(params), RATE, DECAY, MOMENTUM, group)
    for number, grads in enumerate(steps):
        for param, grad in zip(params, grads):
            param.grad = grad.clone()
        with span(f"step {number}"), MarkMatmuls():
            optimizer.step()
        for param in params:
            param.grad = None
    return params, live_bytes() - before


class _Optimized(NamedTuple):
    run: Run
    weights: list[Tensor]
    grads: list[Tensor]  # for each matrix, (step, rank, rows, columns)


def _optimized(trial: Trial, group: RankGroup) -> _Optimized:
    trial.rewind()
    weights = [0.3 * trial.randn(*shape) for shape in _shapes(trial)]
    grads = [trial.randn(3, group.size, *shape) for shape in _shapes(trial)]
    own = [[[g[step, index] for g in grads] for step in range(3)] for index in range(group.size)]
    travels = sum(weight.nbytes for weight in weights)
    by_rank = Own(own, group.members)
    run = trial.launch_group(_optimize, weights, by_rank, group=group, travels=travels)
    return _Optimized(run, weights, grads)


def _by_torch(weight: Tensor, grads: Tensor, **changes: Any) -> Tensor:
    param = nn.Parameter(weight.clone())
    settings = {"weight_decay": DECAY, "momentum": MOMENTUM, **changes}
    optimizer = torch.optim.Muon([param], RATE, adjust_lr_fn="match_rms_adamw", **settings)
    for param.grad in grads:
        optimizer.step()
    return param.detach()


def _known_mistakes(weight: Tensor, grads: Tensor, index: int) -> dict[str, Tensor]:
    mean, by_rank = grads.mean(1), [_by_torch(weight, own) for own in grads.unbind(1)]
    plain = _by_torch(weight, mean, nesterov=False)
    return {
        "It has not changed. The owner's result must reach every rank.": weight,
        "That uses only one rank's own gradient.": by_rank[index],
        "That orthogonalizes before the gradients are averaged.": torch.stack(by_rank).mean(0),
        "That orthogonalizes the momentum, and does not look ahead (Nesterov).": plain,
        "That has no momentum.": _by_torch(weight, mean, momentum=0.0),
        "That has no weight decay.": _by_torch(weight, mean, weight_decay=0.0),
    }


@muon.criterion("three steps of torch.optim.Muon", points=3)
def matches_torch(trial: Trial) -> None:
    for group in GROUPS:
        run, weights, grads = _optimized(trial, group)
        for number, weight in enumerate(weights):
            expected = _by_torch(weight, grads[number].mean(1))
            allowed = 0.08 * (expected - weight).norm()  # bf16's rounding came to 3% at most
            for index, rank in enumerate(group.members):
                got = run.results[rank][0][number]
                where = f"{group}: rank {rank}'s matrix of {tuple(weight.shape)}"
                if not (got - expected).norm() <= allowed:
                    known = _known_mistakes(weight, grads[number], index)
                    why = [text for text in known if (got - known[text]).norm() <= allowed]
                    error = (got - expected).norm() / (expected - weight).norm()
                    text = f"{where} is off by {error:.0%} of the distance that it should move."
                    raise Failure("\n".join([text, *why[:1]]))
                first = run.results[group.members[0]][0][number]
                expect(got.equal(first), f"{where} is not equal to rank {group.members[0]}'s.")


@muon.criterion("the owners share the work, at the same time", points=2, after=matches_torch)
def shares_the_work(trial: Trial) -> None:
    _expect_shared_work(_optimized(trial, THREE).run.trace.within("step 1"), _shapes(trial), 3)


@muon.criterion("a rank keeps only its share of the momentum", points=1, after=matches_torch)
def shares_the_state(trial: Trial) -> None:
    run, weights, _ = _optimized(trial, THREE)
    copies = max(held for _, held in run.results) / sum(weight.nbytes for weight in weights)
    expect_memory(
        copies < 0.6, f"Between steps, one of 3 ranks keeps {copies:.0%} of the matrices' bytes."
    )


@muon.criterion("the bytes of one all-reduce", points=1, after=matches_torch)
def sends_little(trial: Trial) -> None:
    run, weights, _ = _optimized(trial, THREE)
    _expect_few_bytes(run.trace.within("step 1"), 2 * (3 - 1) * sum(w.nbytes for w in weights))


muon.safe_on_nccl(points=1, after=shares_the_work)

sharded = Check(name="orthogonalize_shards", lesson=LESSON, forbid=TORCH_MUON)


def _orthogonalize(answer: Answer, group: Any, shards: list[Tensor]) -> Any:
    with MarkMatmuls():
        return answer(list(shards), group), shards


def _run_sharded(trial: Trial, group: RankGroup) -> tuple[Run, list[Tensor]]:
    trial.rewind()
    fulls = [draw(trial, *shape) for shape in _shapes(trial)]
    own = Own(list(zip(*(full.chunk(group.size) for full in fulls))), group.members)
    travels = sum(full.nbytes for full in fulls) // 2
    return trial.launch_group(_orthogonalize, own, group=group, travels=travels), fulls


@sharded.criterion("each rank's rows of the full result", points=2)
def orthogonalizes(trial: Trial) -> None:
    for group in GROUPS:
        run, fulls = _run_sharded(trial, group)
        for index, rank in enumerate(group.members):
            got, after = run.results[rank]
            is_list = is_sequence(got, len(fulls))
            expect(is_list, f"{group}: return a list of {len(fulls)}, not {repr(got)[:60]}.")
            for full, result, shard_after in zip(fulls, got, after):
                shard, where = full.chunk(group.size)[index], f"{group}, {tuple(full.shape)}"
                expect(shard.equal(shard_after), f"{where}: the caller's shard was changed.")
                hint = diagnose({"That orthogonalizes the shard alone.": _orthogonal(shard)})
                expected = _orthogonal(full).chunk(group.size)[index]
                expect_close(result, expected, f"{where}: rank {rank}'s result", hint, 1e-3, 1e-3)


@sharded.criterion("the owners share the work, at the same time", points=2, after=orthogonalizes)
def owners_overlap(trial: Trial) -> None:
    _expect_shared_work(_run_sharded(trial, THREE)[0].trace, _shapes(trial), 3)


@sharded.criterion("each shard goes to one rank", points=2, after=orthogonalizes)
def few_bytes(trial: Trial) -> None:
    run, fulls = _run_sharded(trial, THREE)
    _expect_few_bytes(run.trace, 2 * (3 - 1) / 3 * sum(full.nbytes for full in fulls))


sharded.safe_on_nccl(points=1, after=few_bytes)

diloco = Check(name="DiLoCo", lesson=LESSON)
_CARRIED_OVER = (
    "Do you keep the starting weights and the momentum, in memory that `params` do not share?"
)
SIZES = [(3, 4), (5,), (2, 2, 2)]


def _outer_steps(
    answer: Answer, group: Any, start: Tensor, moves: Tensor, settings: Any
) -> list[Any]:
    """Run the outer steps. `moves` has this island's flat change in weights before each one."""
    counts = [torch.Size(size).numel() for size in SIZES]
    params = [nn.Parameter(p.view(size).clone()) for p, size in zip(start.split(counts), SIZES)]
    outer, found = answer(iter(params), *settings, group), []
    for number, move in enumerate(moves):
        for param, part in zip(params, move.split(counts)):
            param.detach().add_(part.view_as(param))
        with span(f"outer step {number}"):
            outer.outer_step()
        found.append(torch.cat([param.detach().flatten() for param in params]))
    return found


def _by_sgd(start: Tensor, moves: Tensor, lr: float, momentum: float, **changes: Any) -> Tensor:
    param, path = nn.Parameter(start.clone()), []
    settings = {"momentum": momentum, "nesterov": momentum > 0, **changes}
    optimizer = torch.optim.SGD([param], lr, **settings)
    for param.grad in -moves:
        optimizer.step()
        path.append(param.detach().clone())
    return torch.stack(path)


def _run_outer_steps(trial: Trial, group: RankGroup, settings: Any) -> tuple[Run, Tensor, Tensor]:
    trial.rewind()
    start, moves = draw(trial, 25), draw(trial, group.size, 3, 25)
    own = Own(moves, group.members)
    run = trial.launch_group(_outer_steps, start, own, settings, group=group, travels=200)
    return run, start, moves


@diloco.criterion("three outer steps", points=3)
def outer_steps(trial: Trial) -> None:
    for group, settings in (THREE, (0.7, 0.9)), (SUBGROUP, (0.4, 0.5)), (THREE, (1.0, 0.0)):
        run, start, moves = _run_outer_steps(trial, group, settings)
        mean, lr = moves.mean(0), settings[0]
        for index, rank in enumerate(group.members):
            own, plain = moves[index], _by_sgd(start, mean, *settings, nesterov=False)
            summed, unchanged = _by_sgd(start, moves.sum(0), *settings), start + own.cumsum(0)
            mistakes = {
                "Those are this island's weights from before the outer step.": unchanged,
                "That uses only this island's change.": _by_sgd(start, own, *settings),
                "That sums the islands' changes. Average them.": summed,
                "The update has the wrong sign.": _by_sgd(start, -mean, *settings),
                "That momentum does not look ahead.": plain,
                "That has no momentum.": _by_sgd(start, mean, lr, 0.0),
                "That only averages the weights.": _by_sgd(start, mean, 1.0, 0.0),
            }
            for number, expected in enumerate(_by_sgd(start, mean, *settings)):
                later = _CARRIED_OVER * (number > 0)
                hint = diagnose({why: path[number] for why, path in mistakes.items()}, later)
                what = f"{group}, after outer step {number + 1}: rank {rank}'s weights"
                expect_close(run.results[rank][number], expected, what, hint)


@diloco.criterion("one call, with the bytes of one all-reduce", points=2, after=outer_steps)
def one_all_reduce(trial: Trial) -> None:
    run, start, _ = _run_outer_steps(trial, THREE, (0.7, 0.9))
    trace = run.trace.within("outer step 1")
    expect(len(trace.calls[0]) == 1, f"An outer step makes {len(trace.calls[0])} calls.")
    _expect_few_bytes(trace, 2 * (3 - 1) * start.nbytes)
