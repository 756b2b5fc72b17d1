"""Lesson 07: weight versions in a pipeline that is never flushed."""

import gc
import math
from collections import deque
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from shardgrade.criteria import Check
from shardgrade.exercises.common import Answer, diagnose, is_close
from shardgrade.exercises.pipelines import TORCH_PIPELINING, brief
from shardgrade.expect import expect, expect_close, expect_memory
from shardgrade.trial import Trial
from shardlab.trace import live_bytes

LESSON = "07_pipedream"
WIDTH, RATE, DECAY = 64, 0.05, 0.2  # the decay shows whether the optimizer took the step
DEEP = 8  # microbatches in flight, in the run whose snapshots are counted
COPY = 2 * WIDTH * WIDTH * 4  # bytes in one version of the stage

seen = Check(name="version_seen", lesson=LESSON)


def _version(method: str, microbatch: int, later_ranks: int, m: int) -> int:
    lag = {"flush": 0, "stash": later_ranks, "2bw": m}[method]
    return max(0, microbatch - lag) // m


def _expect_versions(trial: Trial, method: str, advice: str) -> None:
    shapes = [(2, 2), (4, 4), (trial.vary(3, 5), 6)]
    cases = [
        (method, microbatch, rank, p, 1 if method == "stash" else m)
        for p, m in shapes
        for rank, microbatch in product(range(p), range(20))
    ]
    for (_, microbatch, rank, p, m), got in zip(cases, trial.call(cases)):
        expected = _version(method, microbatch, p - rank - 1, m)
        hint = "Return an int." if not isinstance(got, int) else advice
        if isinstance(got, int) and got < 0:
            hint = "No version comes before 0."
        expect(
            isinstance(got, int) and got == expected,
            f"{method}, p = {p}, m = {m}: microbatch {microbatch} on rank {rank} sees "
            f"{brief(got)}, expected {expected}.\n{hint}",
        )


@seen.criterion("the versions are right with a flush", points=1)
def flushed(trial: Trial) -> None:
    _expect_versions(trial, "flush", "How many whole batches come before this microbatch?")


@seen.criterion("the versions are right with weight stashing", points=1)
def stashed(trial: Trial) -> None:
    advice = "Count the backward passes that this rank runs before this forward pass."
    _expect_versions(trial, "stash", advice)


@seen.criterion("the versions are right with 2BW", points=1)
def buffered(trial: Trial) -> None:
    advice = "Every rank is one update behind the version that a flush would give."
    _expect_versions(trial, "2bw", advice)


def _mark(weight: Any) -> tuple[float, ...]:
    return tuple(weight.detach()[0].tolist())


def _snapshots(weight: Any, versions: set[tuple[float, ...]]) -> int:
    """Count the live copies of any version of `weight`. Counting bytes would include gradients."""
    tensors = (t for t in gc.get_objects() if type(t) in (Tensor, nn.Parameter))
    alike = (t for t in tensors if t.shape == weight.shape and not t.is_meta)
    return len({t.data_ptr() for t in alike if _mark(t) in versions} - {weight.data_ptr()})


def _stream(
    answer: Answer, weights: Tensor, inputs: Tensor, depth: int, extra: tuple
) -> dict[str, Any]:
    """1F1B as one rank sees it, with `depth` microbatches in flight. The loss is ½‖y‖²."""
    stage = nn.Sequential(nn.Linear(WIDTH, WIDTH, False), nn.Tanh(), nn.Linear(WIDTH, WIDTH, False))
    stage.load_state_dict({"0.weight": weights[0], "2.weight": weights[1]})
    before = live_bytes()
    optimizer = torch.optim.SGD(stage.parameters(), lr=RATE, weight_decay=DECAY)
    wrapped, versions = answer(stage, optimizer, *extra), {_mark(stage[0].weight)}
    flying: deque[tuple[Tensor, Tensor]] = deque()
    report: dict[str, Any] = {"outputs": [], "input gradients": [], "copies": []}
    for turn in range(len(inputs) + depth - 1):
        if turn < len(inputs):
            x = inputs[turn].clone().requires_grad_()
            flying.append((x, wrapped(x)))
            report["outputs"].append(flying[-1][1].tolist())
        if turn >= depth - 1:
            x, y = flying.popleft()
            y.backward(y.detach())
            report["input gradients"].append(None if x.grad is None else x.grad.tolist())
            del x, y
            wrapped.after_backward()
            report["copies"].append((live_bytes() - before) / COPY)
            versions.add(_mark(stage[0].weight))
    report["snapshots"] = _snapshots(stage[0].weight, versions) if depth == DEEP else None
    return report | {"weights": torch.stack([param.detach() for param in stage.parameters()])}


_BAD_UPDATE = (
    "No version gives that, so an update on the way to version {} went wrong. Each applies its own "
    "gradients, once, to the newest weights, by optimizer.step."
)


def _mixed_versions(history: list[Tensor], used: Tensor, x: Tensor, got: Tensor) -> str:
    """A hint, if `got` is x's gradient from `used`'s activations and the newest weights."""
    hidden = (used[0] @ x).tanh()
    undecayed = history[-1] + RATE * DECAY * history[max(0, len(history) - 2)]  # a step by hand
    for first, second in history[-1], undecayed:
        mixed = ((used[1] @ hidden) @ second * (1 - hidden**2)) @ first
        if is_close(got, mixed, atol=1e-4):
            return "That backward pass used newer weights than its forward pass."
    return ""


