"""Lesson 12: ring attention, over a sequence that is sharded across ranks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardgrade.criteria import Check
from shardgrade.exercises.common import MESSAGES, Answer, Mistakes, diagnose, is_sequence
from shardgrade.exercises.matmuls import MarkMatmuls, matmuls_of
from shardgrade.exercises.sharded import RankCase, RankResult, ShardedCheck, differentiate, draw
from shardgrade.expect import expect, expect_close, expect_memory
from shardgrade.trial import RankGroup, Trial

LESSON = "12_context_parallel"
FORBIDDEN = ["torch.distributed.tensor.experimental"]


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    scores = (q @ k.mT * q.size(-1) ** -0.5).masked_fill(~visible, -torch.inf)
    return scores.softmax(-1).nan_to_num(0) @ v, scores.logsumexp(-1)


merging = Check(name="merge", lesson=LESSON)


def _merge(answer: Answer, args: list[Tensor]) -> tuple[Any, bool]:
    copies = [arg.clone() for arg in args]
    return answer(*copies), all(map(torch.equal, args, copies))


def _expect_merged(trial: Trial, sharpness: float, visible: Tensor, shift: float = 0) -> None:
    q, k, v = draw(trial, 3, 2, 3, 8, trial.vary(4, 5, 6))
    q, first = sharpness * q, torch.arange(8) < 3

    def attend(keys: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = _attend(q, k, v, keys)
        return out, lse + shift  # as if `shift` had been added to every score

    parts = [*attend(visible & first), *attend(visible & ~first)]
    got, untouched = trial.launch(_merge, parts, ranks=1).results[0]
    expect(is_sequence(got, 2), "Return the pair (out, lse).")
    expect(untouched, "An input was changed. Make new tensors.")
    larger = "That is the larger LSE. Add the two denominators, with logaddexp."
    unweighted = "Weight each output by its share of the two denominators, which are exp(lse)."
    total = parts[0] + parts[2]
    mistakes: Mistakes = {larger: parts[1].maximum(parts[3]), unweighted: [total, total / 2]}

    def hint(expected: Tensor, value: Tensor) -> str:
        if sharpness > 1 or shift:
            if not value.isfinite().all() or ((value == 0) & (expected != 0)).any():
                return "An exponential overflowed or became zero. Exponentiate only differences."
        elif not visible.all() and value.isnan().any():
            return "A fully masked query gives -inf - (-inf), which is NaN."
        return diagnose(mistakes, rtol=1e-4)(value)

    for name, value, expected in zip(("out", "lse"), got, attend(visible)):
        expect_close(value, expected, name, partial(hint, expected))


@merging.criterion("merges two sets of keys", points=2)
def merges(trial: Trial) -> None:
    _expect_merged(trial, 1, torch.ones(8, 8, dtype=torch.bool))


@merging.criterion("scores in the thousands", points=1, after=merges)
def large_scores(trial: Trial) -> None:
    _expect_merged(trial, 3000, torch.ones(8, 8, dtype=torch.bool))
    _expect_merged(trial, 1, torch.ones(8, 8, dtype=torch.bool), shift=-3000)


@merging.criterion("queries that see no key of one set, or of either", points=1, after=merges)
def masked(trial: Trial) -> None:
    visible = torch.ones(8, 8, dtype=torch.bool).tril(-1)
    visible[-1, :3] = False
    _expect_merged(trial, 1, visible)


def _ring_problems(trial: Trial, p: int) -> Iterator[tuple[str, Tensor, Tensor, Tensor, Tensor]]:
    """Yield (layout, each rank's positions, each position's rank, q/k/v/grad, causal mask)."""
    length = p * trial.vary(4, 3, 5)
    causal = torch.ones(length, length, dtype=torch.bool).tril()
    for layout, is_shuffled in ("consecutive shards", False), ("shuffled shards", True):
        tensors, order = draw(trial, 4, 2, 2, length, 32), torch.arange(length)
        if is_shuffled:
            order = torch.randperm(length, generator=trial.generator)
        yield layout, order.view(p, -1), order.argsort() // (length // p), tensors, causal


def _tokens(own: Tensor, **tensors: Tensor) -> dict[str, Tensor]:
    return {name: tensor[:, :, own] for name, tensor in tensors.items()}


def _mislabeled(positions: Tensor, own: Tensor, labels: Tensor) -> Tensor:
    """Return the mask for the queries at `own`, if the keys' `positions` are read as `labels`."""
    return labels.flatten()[positions.flatten().argsort()] <= own[:, None]


