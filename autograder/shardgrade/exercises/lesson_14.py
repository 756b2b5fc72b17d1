"""Lesson 14: the three stages of ZeRO, graded on values, memory and bytes sent."""

import gc
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardgrade.criteria import Check
from shardgrade.exercises.common import (
    FOUR,
    ONE,
    SUBGROUP,
    THREE,
    TWO,
    Answer,
    diagnose,
    is_sequence,
)
from shardgrade.expect import Failure, expect, expect_close, expect_memory
from shardgrade.trial import Own, RankGroup, Trial
from shardlab.ranks import Run
from shardlab.trace import Span, span

LESSON = "14_zero"
TORCH_VERSIONS = [
    "torch.distributed.fsdp",
    "torch.distributed.optim.zero_redundancy_optimizer",
    "torch.nn.parallel.DistributedDataParallel",
]


def _launch(
    trial: Trial, driver: Answer, own: list[Any], *, group: RankGroup, bytes_per_peer: int
) -> tuple[Run, list[Any]]:
    """Return the run and the members' results. `own` has each member's arguments."""
    given = (Own(values, group.members) for values in zip(*own))
    run = trial.launch_group(driver, *given, group=group, travels=(group.size - 1) * bytes_per_peer)
    return run, [run.results[rank] for rank in group.members]


