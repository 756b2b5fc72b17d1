"""Lesson 16: sharding Llama: KV heads, gated MLPs, RoPE, and packed documents."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardgrade.criteria import Check
from shardgrade.exercises.common import ONE, Answer, diagnose, is_sequence
from shardgrade.exercises.sharded import (
    TORCH_TENSOR_PARALLEL,
    RankCase,
    RankResult,
    ShardedCheck,
    differentiate,
    draw,
)
from shardgrade.expect import Failure, expect, expect_close
from shardgrade.trial import Own, RankGroup, Trial
from shardlab.model import IGNORE
from shardlab.parallel.ring import zigzag
from shardlab.trace import Trace, span

LESSON = "16_llama"

key_heads = Check(name="KeyHeads", lesson=LESSON, forbid=TORCH_TENSOR_PARALLEL)


def _train_keys(answer: Answer, cases: list[tuple[Tensor, int, Tensor, Tensor]]) -> list[Any]:
    """For each case, run two microbatches and then `finish`."""
    found = []
    for number, (full, head_dim, inputs, grad_outputs) in enumerate(cases):
        layer = answer(full, head_dim)
        weight = getattr(layer, "weight", None)
        if not isinstance(weight, torch.nn.Parameter):
            found.append({"weight": weight, "is_parameter": False})
            continue
        groups = dist.get_pg_count()
        if weight.shape == (grad_outputs.size(-1), inputs.size(-1)):
            for x, grad_output in zip(inputs, grad_outputs):
                layer(x).backward(grad_output)
            with span(f"finish {number}"):
                layer.finish()
        kept = weight.untyped_storage().nbytes()
        found.append({"weight": weight, "is_parameter": True, "grad": weight.grad, "kept": kept})
        found[-1]["made_a_group"] = dist.get_pg_count() > groups
    return found


class _KVCase(NamedTuple):
    where: str
    rank: int
    holders: list[int]  # the ranks with the same rows
    shards: tuple[Tensor, ...]  # the distinct shards
    shard: Tensor
    partial_sums: Tensor  # each rank's own gradient
    found: dict[str, Any]
    trace: Trace
    span: str


def _key_cases(trial: Trial, travels: int = 0) -> Iterator[_KVCase]:
    for ranks, counts in (2, (6, 2, 1)), (6, (2, 3)):
        trial.rewind()
        head_dim, width, cases = trial.vary(4, 2, 6), 5, []
        for heads in counts:
            full = draw(trial, heads * head_dim, width)
            rows = len(full) // min(ranks, heads)
            cases.append((full, draw(trial, 2, 3, width), draw(trial, ranks, 2, 3, rows)))
        own = Own([[(w, head_dim, x, dy[rank]) for w, x, dy in cases] for rank in range(ranks)])
        run = trial.launch(_train_keys, own, ranks=ranks, case=f"{ranks} ranks", travels=travels)
        for number, (heads, (full, x, grad_outputs)) in enumerate(zip(counts, cases)):
            shards, copies = full.chunk(min(ranks, heads)), max(1, ranks // heads)
            partial_sums = grad_outputs.flatten(1, 2).mT @ x.flatten(0, 1)
            for rank, found in enumerate(run.results):
                where = f"{heads} KV head{'s' * (heads > 1)} on {ranks} ranks, rank {rank}"
                holders = [other for other in range(ranks) if other // copies == rank // copies]
                known = holders, shards, shards[rank // copies], partial_sums
                yield _KVCase(where, rank, *known, found[number], run.trace, f"finish {number}")


@key_heads.criterion("each rank has the rows of its query heads", points=2)
def has_its_rows(trial: Trial) -> None:
    for case in _key_cases(trial):
        expect(case.found["is_parameter"], f"{case.where}: `self.weight` is not an nn.Parameter.")
        round_robin = (
            "The KV heads alternate between the ranks, but consecutive query heads share a KV head."
        )
        hint = diagnose({round_robin: case.shards[case.rank % len(case.shards)]})
        expect_close(case.found["weight"], case.shard, f"{case.where}: the weight", hint)
        message = f"{case.where}: the weight is a view, which keeps the full matrix in memory."
        expect(case.found["kept"] == case.shard.nbytes, message)


@key_heads.criterion("gradients, after two microbatches", points=3, after=has_its_rows)
def has_the_gradient(trial: Trial) -> None:
    for case in _key_cases(trial, travels=40):  # the smallest head's gradient, in float32
        total = case.partial_sums[case.holders].sum(0)
        own, mean = case.partial_sums[case.rank], total / len(case.holders)
        mistakes = {
            "That is only this rank's partial sum. Add those of the other replicas.": own,
            "That is the mean of the replicas' gradients. Add them instead.": mean,
            "That adds the gradients of different heads.": case.partial_sums.sum(0),
        }
        what = f"{case.where}: the gradient"
        expect_close(case.found["grad"], total, what, diagnose(mistakes))


@key_heads.criterion(
    "only replicas communicate, in groups made by the constructor", points=1, after=has_the_gradient
)
def only_copies_talk(trial: Trial) -> None:
    for case in _key_cases(trial):
        trace, copies = case.trace.within(case.span), len(case.holders)
        message = f"{case.where}: `finish` makes a group, and would do so in every step."
        expect(not case.found["made_a_group"], message)
        sent = sum(trace.bytes_sent[rank] for rank in case.holders)
        budget = 2 * (copies - 1) * case.shard.nbytes
        expect(
            sent <= budget + 8 * copies,  # the ring formula rounds
            f"{case.where}: the ranks with this head sent {sent:,} bytes, and an all-reduce among "
            f"them sends {budget:,}.",
        )


key_heads.safe_on_nccl(points=1, after=has_the_gradient)


def _recut_cases(trial: Trial, p: int) -> Iterator[RankCase]:
    n = trial.vary(3, 2, 4)
    stacked = draw(trial, 2 * p * n, 5)
    blocks = stacked.split(n)
    for rank, shard in enumerate(stacked.chunk(p)):
        gate, up = blocks[rank], blocks[p + rank]
        known = {
            "That is the input, unchanged.": shard,
            "The chunks are right, but the gate must come first.": torch.cat([up, gate]),
        }
        outputs, mistakes = {"the result": torch.cat([gate, up])}, {"the result": known}
        part = RankCase(f"n = {n}", {"piece": shard}, outputs, None, {}, shard.nbytes, mistakes)
        part.explain = partial(_name_blocks, blocks)
        yield part


def _name_blocks(blocks: tuple[Tensor, ...], got: Tensor) -> str:
    p = len(blocks) // 2
    names = [f"chunk {j} ({'up' if j >= p else 'gate'})" for j in range(2 * p)]
    held = [
        name
        for half in got.chunk(2)
        for name, block in zip(names, blocks)
        if block.equal(half.double())
    ]
    return f"It has {held[0]}, and {held[1]}." if len(held) == 2 else ""


recut = ShardedCheck(
    name="recut_gate_up", lesson=LESSON, forbid=TORCH_TENSOR_PARALLEL, cases=_recut_cases
)
recut.values(
    "on 2, 3, 4 and 5 ranks", points=2, groups=[RankGroup(ranks=ranks) for ranks in range(2, 6)]
)
recut.subgroups(points=1)
recut.bytes_sent(points=3, advice="Each chunk has one receiver.")
recut.safe_on_nccl(points=1, after=recut.correct)


def _documents(trial: Trial, rows: int, length: int) -> Tensor:
    """Return document IDs: three or four per sequence, which increase by uneven steps."""
    steps = torch.zeros(rows, length, dtype=torch.int64)
    for number, row in enumerate(steps):
        for start in 0, *trial.rng.sample(range(2, length - 1), 2 + number % 2):
            row[start] = trial.rng.randint(1, 3)
    return steps.cumsum(1)


def _positions(documents: Tensor) -> Tensor:
    return (documents[:, :, None] == documents[:, None, :]).tril(-1).sum(-1)


def _rotate(x: Tensor, positions: Tensor, base: float, pairs: str = "halves") -> Tensor:
    """Apply RoPE in float64, with complex numbers."""
    x, d = x.double(), x.size(-1)
    inv_freq = base ** (-torch.arange(0, d, 2.0).double() / d)
    angles = positions.reshape(-1, 1, x.size(2), 1) * inv_freq
    u, w = x.chunk(2, -1) if pairs == "halves" else (x[..., ::2], x[..., 1::2])
    rotated = torch.complex(u, w) * (1j * angles).exp()
    if pairs == "halves":
        return torch.cat([rotated.real, rotated.imag], -1)
    return torch.view_as_real(rotated).flatten(-2)


def _rope_cases(trial: Trial, p: int, is_packed: bool = False) -> Iterator[RankCase]:
    length, base = trial.vary(18, 24, 30), trial.vary(100.0, 50.0, 1000.0)
    documents = _documents(trial, 2, length) if is_packed else torch.zeros(2, length).long()
    for rank, own in enumerate(zigzag(length, 3)):
        x, grad_output = draw(trial, 2, 2, 3, len(own), 8)
        positions = _positions(documents)[:, own]
        rotate = partial(_rotate, positions=positions, base=base)
        out, grads = differentiate(rotate, {"x": x}, grad_output)
        in_shard = documents[:, own]
        starts_in_shard = own[torch.searchsorted(in_shard, in_shard)]
        local = _positions(in_shard)
        wrong_positions = {
            "The tokens are counted from 0, as if they were consecutive.": torch.arange(len(own)),
            "The positions do not start again with each document.": own,
            "Those are positions within the shard, which has only parts of documents.": local,
            "A document is taken to begin at its first token in this shard.": own - starts_in_shard,
            "Every sequence uses the first sequence's positions.": positions[0],
            "The rotation is in the wrong direction.": -positions,
        }
        known = {why: _rotate(x, wrong, base) for why, wrong in wrong_positions.items()}
        adjacent = rotate(x, pairs="neighbours")
        known["That pairs neighboring elements. Pair element i with i + d/2."] = adjacent
        known["That is for a base of 10,000, and not `base`."] = _rotate(x, positions, 10_000)
        args = {"x": x, "documents": documents, "own": own, "base": base}
        case, mistakes = f"zigzag shard {rank} of 3", {"the result": known}
        yield RankCase(case, args, {"the result": out}, grad_output, grads, 0, mistakes)


def _without_group(answer: Answer, args: dict[str, Any], group: Any) -> Any:
    return answer(*args.values())


SHARDLAB_ROPE = ["shardlab.model.gpt.Rotary", "shardlab.model.documents"]
rope = ShardedCheck(
    name="rope_shard",
    lesson=LESSON,
    forbid=SHARDLAB_ROPE,
    calls=(),
    cases=_rope_cases,
    adapt=_without_group,
)


def _expect_rope(trial: Trial, is_packed: bool) -> None:
    check = replace(rope, cases=partial(_rope_cases, is_packed=is_packed))
    for result in check.results(trial, [ONE]):
        result.where = result.case.name
        result.expect_outputs()
        result.expect_gradients()


@rope.criterion("one document per sequence", points=2)
def turns(trial: Trial) -> None:
    _expect_rope(trial, is_packed=False)


@rope.criterion("packed documents", points=2, after=turns)
def restarts(trial: Trial) -> None:
    _expect_rope(trial, is_packed=True)


@rope.criterion("bf16, far into a document", points=1, after=turns)
def keeps_angles_wide(trial: Trial) -> None:
    length = trial.vary(1500, 1200, 1800)
    x, own = trial.randn(1, 2, 8, 16).bfloat16(), torch.arange(length - 8, length)
    (got,) = trial.call([(x, torch.zeros(1, length).long(), own, 10_000.0)])
    hint = "Were the positions, the frequencies or the angles rounded to bf16?"
    expect_close(got, _rotate(x, own, 10_000.0), "the result", hint, rtol=0.02, atol=0.05)
    expect(got.dtype == x.dtype, f"The result is {got.dtype}, and x is {x.dtype}.")


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, round_robin: bool = False) -> Tensor:
    """Grouped-query attention. With `round_robin`, it assigns the KV heads wrongly."""
    heads, keys = torch.arange(q.size(1)), k.size(1)
    used = heads % keys if round_robin else heads * keys // len(heads)
    return F.scaled_dot_product_attention(q, k[:, used], v[:, used], visible[:, None])


def _attention_cases(trial: Trial, p: int) -> Iterator[RankCase]:
    length = 2 * p * trial.vary(3, 4, 5)
    shuffled = torch.randperm(length, generator=trial.generator).view(p, -1)
    yield from _attention_case(trial, "zigzag shards", zigzag(length, p), keys=2)
    yield from _attention_case(trial, "shuffled indices", shuffled, keys=1)


def _attention_case(trial: Trial, name: str, places: Tensor, keys: int) -> Iterator[RankCase]:
    p, length = len(places), places.numel()
    full = {n: draw(trial, 2, h, length, 4) for n, h in (("q", 6), ("k", keys), ("v", keys))}
    documents, grad_output = _documents(trial, 2, length), draw(trial, 2, 6, length, 4)
    same, order = documents[:, :, None] == documents[:, None, :], places.flatten().argsort()
    out, grads = differentiate(partial(_attend, visible=same.tril()), full, grad_output)
    masks = {
        "Queries see earlier documents too.": torch.ones_like(same).tril(),
        "Queries see later tokens of their document.": same,
        "Every sequence uses the first sequence's mask.": same.tril()[:1],
        "The mask assumes that the gathered keys are in sequence order.": same.tril()[..., order],
    }
    wrong = {why: _attend(full["q"], full["k"], full["v"], mask) for why, mask in masks.items()}
    round_robin = _attend(**full, visible=same.tril(), round_robin=True)
    wrong["Query heads have the wrong KV heads: consecutive ones share one."] = round_robin
    budget = 2 * 2 * (p - 1) * full["k"].nbytes / p
    for own in places:
        args: dict[str, Any] = {n: tensor[:, :, own] for n, tensor in full.items()}
        args |= {"documents": documents, "places": places}
        known = {"the output": {why: value[:, :, own] for why, value in wrong.items()}}
        own_grads = {n: grad[:, :, own] for n, grad in grads.items()}
        outputs = {"the output": out[:, :, own]}
        yield RankCase(name, args, outputs, grad_output[:, :, own], own_grads, budget, known)


def _why_more_bytes(result: RankResult) -> str:
    q, k = result.case.args["q"], result.case.args["k"]
    if_repeated = result.case.max_bytes * q.size(1) / k.size(1)
    is_repeated = result.trace.bytes_sent[result.rank] == if_repeated
    return "The keys and values travel once for each query head." if is_repeated else ""


attention = ShardedCheck(
    name="document_attention", lesson=LESSON, forbid=TORCH_TENSOR_PARALLEL, cases=_attention_cases
)
attention.values("the output", points=2)
attention.gradients(
    points=1, hint="Every rank's queries add a partial sum to the gradient of a key."
)
attention.subgroups(points=1)
attention.bytes_sent(
    points=3,
    advice="Only the keys and values need to travel, once in each pass.",
    cause=_why_more_bytes,
)

packer = Check(name="pack_row", lesson=LESSON, calls=())
Conversations = list[tuple[list[int], list[int]]]


def _rows(trial: Trial) -> Iterator[tuple[str, Conversations, Tensor, Tensor, Tensor]]:
    def some(count: int) -> list[int]:
        return [trial.rng.randrange(1, 50) for _ in range(count)]

    chats = [(some(3), some(2)), (some(1), [0, *some(trial.vary(2, 1, 3))]), ([0, 7], some(1))]
    needed = sum(len(prompt + answer) for prompt, answer in chats)
    cases = [(chats[:1], 7), (chats, needed), (chats, needed + 3)]
    for (given, length), got in zip(cases, trial.call(cases)):
        where = f"pack_row({given}, {length})"
        expect(is_sequence(got, 3), f"{where} must return (tokens, targets, documents).")
        for name, row in zip(("tokens", "targets", "documents"), got):
            fits = isinstance(row, Tensor) and (row.dtype, row.shape) == (torch.int64, (length,))
            expect(fits, f"{where}: `{name}` is not an int64 tensor of shape ({length},).")
        yield where, given, got[0], got[1], got[2]


@packer.criterion("tokens and targets", points=2)
def predicts_the_answers(trial: Trial) -> None:
    for where, chats, tokens, targets, _ in _rows(trial):
        real = [token for prompt, answer in chats for token in prompt + answer]
        roles = [r for p, a in chats for r in ["a prompt"] * len(p) + ["an answer"] * len(a)]
        spare = len(tokens) - len(real)
        expect_close(tokens, torch.tensor(real + [0] * spare), f"{where}: tokens")
        following = zip([*real[1:], *[0] * (spare + 1)], [*roles[1:], *["padding"] * (spare + 1)])
        for place, (token, role) in enumerate(following):
            expect(
                targets[place] == (token if role == "an answer" else IGNORE),
                f"{where}: targets[{place}] is {targets[place]}. What comes after that index is "
                + (f"{token}, a token of {role}." if role != "padding" else "no real token."),
            )


@packer.criterion("documents", points=1, after=predicts_the_answers)
def numbers_the_documents(trial: Trial) -> None:
    for where, chats, _, _, documents in _rows(trial):
        said = f"{where}: documents is {documents.tolist()}."
        expect((documents.diff() >= 0).all(), f"{said} The IDs must increase along the sequence.")
        lengths = [len(prompt + answer) for prompt, answer in chats]
        lengths += [spare] if (spare := len(documents) - sum(lengths)) else []
        found = documents.unique_consecutive(return_counts=True)[1].tolist()
        expect(found == lengths, f"{said} The documents should have the lengths {lengths}.")


def _overfill(answer: Answer, chats: Conversations, length: int) -> bool:
    try:
        answer(chats, length)
    except ValueError:
        return True
    return False


@packer.criterion("refuses what does not fit", points=1, after=predicts_the_answers)
def refuses(trial: Trial) -> None:
    chats = [([1, 2], [3]), ([4], [5] * trial.vary(2, 3, 4))]
    length = 3 + len(chats[1][1])
    if not trial.launch(_overfill, chats, length, ranks=1).results[0]:
        raise Failure(f"{length + 1} tokens do not fit in {length}, but there was no ValueError.")
