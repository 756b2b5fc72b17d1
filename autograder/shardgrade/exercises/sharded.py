"""Checking a sharded function against its single-device baseline, on several groups of ranks.

A lesson yields one `RankCase` per rank for each of its cases. `ShardedCheck` runs the cases, and
adds the usual criteria: outputs, gradients, smaller groups, and bytes sent.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardgrade.criteria import Check, Criterion
from shardgrade.exercises.common import THREE, TWO, Answer, Mistakes, diagnose, is_sequence
from shardgrade.expect import Failure, expect, expect_close
from shardgrade.forbidden import refusal
from shardgrade.trial import Own, RankGroup, Trial
from shardlab.ranks import Run
from shardlab.trace import live_bytes, span
from shardlab.trace.lines import UNKNOWN

WORLDS = TWO, THREE
SUBGROUPS = RankGroup(ranks=4, members=(1, 2, 3)), RankGroup(ranks=4, members=(2,))
DIFFERENTIABLE = "torch.distributed.nn.functional"
TORCH_TENSOR_PARALLEL = ["torch.distributed.tensor.parallel"]
# Forbidden where the exercise is to write a collective with a backward. Others may use torch's.
TORCH_COLLECTIVES = [*TORCH_TENSOR_PARALLEL, DIFFERENTIABLE]


@dataclass
class RankCase:
    """One rank's inputs and expected results. The rank gets only `args` and `grad_output`."""

    name: str
    args: dict[str, Any]
    outputs: dict[str, Tensor]
    grad_output: Tensor | None = None  # the output's gradient, if backward is to run
    grads: dict[str, Tensor] = field(default_factory=dict)
    max_bytes: float = 0  # to send, in the forward and backward passes together
    mistakes: Mapping[str, Mistakes] = field(default_factory=dict)  # by output or argument
    # For gradients of which each rank has a partial sum: the expected total over the ranks.
    totals: dict[str, Tensor] = field(default_factory=dict)
    overflow: str = ""  # advice for a result that is not finite
    # For mistakes that have no single result: returns advice on a wrong output, or "".
    explain: Callable[[Tensor], str] | None = None


Cases = Callable[[Trial, int], Iterator[RankCase]]  # given a group size: by case, then by rank


def draw(trial: Trial, *shape: int) -> Tensor:
    """Draw a seeded normal tensor in float64."""
    return trial.randn(*shape, dtype=torch.float64)