def _nbytes(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _rows(tensor: Tensor, ranks: int) -> Tensor:
    return F.pad(tensor.flatten(), (0, -tensor.numel() % ranks)).view(ranks, -1)


def _spans(run: Run, name: str) -> list[Span]:
    return [next(s for s in reversed(spans) if s.name == name) for spans in run.trace.spans]


def _expect_transfers(run: Run, name: str, nbytes: int, passes: int, if_all_reduced: str) -> None:
    ranks, trace = len(run.results), run.trace.within(name)
    made = sum(trace.bytes_sent) / ((ranks - 1) * nbytes)
    all_reduced = any(call.kind == "all_reduce" for call in trace.calls[0])
    hint = f"\n{if_all_reduced}" if all_reduced else ""
    expect(
        made <= 1.05 * passes,
        f"{ranks} ranks: your code makes {made:.1f} model transfers instead of {passes}.{hint}",
    )


costs = Check(name="zero_costs", lesson=LESSON)


def _expect_costs(trial: Trial, part: int, several: bool, hints: list[str]) -> None:
    drawn = trial.rng.randrange(10**9), trial.vary(3, 5, 6)
    sizes = [(1000, 4), (7_500_000_000, 64), drawn, (8, 1)]
    many = trial.vary(8, 5, 12)
    cases = [(p, n, stage, m) for m in (1, many) for p, n in sizes for stage in range(4)]
    for case, got in zip(cases, trial.call(cases)):
        p, n, stage, m = case
        is_pair = is_sequence(got, 2)
        expect(is_pair, f"zero_costs{case} is {repr(got)[:60]}, not a pair (held, sent).")
        held = p * (16, 4 + 12 / n, 2 + 14 / n, 16 / n)[stage]
        sent = 4 * p * (n - 1) / n * (1, 1, (m + 1) / 2, 3 * m / 2)[stage]
        if (m > 1) == several:
            what = f"zero_costs{case}: {('held', 'sent')[part]}"
            expect_close(got[part], (held, sent)[part], what, hints[stage], atol=1)


@costs.criterion("the model state on a rank", points=2)
def state(trial: Trial) -> None:
    sharded = ["nothing", "the optimizer's 12 bytes", "the optimizer and the gradients", "all"]
    hints = [f"Stage {stage} shards {what}." for stage, what in enumerate(sharded)]
    for several in False, True:
        _expect_costs(trial, 0, several, hints)


@costs.criterion("the bytes sent with one microbatch", points=1)
def traffic(trial: Trial) -> None:
    two = "There are two model transfers. Each sends (N - 1)/N of 2 bytes per parameter."
    _expect_costs(trial, 1, False, [two, two, two, "Stage 3 all-gathers in both passes."])


@costs.criterion("the bytes sent with several microbatches", points=1, after=traffic)
def accumulated_traffic(trial: Trial) -> None:
    once = "This stage accumulates full gradients, and communicates once per step."
    each = [
        "Stage 2 reduce-scatters after every microbatch, and all-gathers once.",
        "Stage 3 makes three model transfers per microbatch.",
    ]
    _expect_costs(trial, 1, True, [once, once, *each])


adam = Check(name="ShardedAdam", lesson=LESSON, forbid=TORCH_VERSIONS)
_LR = 0.1


def _descend(answer: Answer, group: Any, starts: list[Tensor], slopes: list[Tensor]) -> Any:
    """The loss is linear, so `slopes[i][step]` is parameter i's gradient."""
    with span("run"):
        params = [nn.Parameter(start.clone()) for start in starts]
        optimizer = answer(iter(params), _LR, group) if group else answer(iter(params), _LR)
        for step in range(len(slopes[0])):
            optimizer.zero_grad()
            torch.autograd.backward(params, [slope[step].clone() for slope in slopes])
            with span("step"):
                optimizer.step()
        for param in params:
            param.grad = None
        gc.collect(1)
    return [param.detach() for param in params]


def _adam(start: Tensor, grads: Tensor, decay: float = 0) -> Tensor:
    weight, first, second = start.double(), torch.tensor(0.0), torch.tensor(0.0)
    for step, grad in enumerate(grads.double(), 1):
        first, second = 0.9 * first + 0.1 * grad, 0.999 * second + 0.001 * grad**2
        spread = (second / (1 - 0.999**step)).sqrt() + 1e-8
        weight = (1 - _LR * decay) * weight - _LR * first / (1 - 0.9**step) / spread
    return weight


def _adam_hint(start: Tensor, slope: Tensor, members: Sequence[int], got: Tensor) -> str:
    unmoved, remainder = (got == start).flatten(), start.numel() % len(members)
    if unmoved.all():
        return "This weight never changed."
    if remainder and unmoved.sum() == remainder and unmoved[-remainder:].all():
        return "The last weights never changed. Do you all-gather the remainder too?"
    if unmoved.any():
        return "Some weights never changed. Every rank needs every rank's new shard."
    mean = slope.mean(1)
    mistakes = {
        "That comes from the sum of the gradients. Take their mean.": _adam(start, slope.sum(1)),
        "Old gradients are adding up. Does zero_grad clear them?": _adam(start, mean.cumsum(0)),
        "That is AdamW, which also decays the weights. Use Adam.": _adam(start, mean, decay=0.01),
        "Adam restarts in each step. Keep its moments.": reduce(_adam, mean.split(1), start),
    }
    for member, rank in enumerate(members):
        mistakes[f"That comes from rank {rank}'s gradient alone."] = _adam(start, slope[:, member])
    # As strict as the criterion: under Adam, a mistake may give almost the right weights.
    return diagnose(mistakes, rtol=1e-4, atol=1e-4)(got)


def _expect_adam(trial: Trial, *, group: RankGroup, shapes: list[tuple[int, ...]]) -> Run:
    trial.rewind()
    starts = [trial.randn(*shape) for shape in shapes]
    slopes = [trial.randn(3, group.size, *shape) for shape in shapes]
    slopes[-1] *= 1e-8  # Adam hides a wrong factor, except where gradients are near its epsilon
    own = [(starts, [slope[:, member] for slope in slopes]) for member in range(group.size)]
    run, results = _launch(trial, _descend, own, group=group, bytes_per_peer=_nbytes(starts))
    for rank, weights in zip(group.members, results):
        for start, slope, got in zip(starts, slopes, weights):
            hint = partial(_adam_hint, start, slope, group.members)
            what = f"{group}, 3 steps: rank {rank}'s weight of shape {tuple(start.shape)}"
            expect_close(got, _adam(start, slope.mean(1)), what, hint, atol=1e-4)
    return run


_EVEN: list[tuple[int, ...]] = [(24, 48)] * 8


@adam.criterion("Adam's weights on 2 and 4 ranks", points=3)
def adam_weights(trial: Trial) -> None:
    for group in TWO, FOUR:
        _expect_adam(trial, group=group, shapes=_EVEN)


@adam.criterion("sizes that N does not divide, and a smaller group", points=2, after=adam_weights)
def adam_awkward(trial: Trial) -> None:
    shapes: list[tuple[int, ...]] = [(5,), (trial.vary(7, 5, 11), 2), (1,), (2, 1, 5), (13,)]
    for group in FOUR, THREE, SUBGROUP:
        _expect_adam(trial, group=group, shapes=shapes)


@adam.criterion("a rank keeps only its shard of the state", points=3, after=adam_weights)
def adam_memory(trial: Trial) -> None:
    count = sum(torch.Size(shape).numel() for shape in _EVEN)
    for rank, full in enumerate(_spans(_expect_adam(trial, group=FOUR, shapes=_EVEN), "run")):
        extra = (full.memory_after - full.memory_before) / count - 4
        expect_memory(
            extra <= 1.1 * 16 / 4,  # moments, a copy of the shard, and its gradient
            f"4 ranks: besides weights and gradients, rank {rank} keeps {extra:.1f} bytes per "
            "parameter. An unsharded Adam keeps 8, and the limit is 4.\nAre the moments for "
            "the shard only? Does a view or a buffer keep a full tensor in memory?",
        )


@adam.criterion("sends no more than data parallelism", points=1, after=adam_weights)
def adam_bytes(trial: Trial) -> None:
    nbytes = 4 * sum(torch.Size(shape).numel() for shape in _EVEN)
    advice = "A rank needs only its shard of the mean. Reduce-scatter, and do not all-reduce."
    _expect_transfers(_expect_adam(trial, group=FOUR, shapes=_EVEN), "step", 3 * nbytes, 2, advice)


adam.safe_on_nccl(points=1, after=adam_weights)

gradients = Check(name="shard_gradients", lesson=LESSON, forbid=TORCH_VERSIONS)


def _chain(weights: list[Tensor], x: Tensor, linear: Answer = F.linear) -> Tensor:
    for weight in weights:
        x = linear(x, weight).tanh()
    return x


def _layers(trial: Trial, *, group: RankGroup) -> tuple[list[Tensor], Tensor]:
    """Return twelve weights that do not shard evenly, and inputs indexed by microbatch and rank."""
    trial.rewind()
    widths = [trial.vary(31, 29, 37), 35] * 6 + [1]
    weights = [trial.randn(out, into) / into**0.5 for into, out in zip(widths, widths[1:])]
    tokens = (2,) if group == SUBGROUP else (2, 1)
    return weights, trial.randn(2, group.size, *tokens, widths[0])


def _true_gradients(weights: list[Tensor], x: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of the summed output, for each weight and then for `x`."""
    with torch.enable_grad():
        leaves = [tensor.clone().requires_grad_() for tensor in (*weights, x)]
        return torch.autograd.grad(_chain(leaves[:-1], leaves[-1]).sum(), leaves)


def _reduce(answer: Answer, group: Any, weights: list[Tensor], x: Tensor) -> Any:
    params, history = [nn.Parameter(weight) for weight in weights], []
    with span("all"):
        totals = answer(params, group)
        with span("first"):
            _chain([*params], x[0]).sum().backward()
    history.append([total.clone() for total in totals] if isinstance(totals, list) else totals)
    _chain([*params], x[1]).sum().backward()
    return [*history, totals]


def _expect_reduced(trial: Trial, *, group: RankGroup, microbatches: int) -> tuple[Run, int]:
    weights, x = _layers(trial, group=group)
    own = [(weights, mine) for mine in x.unbind(1)]
    run, results = _launch(trial, _reduce, own, group=group, bytes_per_peer=_nbytes(weights))
    ranks = len(results)
    right = _true_gradients(weights, x[:microbatches])
    last = _true_gradients(weights, x[microbatches - 1])
    for member, (rank, history) in enumerate(zip(group.members, results)):
        totals = history[microbatches - 1]
        listed = isinstance(totals, list) and len(totals) == len(weights)
        expect(listed, f"{group}: return a list with a tensor for each parameter.")
        for index, got in enumerate(totals):
            total, latest = (_rows(grads[index], ranks)[member] for grads in (right, last))
            twice = (2 * total - latest) / ranks
            mistakes = {
                "That is the sum over the ranks. Take the mean.": total,
                "That is the last microbatch alone. Add to the shard.": latest / ranks,
                "The first microbatch counts twice. Is param.grad freed?": twice,
                "It is still zero. Does each hook add to its own tensor, in place?": 0 * total,
            }
            hint = diagnose(mistakes, "It should be this rank's row of as_rows(mean gradient).")
            what = f"{group}, after backward {microbatches}: rank {rank}'s shard {index}"
            expect_close(got, total / ranks, what, hint)
    return run, _nbytes(weights)


@gradients.criterion("one microbatch, on 4 ranks, on 1 and in a smaller group", points=2)
def one_backward(trial: Trial) -> None:
    for group in FOUR, SUBGROUP, ONE:
        _expect_reduced(trial, group=group, microbatches=1)


@gradients.criterion("two microbatches add up", points=1, after=one_backward)
def two_backwards(trial: Trial) -> None:
    _expect_reduced(trial, group=FOUR, microbatches=2)


@gradients.criterion("the full gradient never exists", points=2, after=one_backward)
def gradient_memory(trial: Trial) -> None:
    run, nbytes = _expect_reduced(trial, group=FOUR, microbatches=1)
    share = max(s.peak_memory - s.memory_before for s in _spans(run, "all")) / nbytes
    expect_memory(
        share < 0.9,
        f"4 ranks: the peak is {share:.2f} times the full gradient. It should be a little "
        "over 0.25.\nFree each gradient in its hook, and keep no view of a full gradient.",
    )


@gradients.criterion("one model transfer per microbatch", points=1, after=one_backward)
def gradient_bytes(trial: Trial) -> None:
    run, nbytes = _expect_reduced(trial, group=FOUR, microbatches=1)
    advice = "Use a reduce-scatter. An all-reduce costs twice as much."
    _expect_transfers(run, "first", nbytes, 1, advice)


clip = Check(name="clip_shards", lesson=LESSON, forbid=TORCH_VERSIONS)


def _clip(answer: Answer, group: Any, pieces: list[Tensor], limits: list[float]) -> Any:
    results = []
    for limit in limits:
        shards = [piece.clone() for piece in pieces]
        results.append((answer(shards, limit, group), torch.cat(shards)))
    return results


def _expect_clipped(trial: Trial, *, group: RankGroup, fractions: list[float]) -> Run:
    """Each limit is that fraction of the norm."""
    trial.rewind()
    fulls = [trial.randn(trial.vary(300, 280, 320)), trial.randn(1), trial.randn(50)]
    fulls[0][:50] *= 3  # so that the first rank's shard is over a limit that the others are under
    norm = torch.cat(fulls).norm().item()
    pieces = list(zip(*(full.tensor_split(group.size) for full in fulls)))
    given = [(mine, [norm * part for part in fractions]) for mine in pieces]
    run, results = _launch(trial, _clip, given, group=group, bytes_per_peer=4)
    shards = list(map(torch.cat, pieces))
    hints = {
        "That is the sum of the shards' norms. Add their squares.": sum(s.norm() for s in shards)
    }
    hints |= {"That is the squared norm.": torch.tensor(norm**2)}
    for own, history in zip(shards, results):
        known = hints | {"That is the norm of this rank's shards alone.": own.norm()}
        for part, (got, clipped) in zip(fractions, history):
            what = f"{group}, a limit of {part} times the norm"
            if not isinstance(got, float):
                raise Failure(f"{what}: return the norm as a float, not {repr(got)[:60]}.")
            expect_close(got, norm, f"{what}: the norm", diagnose(known))
            hint = "Scale in place, by limit / norm, and only if that factor is below 1."
            expect_close(clipped, own * min(1, part), f"{what}: a shard", hint)
    return run


@clip.criterion("a gradient far above the limit", points=1)
def clips(trial: Trial) -> None:
    for group in THREE, SUBGROUP:
        _expect_clipped(trial, group=group, fractions=[0.1])


@clip.criterion("below the limit, and above it only in total", points=2, after=clips)
def clips_rarely(trial: Trial) -> None:
    _expect_clipped(trial, group=THREE, fractions=[2, 0.95, 0.6])
    zeros = torch.zeros(3)
    run = trial.launch_group(_clip, [zeros], [1.0], group=ONE, case="a gradient of zeros")
    ((_, clipped),) = run.results[0]
    expect_close(clipped, zeros, "a gradient of zeros", "It is below the limit. Do not change it.")


@clip.criterion("sends one number", points=1, after=clips)
def clip_bytes(trial: Trial) -> None:
    sent = max(_expect_clipped(trial, group=THREE, fractions=[0.1]).trace.bytes_sent)
    expect(sent <= 16, f"A rank sent {sent} bytes. Add up this rank's squares before you send.")


linear = Check(name="ShardedLinear", lesson=LESSON, forbid=TORCH_VERSIONS)


def _gathering(answer: Any, group: Any, layers: list[Any], x: Tensor) -> Any:
    """Run the layers. Each is given as this rank's shard and the full weight's shape."""
    shards = [shard.requires_grad_() for shard, _ in layers]
    x.requires_grad_()
    with span("step"):
        with span("forward"):
            y = _chain(layers, x, lambda x, layer: answer.apply(x, *layer, group))
        y.sum().backward()
    return y.detach(), x.grad, [shard.grad for shard in shards]


def _run_linear(trial: Trial, *, group: RankGroup) -> tuple[Run, list[Any], list[Tensor], Tensor]:
    weights, x = _layers(trial, group=group)
    own = [
        ([(_rows(w, group.size)[member], tuple(w.shape)) for w in weights], mine)
        for member, mine in enumerate(x[0])
    ]
    run, results = _launch(trial, _gathering, own, group=group, bytes_per_peer=_nbytes(weights))
    return run, results, weights, x[0]


@linear.criterion("the output, on 4 ranks and in a smaller group", points=1)
def linear_output(trial: Trial) -> None:
    for group in FOUR, SUBGROUP:
        _, results, weights, x = _run_linear(trial, group=group)
        for own, (y, _, _) in zip(x, results):
            expect_close(y, _chain(weights, own), f"{group}: the output of 12 layers")


@linear.criterion("the gradients of x and of the shard", points=2, after=linear_output)
def linear_gradients(trial: Trial) -> None:
    for group in FOUR, SUBGROUP:
        _, results, weights, x = _run_linear(trial, group=group)
        *sums, of_x = _true_gradients(weights, x)
        ranks = len(results)
        for member, (_, got_x, got_shards) in enumerate(results):
            expect_close(got_x, of_x[member], f"{group}: x's gradient")
            alone = _true_gradients(weights, x[member])
            for full, own, got in zip(sums, alone, got_shards):
                total = _rows(full, ranks)[member]
                local = _rows(own, ranks)[member]
                mistakes = {
                    "That is the sum. Take the mean.": total,
                    "That is the local gradient. Include all ranks' tokens.": local,
                    "That is the local gradient / N. Include all ranks' tokens.": local / ranks,
                }
                hint = diagnose(mistakes)
                expect_close(got, total / ranks, f"{group}: a shard's gradient", hint)


@linear.criterion("frees the full weights", points=2, after=linear_gradients)
def linear_memory(trial: Trial) -> None:
    run, _, weights, _ = _run_linear(trial, group=FOUR)
    held = max(s.memory_after - s.memory_before for s in _spans(run, "forward"))
    share = held / _nbytes(weights)
    expect_memory(
        share < 0.25,
        f"4 ranks: the forward pass leaves {share:.0%} of the full weights in memory.\n"
        "Save the shard, and all-gather again in the backward pass.",
    )


@linear.criterion("three model transfers", points=1, after=linear_gradients)
def linear_bytes(trial: Trial) -> None:
    run, _, weights, _ = _run_linear(trial, group=FOUR)
    advice = "Two all-gathers and a reduce-scatter are enough. An all-reduce counts as two."
    _expect_transfers(run, "step", _nbytes(weights), 3, advice)