def _expect_delayed(trial: Trial, method: str, depth: int, m: int, count: int) -> dict[str, Any]:
    """Compare a run with a simulation of the delayed updates, and return its report."""
    weights, inputs = trial.randn(2, WIDTH, WIDTH) / WIDTH**0.5, trial.randn(count, WIDTH) / 2
    case, extra = f"{depth} in flight", () if method == "stash" else (m,)
    if extra:
        case += f", m = {m}"
    report = trial.launch(_stream, weights, inputs, depth, extra, ranks=1, case=case).results[0]

    def output(version: Tensor, x: Tensor) -> Tensor:
        return version[1] @ (version[0] @ x).tanh()

    history, total = [weights], torch.zeros_like(weights)
    for i, x in enumerate(inputs):
        number = _version(method, i, depth - 1, m)
        stale = f"That comes from version {{}}, and it should see version {number}."
        outputs = {stale.format(other): output(w, x) for other, w in enumerate(history)}
        which = diagnose(outputs, _BAD_UPDATE.format(number) if number else "", atol=1e-4)
        version, x = history[number].clone().requires_grad_(), x.clone().requires_grad_()
        y = output(version, x)
        y.backward(y.detach())
        got = torch.tensor(report["outputs"][i])
        expect_close(got, y, f"{case}: the output for microbatch {i}", which, 1e-3, 1e-4)
        dx = report["input gradients"][i]
        mixed = partial(_mixed_versions, history, version.detach(), x.detach())
        what = f"{case}: the input gradient for microbatch {i}"
        expect_close(dx and torch.tensor(dx), x.grad, what, mixed, 1e-3, 1e-4)
        total = total + version.grad
        if (i + 1) % m == 0:
            history.append(history[-1] - RATE * (total + DECAY * history[-1]))
            total = torch.zeros_like(weights)
    advice = "The optimizer must update the stage's own parameters, which are the newest version."
    expect_close(report["weights"], history[-1], f"{case}: the final weight", advice, 1e-3, 1e-4)
    return report


stash = Check(name="WeightStash", lesson=LESSON, forbid=TORCH_PIPELINING)


@stash.criterion("each backward pass uses the weights of its forward pass", points=3)
def stashes(trial: Trial) -> None:
    _expect_delayed(trial, "stash", trial.vary(3, 4), 1, 16)
    _expect_delayed(trial, "stash", 1, 1, 3)


@stash.criterion("a version is freed after its backward pass", points=1, after=stashes)
def drops(trial: Trial) -> None:
    depth = trial.vary(3, 4)
    copies = max(_expect_delayed(trial, "stash", depth, 1, 16)["copies"])
    expect_memory(
        copies < depth + 2.5,
        f"With {depth} in flight it held {copies:.0f} more copies of the weights or their "
        "gradients. Is an old version kept after its backward?",
    )


double = Check(name="DoubleBuffer", lesson=LESSON, forbid=TORCH_PIPELINING)


@double.criterion("each update uses gradients that are one version old", points=3)
def doubles(trial: Trial) -> None:
    _expect_delayed(trial, "2bw", 2, m := trial.vary(2, 3), 5 * m)
    _expect_delayed(trial, "2bw", 1, 4, 16)


@double.criterion("at most two snapshots are kept at any time", points=2, after=doubles)
def two_versions(trial: Trial) -> None:
    report = _expect_delayed(trial, "2bw", DEEP, DEEP, 8 * DEEP)
    copies = max(report["copies"])
    expect_memory(
        copies < 5.5,  # two versions, and a gradient for each of them and for the stage
        f"With {DEEP} in flight it held {copies:.0f} more copies of the weights or their "
        "gradients. Microbatches must share a version, and an old one must be dropped.",
    )
    expect(
        report["snapshots"] <= 2,
        f"After 8 updates it holds {report['snapshots']} snapshots, not 2. Which versions can a "
        "microbatch still need?",
    )


rate = Check(name="largest_stable_rate", lesson=LESSON)


def _expect_rates(trial: Trial, cases: list[tuple[float, int]]) -> None:
    def limit(curvature: float, delay: float) -> float:
        return 2 / curvature * math.sin(math.pi / (4 * delay + 2))

    for (curvature, delay), got in zip(cases, trial.call(cases)):
        mistakes = {
            "That ignores the delay.": limit(curvature, 0),
            "That is the limit for a delay one shorter.": limit(curvature, delay - 1),
            "That is the limit for a delay one longer.": limit(curvature, delay + 1),
            "That is the limit for a curvature of 1.": limit(1, delay),
        }
        right = limit(curvature, delay)
        close = "That is close. Near the limit θ changes slowly, so a run must be long enough."
        hint = diagnose(mistakes, close if is_close(got, right, 0.25, 0) else "", rtol=0.02, atol=0)
        what = f"The rate for curvature {curvature:g} and delay {delay}"
        expect_close(got, right, what, hint, rtol=0.02, atol=0)


@rate.criterion("the result is within 2% for delays from 0 to 3", points=2)
def short_delays(trial: Trial) -> None:
    _expect_rates(trial, [(trial.rng.randint(5, 30) / 4, delay) for delay in range(4)])


@rate.criterion("long delays, and small or large curvatures, work", points=1, after=short_delays)
def long_delays(trial: Trial) -> None:
    _expect_rates(trial, [(0.01, trial.vary(7, 8, 9)), (500.0, trial.vary(15, 13, 14))])