def _forward_cases(trial: Trial, p: int) -> Iterator[RankCase]:
    wrong_positions = "Whose KV shard do you hold in each round, and which positions does it have?"
    for layout, positions, owner, (q, k, v, _), causal in _ring_problems(trial, p):
        out, lse = _attend(q, k, v, causal)
        alone, _ = _attend(q, k, v, causal & (owner[:, None] == owner[None, :]))
        for rank, own in enumerate(positions):
            args = _tokens(own, q=q, k=k, v=v) | {"positions": positions}
            wrong = {"That is attention to this rank's own keys only.": [alone[:, :, own]]}
            the_other_way = positions[(2 * rank - torch.arange(p)) % p]
            masks = [_mislabeled(positions, own, at) for at in (the_other_way, own.expand(p, -1))]
            wrong[wrong_positions] = [_attend(args["q"], k, v, mask)[0] for mask in masks]
            outputs, budget = _tokens(own, out=out, lse=lse), (p - 1) * 2 * args["k"].nbytes
            yield RankCase(layout, args, outputs, max_bytes=budget, mistakes={"out": wrong})


def _backward_cases(trial: Trial, p: int) -> Iterator[RankCase]:
    one_hop_short = "That is the next rank's gradient. Pass it on once more, to its owner."
    never_sent = "That counts only this rank's queries. The other ranks' partial sums are lost."
    overwritten = "That is only the last round's gradient. Each round must add to the sums."
    for layout, positions, owner, (q, k, v, grad), causal in _ring_problems(trial, p):
        attention = partial(F.scaled_dot_product_attention, attn_mask=causal)
        inputs, (out, lse) = {"query": q, "key": k, "value": v}, _attend(q, k, v, causal)
        dq, dk, dv = differentiate(attention, inputs, grad)[1].values()
        for rank, own in enumerate(positions):
            args = _tokens(own, grad=grad, q=q, k=k, v=v, out=out, lse=lse)
            args["positions"] = positions
            stayed, last = (
                differentiate(attention, inputs, grad * (owner == r)[:, None])[1]["key"][:, :, own]
                for r in (rank, (rank - 1) % p)
            )
            neighbour = dk[:, :, positions[(rank + 1) % p]]
            known = {"dk": {one_hop_short: neighbour, never_sent: stayed, overwritten: last}}
            outputs, budget = _tokens(own, dq=dq, dk=dk, dv=dv), (2 * p - 1) * 2 * args["k"].nbytes
            yield RankCase(layout, args, outputs, max_bytes=budget, mistakes=known)


def _marking_matmuls(answer: Answer, args: dict[str, Any], group: Any) -> Any:
    with MarkMatmuls():
        return answer(*args.values(), group)


def _flat_memory(check: ShardedCheck) -> None:
    def test(trial: Trial) -> None:
        peaks = []
        for ranks in (4, 6):
            for result in check.results(trial, [RankGroup(ranks=ranks)]):
                result.expect_outputs("It is right on 2 and 3 ranks, but not on more.")
            (case,) = (s for s in result.run.trace.spans[result.rank] if s.name == result.span)
            kv_shard = 2 * result.case.args["k"].nbytes
            peaks.append((case.peak_memory - case.memory_before) / kv_shard)
        expect_memory(
            peaks[1] < peaks[0] + 0.5,
            f"With the same shard, the peak is {peaks[0]:.1f} KV shards on 4 ranks and "
            f"{peaks[1]:.1f} on 6.\nDo you keep the KV shards, or their results, after their "
            "round?",
        )

    check.criterion("memory does not grow with the ring", points=2, after=check.correct)(test)


def _one_hop_too_many(result: RankResult) -> str:
    blocks = result.trace.bytes_sent[result.rank] / (2 * result.case.args["k"].nbytes)
    return "The last KV shard need not be passed on." if blocks == result.ranks else ""


forward = ShardedCheck(
    name="ring_forward",
    lesson=LESSON,
    forbid=FORBIDDEN,
    calls=MESSAGES,
    cases=_forward_cases,
    adapt=_marking_matmuls,
)
forward.values("out and lse", points=3)
forward.subgroups(points=1)
forward.bytes_sent(points=1, advice="The limit is p - 1 KV shards.", cause=_one_hop_too_many)
_flat_memory(forward)


@forward.criterion("messages travel during attention", points=1, after=forward.correct)
def overlaps(trial: Trial) -> None:
    for result in forward.results(trial):
        positions = result.case.args["positions"]
        if positions.amin(1).max() > positions[result.rank].max():
            continue  # some block is all in this rank's future, and an answer may skip it
        matmuls = [start for start, _ in matmuls_of(result.trace, result.rank)]
        for call in result.calls("recv"):
            expect(
                any(call.start <= time <= call.end for time in matmuls),
                f"{result.where}: nothing was computed between posting a receive and waiting for "
                "it. Call pass_on, then attend, and only then wait.",
            )


forward.safe_on_nccl(points=1, after=forward.correct)

