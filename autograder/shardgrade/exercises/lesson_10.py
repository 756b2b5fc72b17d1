"""Lesson 10: the operators, layers and loss of tensor parallelism."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardgrade.criteria import Check
from shardgrade.exercises.common import Answer, Mistakes, call_answer, diagnose
from shardgrade.exercises.sharded import (
    TORCH_COLLECTIVES,
    TORCH_TENSOR_PARALLEL,
    RankCase,
    RankResult,
    ShardedCheck,
    apply_operator,
    causal_attention,
    differentiate,
    draw,
)
from shardgrade.expect import expect, expect_close
from shardgrade.trial import Own, Trial
from shardlab.model import IGNORE

LESSON = "10_tensor_parallel"
TWICE = (
    "It is p times too large. The ranks hold copies of one loss, so the end of a region (g) "
    "must not all-reduce in the backward pass."
)
UNREDUCED = "That is only this rank's partial sum. f must all-reduce in the backward pass."
EARLY_BIAS = "The bias was added once on each rank, before the sum."
OVERFLOW = "Exponentials overflowed or vanished. Subtract the maximum of each token."


def _all_reduce_bytes(tensor: Tensor, ranks: int) -> float:
    return 2 * (ranks - 1) / ranks * tensor.nbytes


def _operator_cases(trial: Trial, p: int) -> Iterator[RankCase]:
    rows = trial.vary(6, 12, 18)
    for layout in ("contiguous", "transposed"):
        xs, grads = draw(trial, 2, p, rows, 5)
        if layout == "transposed":
            xs, grads = xs.mT, grads.mT
        total, budget = xs.sum(0), _all_reduce_bytes(xs[0], p)
        for x, grad in zip(xs, grads):
            known = {"the output": {"In the forward pass, f returns its input.": total}}
            known["x"] = {UNREDUCED: grad}
            case, args = f"f on a {layout} tensor", {"which": 0, "x": x}
            yield RankCase(case, args, {"the output": x}, grad, {"x": grads.sum(0)}, budget, known)
        for x in xs:
            known = {"the output": {"That is the mean; the partial sums must be added.": total / p}}
            known["x"] = {TWICE: p * grads[0]}
            case, args = f"g on a {layout} tensor", {"which": 1, "x": x}
            outputs = {"the output": total}
            yield RankCase(case, args, outputs, grads[0], {"x": grads[0]}, budget, known)
    yield from _residual_case(trial, p)


def _residual_case(trial: Trial, p: int) -> Iterator[RankCase]:
    x, grads = draw(trial, 6, 5), draw(trial, p, 6, 5)
    advice = (
        "The gradient of x's other use was summed too. All-reduce only the gradient of f's output."
    )
    args, known = {"which": 0, "x": x, "residual": True}, {"x": {advice: 2 * grads.sum(0)}}
    outputs, budget = {"the output": 2 * x}, _all_reduce_bytes(x, p)
    for grad in grads:
        yield RankCase("f(x) + x", args, outputs, grad, {"x": grads.sum(0) + grad}, budget, known)


def _call_operator(answer: Answer, args: dict[str, Any], group: Any) -> Any:
    out = apply_operator(answer, args, group)
    return out + args["x"] if "residual" in args and torch.is_tensor(out) else out


operators = ShardedCheck(
    name="f_and_g",
    lesson=LESSON,
    forbid=TORCH_COLLECTIVES,
    cases=_operator_cases,
    adapt=_call_operator,
)
operators.values(
    "the forward pass", points=1, hint="f returns its input, and g sums it over the ranks."
)
operators.gradients(
    points=2, hint="f sums the gradient over the ranks, and g returns it unchanged."
)
operators.subgroups(points=1)
operators.bytes_sent(
    points=1, advice="Each operator makes one all-reduce, in only one of the two passes."
)


def _row_cases(trial: Trial, p: int) -> Iterator[RankCase]:
    outputs, inputs = trial.vary(6, 12), p * trial.vary(20, 17, 23)
    for leading in [(2, 3), (4,), ()]:
        x, weight = draw(trial, *leading, inputs), draw(trial, outputs, inputs)
        bias, grad_output = draw(trial, outputs), draw(trial, *leading, outputs)
        full = {"input": x, "weight": weight, "bias": bias}
        out, grads = differentiate(F.linear, full, grad_output)
        for rank in range(p):
            own_x, own_weight, grad_x, grad_weight = (
                t.chunk(p, -1)[rank].clone() for t in (x, weight, grads["input"], grads["weight"])
            )
            known: dict[str, Mistakes] = {
                "the output": {
                    EARLY_BIAS: out + (p - 1) * bias,
                    "The bias is missing.": out - bias,
                    "That is only this rank's partial sum.": F.linear(own_x, own_weight, bias),
                },
                "x": {TWICE: p * grad_x},
                "bias": {"Add the full bias, after the all-reduce.": [grads["bias"] / p, 0 * bias]},
            }
            case, budget = f"x of shape {tuple(own_x.shape)}", _all_reduce_bytes(out, p)
            args = {"x": own_x, "weight": own_weight, "bias": bias}
            wanted = {"x": grad_x, "weight": grad_weight, "bias": grads["bias"]}
            yield RankCase(case, args, {"the output": out}, grad_output, wanted, budget, known)


row = ShardedCheck(
    name="row_parallel_linear", lesson=LESSON, forbid=TORCH_TENSOR_PARALLEL, cases=_row_cases
)
row.values("the full output on every rank", points=2)
row.gradients(points=2)
row.subgroups(points=1)
row.bytes_sent(
    points=1,
    advice="The limit is one all-reduce of the output.",
    cause=lambda result: "Gather neither x nor the weight." if result.calls("all_gather") else "",
)
row.safe_on_nccl(points=1, after=row.correct)


fused = Check(name="qkv_shard", lesson=LESSON)


def _own_heads(full: Tensor, rank: int, ranks: int) -> Tensor:
    return full.unflatten(0, (3, ranks, -1))[:, rank].flatten(0, 1).clone()


def _shards(answer: Answer, cases: list[tuple[Tensor, int, int]]) -> list[tuple[Any, bool]]:
    found = [answer(*case) for case in cases]
    return [(t, torch.is_tensor(t) and t.untyped_storage().nbytes() > t.nbytes) for t in found]


def _expect_heads(trial: Trial, *columns: int) -> None:
    full = draw(trial, 3 * trial.vary(24, 36, 48), *columns)
    cases = [(full, rank, ranks) for ranks in (2, 3, 4, 1) for rank in range(ranks)]
    found = trial.launch(_shards, cases, ranks=1).results[0]
    for (_, rank, ranks), (got, is_view) in zip(cases, found):
        what = f"rank {rank} of {ranks}: the shard"
        one_range = "That is one range of consecutive rows, which mixes queries, keys and values."
        strided = "Every p-th row breaks the heads apart. A head's rows are consecutive."
        mistakes = {one_range: full.chunk(ranks)[rank], strided: full[rank::ranks]}
        hint = diagnose(mistakes, "Take this rank's heads of q, then k, then v.")
        expect_close(got, _own_heads(full, rank, ranks), what, hint)
        expect(not is_view, f"{what} is a view, and keeps the full parameter in memory.")


fused.criterion("shards a weight by heads", points=2)(lambda trial: _expect_heads(trial, 5))
fused.criterion("shards a bias", points=1)(_expect_heads)


def _attention_cases(trial: Trial, p: int) -> Iterator[RankCase]:
    length, h, heads = trial.vary(5, 4, 7), 24, trial.vary(12, 6)
    shapes = {"x": (2, length, h), "qkv": (3 * h, h), "qkv_bias": (3 * h,)}
    shapes |= {"out": (h, h), "out_bias": (h,)}
    full = {name: 0.5 * draw(trial, *shape) for name, shape in shapes.items()}
    grad_output = draw(trial, 2, length, h)

    def attend(size: int = h // heads, causal: bool = True, **w: Tensor) -> Tensor:
        mixed = causal_attention(F.linear(w["x"], w["qkv"], w["qkv_bias"]), size, causal)
        return F.linear(mixed, w["out"], w["out_bias"])

    def shard_of(w: dict[str, Tensor], rank: int) -> dict[str, Tensor]:
        own = {name: _own_heads(w[name], rank, p) for name in ("qkv", "qkv_bias")}
        return w | own | {"out": w["out"].chunk(p, 1)[rank].clone()}

    out, grads = differentiate(attend, full, grad_output)
    wrong = {
        "Tokens see the future: attention must be causal.": attend(h // heads, False, **full),
        EARLY_BIAS: out + (p - 1) * full["out_bias"],
        "The output's bias is missing.": out - full["out_bias"],
    }
    if h % (heads * p) == 0:
        advice = "`heads` counts the full layer's heads; this rank has only 1/p of them."
        wrong[advice] = attend(h // heads // p, True, **full)
    for rank in range(p):
        args: dict[str, Any] = shard_of(full, rank)
        partial_sum = differentiate(attend, args, grad_output)[1]["x"]
        alone = {"That is only the partial sum of this rank's heads.": attend(**args)}
        known = {"the output": wrong | alone, "x": {UNREDUCED: partial_sum, TWICE: p * grads["x"]}}
        budget, outputs = 2 * _all_reduce_bytes(out, p), {"the output": out}
        args["heads"] = heads
        wanted = shard_of(grads, rank)
        yield RankCase(f"{heads} heads", args, outputs, grad_output, wanted, budget, known)


attention = ShardedCheck(
    name="parallel_attention", lesson=LESSON, forbid=TORCH_TENSOR_PARALLEL, cases=_attention_cases
)
attention.values("the output matches the unsharded layer", points=2)
attention.gradients(points=2)
attention.subgroups(points=1)
attention.bytes_sent(
    points=1,
    advice="The limit is one all-reduce in the forward pass and one in the backward pass.",
    cause=lambda result: (
        "It makes 4 all-reduces. Do q, k and v share one f?"
        if len(result.calls("all_reduce")) == 4
        else ""
    ),
)


def _wrong_losses(logits: Tensor, targets: Tensor, bounds: list[int]) -> dict[str, Any]:
    """Return the losses that two known mistakes give, for targets without padding."""
    shards = [logits[:, start:stop] for start, stop in pairwise(bounds)]
    own_maximum = torch.cat([shard - shard.amax(-1, keepdim=True) for shard in shards], -1)
    advice = "Each rank subtracted its own maximum. All ranks must subtract the same maximum."
    found: dict[str, Any] = {advice: F.cross_entropy(own_maximum, targets, reduction="sum")}

    shifted = logits - logits.amax(-1, keepdim=True)
    starts, stops = torch.tensor(bounds[:-1]), torch.tensor(bounds[1:])
    nearest = targets[:, None].clamp(starts, stops - 1)
    first = torch.where(nearest == targets[:, None], nearest, starts)
    advice = "Every rank picked a logit. A target on another rank must add exactly 0 here."
    normalizer = shifted.logsumexp(-1).sum()
    found[advice] = [normalizer - shifted.gather(-1, columns).sum() for columns in (nearest, first)]
    return found


def _gathers_logits(result: RankResult) -> str:
    largest = max(call.numel for call in result.trace.calls[result.rank])
    is_logits = largest >= result.case.args["logits"].numel()
    return "Do not gather the logits: reduce a few numbers for each token." if is_logits else ""


def _loss_cases(trial: Trial, p: int) -> Iterator[RankCase]:
    vocab = trial.vary(47, 53, 59)
    bounds = [*range(0, vocab, math.ceil(vocab / p)), vocab]  # as `torch.chunk` splits
    for case, is_padded, is_large in [
        ("plain logits", False, False),
        ("padded targets", True, False),
        ("logits in the thousands", False, True),
    ]:
        logits = draw(trial, 12, vocab) * (3000 if is_large else 2)
        targets = torch.randint(vocab, (12,), generator=trial.generator)
        edges = [column for start, stop in pairwise(bounds) for column in (start, stop - 1)]
        targets[: len(edges)] = torch.tensor(edges)
        if is_padded:
            targets[-3:] = IGNORE
        grad_output = torch.tensor(0.5, dtype=torch.float64)
        full = logits.clone().requires_grad_()
        loss = F.cross_entropy(full, targets, reduction="sum")
        (grad,), loss = torch.autograd.grad(loss, full, grad_output), loss.detach()
        padding = logits[targets == IGNORE]
        spill = padding.logsumexp(-1).sum()
        padded = [loss + spill, loss + spill - padding.amax(-1).sum()] if is_padded else []
        wrong: dict[str, Any] = {
            "That is the mean; return the sum.": loss / (targets != IGNORE).sum(),
            "Padding was counted: an IGNORE target adds nothing.": padded,
        }
        if not (is_padded or is_large):
            wrong |= _wrong_losses(logits, targets, bounds)
        overflow = OVERFLOW if is_large else ""
        for start, stop in pairwise(bounds):
            own = grad[:, start:stop]
            known = {"the loss": wrong, "logits": {TWICE: p * own}}
            args = {"logits": logits[:, start:stop].clone(), "targets": targets, "start": start}
            budget = 4 * _all_reduce_bytes(targets, p)
            outputs, grads = {"the loss": loss}, {"logits": own}
            yield RankCase(
                case, args, outputs, grad_output, grads, budget, known, overflow=overflow
            )


entropy = ShardedCheck(
    name="vocab_cross_entropy", lesson=LESSON, forbid=TORCH_TENSOR_PARALLEL, cases=_loss_cases
)
entropy.values("the loss, with uneven shards, padding and large logits", points=3)
entropy.gradients(points=2, hint="It should be softmax minus one-hot, and 0 for padding.")
entropy.subgroups(points=1)
entropy.bytes_sent(
    points=2, advice="The limit is an all-reduce of four numbers per token.", cause=_gathers_logits
)


# Warm-up: the forward pass of a tensor-parallel MLP.
warm_up = Check(name="mlp_forward", lesson=LESSON)


@warm_up.criterion("the output matches the unsharded MLP", points=0)
def warm_up_matches(trial: Trial) -> None:
    x, up, down = (trial.randn(*shape, dtype=torch.float64) for shape in [(3, 4), (4, 6), (6, 4)])
    for ranks in 2, 3:
        ups, downs = up.chunk(ranks, 1), down.chunk(ranks)
        run = trial.launch(call_answer, x, Own(ups), Own(downs), ranks=ranks, case=f"{ranks} ranks")
        for rank, result in enumerate(run.results):
            partial_sum = F.gelu(x @ ups[rank]) @ downs[rank]
            mistakes = {
                "That is only this rank's partial sum. All-reduce it.": partial_sum,
                "GELU is missing between the two matmuls.": x @ up @ down,
            }
            hint = diagnose(mistakes, "Compare your code with the four steps of the forward pass.")
            what = f"{ranks} ranks: rank {rank}'s output"
            expect_close(result, F.gelu(x @ up) @ down, what, hint)
