"""Helpers for the pipeline lessons: checking a schedule, and checking a training step."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from shardgrade.exercises.common import Answer, diagnose, is_sequence
from shardgrade.expect import Failure, expect, expect_close
from shardgrade.trial import Own, Trial
from shardlab.model import IGNORE
from shardlab.schedule import Schedule, ScheduleError, Simulation, simulate
from shardlab.trace import Trace, span

STEP_CALLS = ("send", "recv", "barrier")  # the barrier is the drivers' own
TORCH_PIPELINING = ["torch.distributed.pipelining"]
SEQ, WIDTH, VOCAB = 3, 32, 7
_PASS = "a pass through the stage"
RowHint = str | Callable[[Sequence[Any], int], str]  # or a function of the rows, and of m
Problem = tuple[list[dict], Tensor, Tensor, int]  # weights by rank, tokens, targets, microbatches


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 100 else text[:97] + "..."


def leading_forwards(row: Sequence[str]) -> int:
    """Count a rank's forward passes before its first backward pass: the warm-up, plus one."""
    return next((place for place, action in enumerate(row) if "F" not in action), len(row))


def warmup_too_long(rows: Sequence[Sequence[str]], m: int) -> str:
    """Return a hint if a rank starts with more forward passes than there are microbatches."""
    overruns = any(leading_forwards(row) > m for row in rows)
    return "Can the warm-up be longer than there are microbatches?" if overruns else ""


def simulated(
    rows: Sequence[Any], case: str, m: int, stages: int, hint: RowHint = ""
) -> Simulation:
    """Simulate the ranks' schedules with unit costs. Raise `Failure` if they are not valid."""
    for rank, row in enumerate(rows):
        example = f'a list of strings such as ["{rank}F0", "{rank}B0"]'
        message = f"{case}: rank {rank}'s schedule is {brief(row)}, not {example}."
        expect(is_sequence(row, of=str), message)
    hint = hint(rows, m) if callable(hint) else hint
    try:
        result = simulate(Schedule.parse(rows))
    except ScheduleError as error:
        raise Failure(f"{case}: {error}.\n{hint}".strip()) from None
    found = result.schedule.stages, result.schedule.microbatches
    expect(
        found == (stages, m),
        f"{case}: the schedule has {found[0]} stages and {found[1]} microbatches, not {stages} and "
        f"{m}.\n{hint}".strip(),
    )
    return result


def rows_of(trial: Trial, shapes: Sequence[tuple[int, ...]]) -> Iterator[list[Any]]:
    """For each shape `(ranks, ...)`, yield the list of `answer(rank, ranks, ...)` for all ranks."""
    rows = iter(trial.call([(rank, *shape) for shape in shapes for rank in range(shape[0])]))
    return ([next(rows) for _ in range(shape[0])] for shape in shapes)


def one_stage_per_rank(
    trial: Trial, shapes: Sequence[tuple[int, int]], hint: RowHint = ""
) -> Iterator[tuple[str, Simulation]]:
    for (p, m), rows in zip(shapes, rows_of(trial, shapes)):
        case = f"p = {p}, m = {m}"
        result = simulated(rows, case, m, p, hint)
        for rank, held in enumerate(result.schedule.placement):
            expect(held == (rank,), f"{case}: rank {rank} runs stages {held}, not stage {rank}.")
        alone = all(len(slot) == 1 for row in result.schedule.rows for slot in row)
        expect(alone, f"{case}: this schedule has no overlapped pairs.")
        yield case, result