backward = ShardedCheck(
    name="ring_backward", lesson=LESSON, forbid=FORBIDDEN, calls=MESSAGES, cases=_backward_cases
)
backward.values("dq, dk and dv", points=3)
backward.subgroups(points=1)
backward.bytes_sent(
    points=1, advice="Pass the KV shards on p - 1 times, and the running sums at most p times."
)
_flat_memory(backward)
backward.safe_on_nccl(points=1, after=backward.correct)


balanced = Check(name="balanced_positions", lesson=LESSON)


def _layouts(trial: Trial) -> list[tuple[str, Tensor]]:
    cases = [(2 * ranks * trial.vary(3, 5, 7), ranks) for ranks in (2, 3, 4, 8, 1)]
    found = []
    for (length, ranks), got in zip(cases, trial.call(cases)):
        case, shape = f"{length} tokens on {ranks} ranks", (ranks, length // ranks)
        is_table = isinstance(got, Tensor) and got.shape == shape and not got.is_floating_point()
        expect(is_table, f"{case}: return an integer tensor of shape {shape}.")
        missing = sorted(set(range(length)) - set(got.flatten().tolist()))
        expect(not missing, f"{case}: no rank holds the positions {missing[:8]}.")
        found.append((case, got))
    return found


@balanced.criterion("every rank has the same work", points=2)
def same_work(trial: Trial) -> None:
    for case, positions in _layouts(trial):
        work = (positions + 1).sum(1).tolist()
        expect(len(set(work)) == 1, f"{case}: the ranks compute {work} scores, not equal numbers.")


@balanced.criterion("at most two chunks per rank", points=1, after=same_work)
def two_runs(trial: Trial) -> None:
    for case, positions in _layouts(trial):
        runs = int((positions.diff() != 1).sum(1).max()) + 1
        expect(runs <= 2, f"{case}: a rank has {runs} chunks of consecutive, increasing positions.")


share = Check(name="loss_share", lesson=LESSON)


def _share(answer: Answer, tables: Tensor, text: Tensor, shards: Tensor) -> list[Any]:
    def one(own: Tensor) -> tuple[Any, list[Any]]:
        calls = []

        def model(tokens: Tensor, positions: Tensor | None = None) -> Tensor:
            positions = torch.arange(tokens.size(1)) if positions is None else positions
            calls.append((tokens, positions))
            return (tables[0][tokens] + tables[1][positions]).requires_grad_()

        loss = answer(model, text, own)
        return (loss, getattr(loss, "requires_grad", False)), calls

    return [one(own) for own in shards]


def _shares(trial: Trial, test: Callable[..., None]) -> None:
    length = trial.vary(12, 18, 24)
    tables = draw(trial, 2, 30, 30)
    text = torch.randint(30, (2, length + 1), generator=trial.generator)
    shards = torch.randperm(length, generator=trial.generator).view(3, -1).sort().values
    found = trial.launch(_share, tables, text, shards, ranks=1).results[0]
    for own, (loss, calls) in zip(shards, found):
        case = f"own = {own.tolist()}"
        expect(len(calls) == 1, f"{case}: the model was called {len(calls)} times, not once.")
        test(case, own, text, tables[0][text[:, own]] + tables[1][own], loss, *calls[0])


@share.criterion("the model sees this rank's tokens, at their true positions", points=2)
def sees(trial: Trial) -> None:
    def test(case: str, own: Tensor, text: Tensor, *found: Any) -> None:
        *_, tokens, positions = found
        advice = "Every one of this rank's positions is an input. "
        hint = diagnose({f"{advice}Make the targets first, and then shard.": text[:, own[:-1]]})
        expect_close(tokens, text[:, own], f"{case}: the model's tokens", hint)
        hint = diagnose({"A shard does not start at position 0.": torch.arange(len(own))})
        expect_close(positions, own, f"{case}: the model's positions", hint)

    _shares(trial, test)


@share.criterion("the shares add up to the mean loss", points=2, after=sees)
def adds_up(trial: Trial) -> None:
    next_token = "A token's target is the next token of the text, even if another rank holds it."
    divisor = "Divide this rank's sum by the number of targets on all ranks."

    def test(case: str, own: Tensor, text: Tensor, logits: Tensor, found: Any, *_: Any) -> None:
        (loss, differentiable), count = found, text[:, 1:].numel()

        def total(targets: Tensor) -> Tensor:
            return F.cross_entropy(logits.mT, targets, reduction="sum")

        right, mine = total(text[:, own + 1]), text[:, own]
        mistakes = {
            next_token: [total(targets) / count for targets in (mine, mine.roll(-1, 1))],
            divisor: [right / n for n in range(1, 2 * text.numel())],
        }
        expect_close(loss, right / count, f"{case}: the share", diagnose(mistakes, rtol=1e-4))
        expect(
            differentiable,
            f"{case}: the share has the right value, but backward cannot start from it. Return a "
            "tensor that is not detached.",
        )

    _shares(trial, test)
