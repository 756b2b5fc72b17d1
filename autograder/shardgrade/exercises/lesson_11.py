"""Lesson 11: sequence parallelism, and its effects on gradients and on dropout."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardgrade.criteria import Check
from shardgrade.exercises.common import SUBGROUP, THREE, Answer, call_answer, diagnose
from shardgrade.exercises.sharded import (
    TORCH_COLLECTIVES,
    TORCH_TENSOR_PARALLEL,
    RankCase,
    ShardedCheck,
    apply_operator,
    causal_attention,
    differentiate,
    draw,
)
from shardgrade.expect import expect, expect_close, expect_memory
from shardgrade.trial import Own, RankGroup, Trial

LESSON = "11_sequence_parallel"
UNSUMMED = "That is only this rank's partial sum. Sum it over the ranks."
SCRAMBLED = (
    "The batch and the ranks are mixed up: collectives concatenate and split on dimension 0."
)
BY_ALL_REDUCE = "An all-reduce sends twice as much as the reduce-scatter needs."
REPLICATED = ("norm1", "norm1_bias", "out_bias", "norm2", "norm2_bias", "down_bias")


def _gather_bytes(full: Tensor, ranks: int) -> float:
    return (ranks - 1) / ranks * full.nbytes


def _operator_cases(trial: Trial, p: int) -> Iterator[RankCase]:
    shape = (p * trial.vary(2, 3, 4), 2 * p, 5)
    full, partial_sums = draw(trial, *shape), draw(trial, p, *shape)
    shards, totals = full.chunk(p, 1), partial_sums.sum(0).chunk(p, 1)
    budget = 2 * _gather_bytes(full, p)
    viewed = torch.cat(shards).view(shape)
    leaves = []  # the case of g_bar, which follows the case of g
    for rank, (shard, partial_sum, total) in enumerate(zip(shards, partial_sums, totals)):
        sums = {
            UNSUMMED: partial_sum.chunk(p, 1)[rank],
            "That is the mean. The partial sums must be added.": total / p,
            SCRAMBLED: partial_sums.sum(0).chunk(p)[rank].reshape(total.shape),
        }
        known = {"the output": {SCRAMBLED: viewed}, "x": sums}
        args = {"which": 0, "x": shard.contiguous()}
        yield RankCase("g", args, {"the output": full}, partial_sum, {"x": total}, budget, known)
        known = {"the output": sums, "x": {SCRAMBLED: viewed}}
        args, outputs = {"which": 1, "x": partial_sum}, {"the output": total}
        leaves.append(
            RankCase("g_bar", args, outputs, shard.contiguous(), {"x": full}, budget, known)
        )
    yield from leaves


operators = ShardedCheck(
    name="g_and_g_bar",
    lesson=LESSON,
    forbid=TORCH_COLLECTIVES,
    cases=_operator_cases,
    adapt=apply_operator,
)
operators.values(
    "forward",
    points=2,
    hint="g gathers the tokens. g_bar sums over ranks, and keeps this rank's tokens.",
)
operators.gradients(points=2, hint="Each operator's backward pass is the other's forward pass.")
operators.subgroups(points=1)
operators.bytes_sent(
    points=1,
    advice="The limit is the bytes of one all-gather in each pass.",
    cause=lambda result: BY_ALL_REDUCE if result.calls("all_reduce") else "",
)


def _linear_cases(trial: Trial, p: int) -> Iterator[RankCase]:
    length, h, outputs = p * trial.vary(4, 3, 5), 8, p * 3
    full = {"input": draw(trial, 2, length, h), "weight": draw(trial, outputs, h)}
    full["bias"], grad_output = draw(trial, outputs), draw(trial, 2, length, outputs)
    out, grads = differentiate(F.linear, full, grad_output)

    def shard_of(w: dict[str, Tensor], rank: int) -> dict[str, Tensor]:
        pieces = w["input"].chunk(p, 1), w["weight"].chunk(p), w["bias"].chunk(p)
        return {name: t[rank].contiguous() for name, t in zip(("x", "weight", "bias"), pieces)}

    for rank, own in enumerate(grad_output.chunk(p, -1)):
        args, rows = shard_of(full, rank), own.chunk(p, 1)[rank]
        local = rows.flatten(0, 1).T @ args["x"].flatten(0, 1)
        advice = "That counts only this rank's tokens. The weight was applied to all the tokens."
        known = {"x": {UNSUMMED: rows @ args["weight"]}, "weight": {advice: local}}
        found, budget = {"the output": out.chunk(p, -1)[rank]}, 3 * _gather_bytes(full["input"], p)
        case = f"{length} tokens"
        yield RankCase(case, args, found, own.contiguous(), shard_of(grads, rank), budget, known)


linear = ShardedCheck(
    name="gathered_linear", lesson=LESSON, forbid=TORCH_TENSOR_PARALLEL, cases=_linear_cases
)
linear.values(
    "the output", points=1, hint="The output has this rank's columns, for all the tokens."
)
linear.gradients(points=2)


@linear.criterion("saves only the shard", points=2, after=linear.correct)
def saves_the_shard(trial: Trial) -> None:
    for result in linear.results(trial):
        saved, shard = result.found["saved"], result.case.args["x"].nbytes
        hint = "\nIs the gathered input saved, by you or by an F.linear that autograd can see?"
        expect_memory(
            saved <= shard,
            f"{result.where}: {saved:,} more bytes are alive after forward, and x has {shard:,}."
            + (hint if saved in (result.ranks * shard, (result.ranks + 1) * shard) else ""),
        )


linear.subgroups(points=1)
linear.bytes_sent(
    points=1,
    advice="Use one all-gather in the forward pass. The backward pass needs one all-gather and one "
    "reduce-scatter.",
)


def _block(
    x: Tensor,
    bias_count: int = 1,
    gelu: str = "tanh",
    from_norm: tuple[bool, bool] = (False, False),
    **w: Tensor,
) -> Tensor:
    """The block on a single device. Each setting other than its default makes a known mistake."""
    normed = F.layer_norm(x, x.shape[-1:], w["norm1"], w["norm1_bias"])
    mixed = causal_attention(F.linear(normed, w["qkv"], w["qkv_bias"]), 8)
    x = (normed if from_norm[0] else x) + F.linear(mixed, w["out"], bias_count * w["out_bias"])
    normed = F.layer_norm(x, x.shape[-1:], w["norm2"], w["norm2_bias"])
    hidden = F.gelu(F.linear(normed, w["up"], w["up_bias"]), approximate=gelu)
    residual = normed if from_norm[1] else x
    return residual + F.linear(hidden, w["down"], bias_count * w["down_bias"])


def _weights(trial: Trial, h: int) -> dict[str, Tensor]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, shape in [
        *[("norm1", (h,)), ("qkv", (3 * h, h)), ("out", (h, h))],
        *[("norm2", (h,)), ("up", (4 * h, h)), ("down", (h, 4 * h))],
    ]:
        shapes |= {name: shape, f"{name}_bias": shape[:1]}
    return {name: 0.3 * draw(trial, *shape) for name, shape in shapes.items()}


def _cut_block(w: dict[str, Tensor], rank: int, p: int) -> dict[str, Tensor]:
    dims = {"x": 1, "out": 1, "down": 1, "up": 0, "up_bias": 0}
    own = {
        name: w[name].chunk(p, dim)[rank].contiguous() for name, dim in dims.items() if name in w
    }
    for name in ("qkv", "qkv_bias"):
        own[name] = torch.cat([kind.chunk(p)[rank] for kind in w[name].chunk(3)])
    return w | own


def _block_cases(trial: Trial, p: int) -> Iterator[RankCase]:
    length = p * trial.vary(4, 3, 5)
    full: dict[str, Any] = {"x": draw(trial, 2, length, 48), **_weights(trial, 48)}
    grad_output = draw(trial, 2, length, 48)
    out, grads = differentiate(_block, full, grad_output)
    residual = "A residual starts from its norm's output. It must start from the norm's input."
    mistakes: dict[str, list[dict[str, Any]]] = {
        "A row-parallel layer's bias was added before the sum.": [{"bias_count": p}],
        "The row-parallel layers' biases are missing.": [{"bias_count": 0}],
        'That is the exact GELU. The block uses approximate="tanh".': [{"gelu": "none"}],
        residual: [{"from_norm": at} for at in [(True, False), (False, True), (True, True)]],
    }
    wrong = {why: [_block(**way, **full) for way in ways] for why, ways in mistakes.items()}
    summed = "It is summed over the ranks already. Leave each rank's partial sum as it is."
    for rank in range(p):
        own_out, own_upstream = (t.chunk(p, 1)[rank] for t in (out, grad_output))
        wanted = {
            name: g for name, g in _cut_block(grads, rank, p).items() if name not in REPLICATED
        }
        known = {name: {summed: [p * grads[name]]} for name in REPLICATED}
        known["the output"] = {why: [t.chunk(p, 1)[rank] for t in wrong[why]] for why in wrong}
        args, budget = _cut_block(full, rank, p), 10 * _gather_bytes(out, p)
        found = {"the output": own_out}
        case, totals = f"{length} tokens", {name: grads[name] for name in REPLICATED}
        yield RankCase(case, args, found, own_upstream.contiguous(), wanted, budget, known, totals)


def _call_block(answer: Answer, args: dict[str, Tensor], group: Any) -> Any:
    return answer(args["x"], {name: w for name, w in args.items() if name != "x"}, 8, group)


block = ShardedCheck(
    name="sp_block",
    lesson=LESSON,
    forbid=TORCH_TENSOR_PARALLEL,
    cases=_block_cases,
    adapt=_call_block,
)
block.values("this rank's tokens of the output", points=2)
block.gradients(points=1)


@block.criterion("saves within 5% of 16/p units", points=2, after=block.correct)
def saves_its_share(trial: Trial) -> None:
    for result in block.results(trial):
        units = (result.found["saved"] / result.case.args["x"].nbytes + 1) / result.ranks
        hint = (
            "\nThe backward pass gathers too little. Does a column-parallel layer keep a "
            "gathered input?"
        )
        gathers_again = result.trace.bytes_sent[result.rank] >= 0.95 * result.case.max_bytes
        expect_memory(
            units <= 1.05 * 16 / result.ranks,
            f"{result.where}: it saves {units:.2f} units, and 16/p is {16 / result.ranks:.2f}."
            + ("" if gathers_again else hint),
        )


block.subgroups(points=1)
block.bytes_sent(points=1, advice="Each region gathers three times and reduce-scatters twice.")


finish = Check(name="finish_gradients", lesson=LESSON)


def _finish(answer: Answer, group: Any, grads: dict[str, Tensor]) -> Any:
    w = {}
    for name, grad in grads.items():
        w[name] = torch.zeros_like(grad, requires_grad=True)
        w[name].grad = grad.clone()
    answer(w, group)
    return {name: w[name].grad for name in w}


def _finished(trial: Trial, *, group: RankGroup) -> Any:
    p, h = group.size, trial.vary(12, 18, 24)
    grads = [_cut_block(_weights(trial, h), rank, p) for rank in range(p)]
    run = trial.launch_group(_finish, Own(grads, group.members), group=group, travels=4 * h)
    complete = "This shard was applied to every token, so its gradient was complete already."
    unchanged = "It is unchanged. It is applied outside the regions, to this rank's tokens only."
    mean = "That is the mean. The ranks have different tokens, so add their gradients."
    for rank, own in zip(group.members, grads):
        for name, before in own.items():
            got, total = run.results[rank].get(name), torch.stack([g[name] for g in grads]).sum(0)
            what = f"{group}: rank {rank}'s gradient of {name}"
            if name in REPLICATED:
                expect_close(got, total, what, diagnose({unchanged: before, mean: total / p}))
            else:
                expect_close(got, before, what, complete)
    return run


@finish.criterion("completes the partial gradients and no others", points=3)
def completes(trial: Trial) -> None:
    _finished(trial, group=THREE)
    _finished(trial, group=SUBGROUP)


@finish.criterion("one small collective", points=1, after=completes)
def one_message(trial: Trial) -> None:
    calls = _finished(trial, group=THREE).trace.calls[0]
    expect(len(calls) == 1, f"Rank 0 made {len(calls)} calls. Join the gradients into one buffer.")
    needed = len(REPLICATED) * trial.vary(12, 18, 24)
    expect(calls[0].numel <= needed, f"It sends {calls[0].numel} numbers; {needed} are enough.")


dropout = Check(name="shard_dropout", lesson=LESSON)
_PAIRS = [(seed, rank) for seed in range(4) for rank in range(3)]


def _drop(answer: Answer, x: Tensor, rate: float, first: int) -> dict[str, Any]:
    state = torch.get_rng_state()
    outs = [answer(x.clone(), rate, first + seed, rank, 3) for seed, rank in _PAIRS]
    untouched = state.equal(torch.get_rng_state())
    torch.manual_seed(1234)
    leaf = x.clone().requires_grad_()
    again = answer(leaf * 1, rate, first, 0, 3)
    if torch.is_tensor(again) and again.requires_grad:
        again.sum().backward()
    return {"outs": outs, "again": again, "grad": leaf.grad, "untouched": untouched}


def _dropped(trial: Trial) -> tuple[Tensor, float, dict[str, Any]]:
    x, rate = trial.randn(2, 50, 40).abs() + 1, trial.vary(0.25, 0.2, 0.3)
    return x, rate, trial.launch(_drop, x, rate, trial.vary(0, 7, 100), ranks=1).results[0]


@dropout.criterion("drops at the rate, scales the rest, and passes gradients", points=1)
def drops(trial: Trial) -> None:
    x, rate, found = _dropped(trial)
    for out in [*found["outs"], found["again"]]:
        kept = out != 0 if torch.is_tensor(out) and out.shape == x.shape else torch.ones_like(x)
        hint = "Scale what is kept by 1/(1 - rate)."
        expect_close(out, x * kept / (1 - rate), "the output", hint)
        share = 1 - kept.float().mean().item()
        expect(abs(share - rate) < 0.05, f"At a rate of {rate}, {share:.0%} were dropped.")
    expect_close(found["grad"], found["again"] / x, "the gradient of the output's sum")


def _masks(answer: Answer, pairs: list[tuple[int, int]], ranks: int) -> list[Any]:
    return [answer(torch.ones(2, 8, 8), 0.5, *pair, ranks).flatten().tolist() for pair in pairs]


@dropout.criterion("every seed and rank has its own mask", points=2, after=drops)
def own_masks(trial: Trial) -> None:
    # A fixed gap between the ranks' seeds is a round number, which a long run reaches.
    late = [*(2**n for n in range(2, 21)), *(10**n for n in range(1, 7))]
    for seeds, ranks in [([0, 1, 2, 3, *late], 3), ([0, 1], 24)]:
        pairs = [(seed, rank) for seed in seeds for rank in range(ranks)]
        run = trial.launch(_masks, pairs, ranks, ranks=1, case=f"{ranks} ranks")
        first: dict[tuple[float, ...], tuple[int, int]] = {}
        for (later, other), mask in zip(pairs, run.results[0]):
            seed, rank = first.setdefault(tuple(mask), (later, other))
            expect(
                (seed, rank) == (later, other),
                f"Rank {rank} on call {seed} and rank {other} on call {later} have the same mask, "
                f"with {ranks} ranks. Give each pair its own seed.",
            )


@dropout.criterion("repeatable, and the global generator is unchanged", points=1, after=drops)
def repeatable(trial: Trial) -> None:
    found = _dropped(trial)[2]
    expect(found["untouched"], "The global generator was reseeded or advanced. Use a private one.")
    message = "The same seed and rank gave two masks, so recomputation would drop other elements."
    expect(found["again"].equal(found["outs"][0]), message)


# Warm-up: a reduce-scatter along the tokens.
warm_up = Check(name="scatter_tokens", lesson=LESSON)


@warm_up.criterion("each rank gets its own tokens of the sum", points=0)
def warm_up_matches(trial: Trial) -> None:
    for ranks in 2, 3:
        partial_sums = trial.randn(ranks, 2, 6, 4, dtype=torch.float64)
        total, case = partial_sums.sum(0), f"{ranks} ranks"
        run = trial.launch(call_answer, Own(list(partial_sums)), ranks=ranks, case=case)
        for rank, result in enumerate(run.results):
            unarranged = total.view(ranks, 2, -1, 4)[rank]
            advice = "The collective splits dimension 0. Rearrange the tokens first."
            hint = diagnose({advice: unarranged}, "Compare your code with the three steps.")
            expect_close(result, total.chunk(ranks, 1)[rank], f"{case}: rank {rank}'s result", hint)