def differentiate(
    function: Answer, inputs: dict[str, Tensor], grad_output: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return `function(**inputs)` and the gradient of each input, on a single device."""
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in inputs.items()}
    with torch.enable_grad():
        out = function(**leaves)
    grads = torch.autograd.grad(out, [*leaves.values()], grad_output)
    return out.detach(), dict(zip(leaves, grads))


def causal_attention(qkv: Tensor, head_dim: int, causal: bool = True) -> Tensor:
    q, k, v = (t.unflatten(-1, (-1, head_dim)).transpose(1, 2) for t in qkv.chunk(3, dim=-1))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)


def positionally(answer: Answer, args: dict[str, Any], group: Any) -> Any:
    return answer(*args.values(), group)


def _run_case(call: Answer, given: dict[str, Any], grad_output: Any, wanted: list[str]) -> Any:
    args = {name: a.clone() if torch.is_tensor(a) else a for name, a in given.items()}
    leaves = {name: args[name].requires_grad_() for name in wanted}
    args |= {name: leaf.clone() for name, leaf in leaves.items()}  # as a layer below would give
    grad = None if grad_output is None else grad_output.clone()
    before = live_bytes()
    out = call(args)
    saved = live_bytes() - before
    if grad is not None and torch.is_tensor(out) and out.requires_grad and out.shape == grad.shape:
        saved -= out.nbytes
        out.backward(grad)
    kept = {name: args[name].equal(a) for name, a in given.items() if torch.is_tensor(a)}
    return {
        "out": out,
        "grads": {name: leaf.grad for name, leaf in leaves.items()},
        "changed": [name for name in kept if not kept[name]],
        "grad_changed": grad is not None and not grad.equal(grad_output),
        "saved": saved,
    }


def _run(answer: Answer, group: Any, adapt: Answer, cases: list[Any]) -> list[Any]:
    found = []
    for number, own in enumerate(cases):
        with span(f"case {number}"):
            found.append(_run_case(lambda args: adapt(answer, args, group), *own))
    return found


@dataclass
class RankResult:
    """What one rank computed and communicated in one case."""

    where: str
    case: RankCase
    found: dict[str, Any]
    run: Run
    rank: int
    ranks: int
    span: str
    everyone: list[dict[str, Any]]  # what each rank of the group found

    @property
    def trace(self) -> Any:
        return self.run.trace.within(self.span)

    def calls(self, kind: str) -> list[Any]:
        return [call for call in self.trace.calls[self.rank] if call.kind == kind]

    def _hint(self, name: str, otherwise: str) -> Callable[[Any], str]:
        def hint(got: Any) -> str:
            if self.case.overflow and not torch.as_tensor(got).isfinite().all():
                return self.case.overflow
            advice = diagnose(self.case.mistakes.get(name, {}), rtol=1e-4)(got)
            if not advice and self.case.explain and name in self.case.outputs:
                advice = self.case.explain(got)
            return advice or otherwise

        return hint

    def expect_outputs(self, hint: str = "") -> None:
        """Compare the outputs. `hint` is for unknown mistakes, so it must not guess a cause."""
        out, names = self.found["out"], list(self.case.outputs)
        values = out if len(names) > 1 else [out]
        message = f"{self.where}: return ({', '.join(names)}), not {repr(out)[:60]}."
        expect(is_sequence(values, len(names)), message)
        for name in self.found["changed"]:
            raise Failure(f"{self.where}: the caller's `{name}` was changed. Work on a copy.")
        for value, (name, expected) in zip(values, self.case.outputs.items()):
            expect_close(value, expected, f"{self.where}: {name}", self._hint(name, hint))

    def expect_gradients(self, hint: str = "") -> None:
        for name, expected in self.case.grads.items():
            got = self.found["grads"][name]
            expect(
                got is not None,
                f"{self.where}: no gradient reached `{name}`. Autograd does not follow a value "
                "through `detach` or through a collective's buffer.",
            )
            what = f"{self.where}: the gradient of `{name}`"
            expect_close(got, expected, what, self._hint(name, hint))
        for name, expected in self.case.totals.items():
            terms = [found["grads"][name] for found in self.everyone]
            message = f"{self.where}: no gradient reached `{name}` on some rank."
            expect(all(term is not None for term in terms), message)
            what = f"{self.where}: the sum of the ranks' gradients of `{name}`"
            expect_close(torch.stack(terms).sum(0), expected, what, self._hint(name, ""))
        message = f"{self.where}: backward changed the incoming gradient. Work on a copy."
        expect(not self.found["grad_changed"], message)


@dataclass(kw_only=True, eq=False)
class ShardedCheck(Check):
    """A check that runs `cases`. On a rank, `adapt(answer, args, group)` calls the answer."""

    cases: Cases
    adapt: Answer = positionally
    # The criterion on gradients, or else the one on values. Criteria of cost are judged after it.
    correct: Criterion = field(init=False, repr=False)

    def results(self, trial: Trial, worlds: Sequence[RankGroup] = WORLDS) -> Iterator[RankResult]:
        for group in worlds:
            trial.rewind()  # so that every criterion that asks for this world shares its launch
            parts = list(self.cases(trial, group.size))
            cases = [parts[at : at + group.size] for at in range(0, len(parts), group.size)]
            by_member = [
                [(part.args, part.grad_output, [*part.grads, *part.totals]) for part in by_rank]
                for by_rank in zip(*cases)
            ]
            # Ask for only an eighth of the limit: that covers both passes, and an answer may
            # have only its forward right.
            travels = int(sum(part.max_bytes for part in parts) / 8)
            own = Own(by_member, group.members)
            run = trial.launch_group(_run, self.adapt, own, group=group, travels=travels)
            self._expect_own_calls(run)
            for number, by_rank in enumerate(cases):
                everyone = [run.results[rank][number] for rank in group.members]
                for rank, part, found in zip(group.members, by_rank, everyone):
                    where, name = f"{part.name}, {group}, rank {rank}", f"case {number}"
                    yield RankResult(where, part, found, run, rank, group.size, name, everyone)

    def _expect_own_calls(self, run: Run) -> None:
        """Refuse a message that no line of the answer sent: it is a built-in collective's backward.

        torch has too many differentiable collectives to forbid each one by name.
        """
        for call in (call for calls in run.trace.calls for call in calls if call.sent):
            message = refusal(f"Its backward {call.kind} is torch's, so a built-in collective")
            expect(call.line != UNKNOWN or DIFFERENTIABLE not in self.forbid, message)

    def values(
        self, title: str, points: float, hint: str = "", groups: Sequence[RankGroup] = WORLDS
    ) -> None:
        def test(trial: Trial) -> None:
            for result in self.results(trial, groups):
                result.expect_outputs(hint)

        self.correct = self.criterion(title, points)(test)

    def gradients(self, points: float, hint: str = "") -> None:
        def test(trial: Trial) -> None:
            for result in self.results(trial):
                result.expect_gradients(hint)

        self.correct = self.criterion("gradients", points, self.correct)(test)

    def subgroups(self, points: float, after: Criterion | None = None) -> None:
        def test(trial: Trial) -> None:
            for result in self.results(trial, SUBGROUPS):
                # A world of three has passed, so if a group of three fails, `group` is the cause.
                advice = "Do you pass `group` to get_rank, get_world_size and every collective?"
                hint = advice if result.ranks > 1 else ""
                result.expect_outputs(hint)
                result.expect_gradients(hint)

        title = "works in a smaller group, and in a group of one rank"
        self.criterion(title, points, after or self.correct)(test)

    def bytes_sent(
        self, points: float, advice: str, cause: Callable[[RankResult], str] | None = None
    ) -> Criterion:
        """Add a criterion for `max_bytes`. Its hint is `cause(result)`, or else `advice`."""

        def test(trial: Trial) -> None:
            for result in self.results(trial):
                sent, budget = result.trace.bytes_sent[result.rank], round(result.case.max_bytes)
                if sent > budget + 8:  # the ring formula rounds
                    why = (cause and cause(result)) or advice
                    raise Failure(
                        f"{result.where}: sent {sent:,} bytes, and the limit is {budget:,}.\n{why}"
                    )

        return self.criterion("bytes sent", points, self.correct)(test)


def apply_operator(answer: Answer, args: dict[str, Any], group: Any) -> Any:
    """Call an answer that returns two operators, and apply the one that `args["which"]` selects."""
    pair = answer(group)
    if not (is_sequence(pair, 2) and all(map(callable, pair))):
        return f"not a pair of functions but {repr(pair)[:30]}"
    return pair[args["which"]](args["x"])