class ToyStage(nn.Module):
    """One tanh layer, after an embedding on the first rank and before a head on the last."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterDict({name: value.clone() for name, value in weights.items()})
        self.order = ""  # an F or a B for each pass through it

    def forward(self, x: Tensor) -> Tensor:
        self._note("F")
        if "embedding" in self.weights:
            x = F.embedding(x, self.weights["embedding"])
        x = F.linear(x, self.weights["weight"], self.weights["bias"])
        if x.requires_grad:
            x.register_hook(lambda _grad: self._note("B"))
        return F.linear(x.tanh(), self.weights["head"]) if "head" in self.weights else x.tanh()

    def _note(self, kind: str) -> None:
        with span(_PASS):  # shows its order among the rank's messages
            self.order += kind


class Step(NamedTuple):
    """One call of a step function. `microbatches` is None where the function takes none."""

    batch: int
    microbatches: int | None = None
    padded: bool = False
    accumulates: bool = False  # every .grad holds ones beforehand

    def __str__(self) -> str:
        m = self.microbatches
        cut = f" in {m} microbatch{'es' * (m != 1)}" if m else ""
        return f"a {'padded ' * self.padded}batch of {self.batch}{cut}"


class RankStep(NamedTuple):
    """What one rank did in one step."""

    case: str
    step: Step
    rank: int
    ranks: int
    order: str
    sent: list[int]  # the bytes of each message
    memory: int  # the peak, over what it held before
    events: str  # in order: "." for a pass, "s" for a send posted, "r" for a receive waited for
    returned: Any


def _take_steps(answer: Answer, weights: dict, steps: list[tuple]) -> list[tuple]:
    dist.barrier()  # on NCCL, a batch may not be a group's first call unless every rank is in it
    results = []
    for number, (tokens, targets, m, accumulates) in enumerate(steps):
        stage = ToyStage(weights)
        for param in stage.parameters():
            param.grad = torch.ones_like(param) if accumulates else None
        with span(f"step {number}"):
            loss = answer(stage, tokens, targets, *([] if m is None else [m]), WIDTH)
        grads = {name: param.grad for name, param in stage.weights.items()}
        results.append((loss.detach() if isinstance(loss, Tensor) else loss, grads, stage.order))
    return results


def _single_device(
    weights: list[dict], tokens: Tensor, targets: Tensor, m: int, mistake: str = ""
) -> tuple[Tensor, list[dict[str, Tensor]]]:
    """Return the baseline's loss and each stage's gradients, or those of a known `mistake`."""
    stages = [ToyStage(own) for own in weights]
    logits = nn.Sequential(*stages)(tokens)
    losses = F.cross_entropy(logits.mT, targets, ignore_index=IGNORE, reduction="none")
    sums = torch.stack([part.sum() for part in losses.tensor_split(m)])
    counts = torch.stack([(part != IGNORE).sum() for part in targets.tensor_split(m)])
    loss = {
        "": sums.sum() / counts.sum(),
        "sum": sums.sum(),
        "padding": sums.sum() / targets.numel(),
        "sum of means": (sums / counts).sum(),
        "mean of means": (sums / counts).mean(),
        "last": sums[-1] / counts.sum(),
    }[mistake]
    loss.backward()
    return loss.detach(), [{name: p.grad for name, p in s.weights.items()} for s in stages]


_MISTAKES = {
    "sum": "That comes from the sum over tokens. Divide before backward, not only when reporting.",
    "padding": "That counts the padding. Divide by the number of targets that are not IGNORE.",
    "sum of means": "That adds the microbatches' means. Divide by the whole batch's real tokens.",
    "mean of means": "That is a mean of means, which is wrong when token counts differ.",
    "last": "That is only the last microbatch. Are the earlier ones overwritten or zeroed?",
}


def expect_steps(trial: Trial, ranks: int, steps: Sequence[Step]) -> list[RankStep]:
    """Run the steps in one launch. Fail unless the losses and gradients match the baseline."""
    weights = [
        {"weight": trial.randn(WIDTH, WIDTH) / WIDTH**0.5, "bias": trial.randn(WIDTH) / 2}
        for _ in range(ranks)
    ]
    weights[0]["embedding"], weights[-1]["head"] = trial.randn(2, VOCAB, WIDTH).unbind()
    given = [(*_batch(trial, step), step.microbatches, step.accumulates) for step in steps]
    where = f"on {ranks} rank{'s' * (ranks > 1)}"
    travels = 2 * (ranks - 1) * sum(step.batch for step in steps) * SEQ * WIDTH * 4
    case = f"{steps[0]} {where}"
    run = trial.launch(_take_steps, Own(weights), given, ranks=ranks, case=case, travels=travels)

    outcomes = []
    for number, (step, (tokens, targets, m, _)) in enumerate(zip(steps, given)):
        case, trace = f"{step} {where}", run.trace.within(f"step {number}")
        results = [own[number] for own in run.results]
        _expect_step(case, step, results, (weights, tokens, targets, m or 1))
        for rank, (returned, _, order) in enumerate(results):
            sent = [call.nbytes for call in trace.calls[rank] if call.kind == "send"]
            whole = next(s for s in trace.spans[rank] if s.name == f"step {number}")
            memory = whole.peak_memory - whole.memory_before
            events = _events(trace, rank)
            outcome = RankStep(case, step, rank, ranks, order, sent, memory, events, returned)
            outcomes.append(outcome)
    return outcomes


def _events(trace: Trace, rank: int) -> str:
    events = [(s.start, ".") for s in trace.spans[rank] if s.name == _PASS]
    events += [(c.start, "s") for c in trace.calls[rank] if c.kind == "send"]
    events += [(c.waited or c.start, "r") for c in trace.calls[rank] if c.kind == "recv"]
    return "".join(letter for _, letter in sorted(events))


def _batch(trial: Trial, step: Step) -> tuple[Tensor, Tensor]:
    tokens, targets = torch.randint(VOCAB, (2, step.batch, SEQ), generator=trial.generator)
    for row in range(step.batch // 2 if step.padded else 0):
        targets[row, 1 + row % 2 :] = IGNORE
    return tokens.clone(), targets.clone()


def _hint(problem: Problem, param: tuple[int, str] | None, otherwise: str, got: Any) -> str:
    """Diagnose a wrong loss, or a wrong gradient of `param`, which is a rank and a name."""
    mistakes = {}
    for mistake, advice in _MISTAKES.items():
        loss, grads = _single_device(*problem, mistake)
        mistakes[advice] = grads[param[0]][param[1]] if param else loss
    return diagnose(mistakes, otherwise)(got)


def _expect_step(case: str, step: Step, results: list[tuple], problem: Problem) -> None:
    loss, grads = _single_device(*problem)
    hint = partial(_hint, problem, None, "")
    expect_close(results[-1][0], loss, f"{case}: the last rank's loss", hint)
    for rank in reversed(range(len(results))):
        otherwise = (
            "The later stages are right. Each output here needs a backward pass, from the "
            "gradient of the next stage's input for the same microbatch."
            if rank < len(results) - 1
            else "The loss is right. Each microbatch's loss needs one backward."
        )
        for name, expected in grads[rank].items():
            got, what = results[rank][1][name], f"{case}: rank {rank}'s gradient of its {name}"
            expect(got is not None, f"{what} is None. Does a backward run through this stage?")
            if step.accumulates:
                add = ".grad held ones before the step. Add to it: never zero or rescale it."
                expect_close(got, expected + 1, what, add)
            else:
                expect_close(got, expected, what, partial(_hint, problem, (rank, name), otherwise))


def expect_boundary_bytes(outcomes: Sequence[RankStep]) -> None:
    """Fail if more than the activations and their gradients cross a stage boundary."""
    for case, step, rank, ranks, _, sent, *_ in outcomes:
        allowed = ((rank > 0) + (rank < ranks - 1)) * step.batch * SEQ * WIDTH * 4
        expect(
            sum(sent) <= allowed,
            f"{case}: rank {rank} sent {sum(sent):,} bytes, and {allowed:,} are enough.\n"
            "Send each activation forward once, and its gradient back once.",
        )
