"""What lessons 10 to 13 share: holding a function of each rank's slices against one process."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardgrade.criteria import Check, Criterion
from shardgrade.exercises.common import (
    THREE,
    TWO,
    Answer,
    Mistakes,
    diagnose,
    is_close,
    is_sequence,
)
from shardgrade.expect import Failure, expect, expect_close
from shardgrade.trial import Own, RankGroup, Trial
from shardgrade.tripwires import refusal
from shardlab.ranks import Run
from shardlab.trace import live_bytes, span
from shardlab.trace.lines import UNKNOWN

WORLDS = TWO, THREE
SUBGROUPS = RankGroup(ranks=4, members=(1, 2, 3)), RankGroup(ranks=4, members=(2,))
DIFFERENTIABLE = "torch.distributed.nn.functional"
TORCHS_LAYERS = ["torch.distributed.tensor.parallel"]
# Forbidden where the exercise is to write a collective with a backward. Others may use torch's.
TORCHS_OWN = [*TORCHS_LAYERS, DIFFERENTIABLE]


@dataclass
class RankCase:
    """One rank's side of one case. Only `args` and `upstream` are sent to it."""

    case: str
    args: dict[str, Any]
    outputs: dict[str, Tensor]
    upstream: Tensor | None = None  # the output's gradient, if backward is to run
    grads: dict[str, Tensor] = field(default_factory=dict)
    budget: float = 0  # bytes, forward and backward together
    mistakes: Mapping[str, Mistakes] = field(default_factory=dict)  # by output or argument
    # Gradients of which each rank finds only a term: what the ranks' terms must add up to.
    totals: dict[str, Tensor] = field(default_factory=dict)
    overflow: str = ""  # what to say of a result that is not finite
    # For mistakes that give no one value: what to say of a wrong output, or "".
    explain: Callable[[Tensor], str] | None = None


Cases = Callable[[Trial, int], list[list[RankCase]]]  # for so many ranks: by case, then by rank


def draw(trial: Trial, *shape: int) -> Tensor:
    return trial.randn(*shape, dtype=torch.float64)


def differentiate(
    function: Answer, inputs: dict[str, Tensor], upstream: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """The output and the gradients in one process."""
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in inputs.items()}
    with torch.enable_grad():
        out = function(**leaves)
    return out.detach(), dict(zip(leaves, torch.autograd.grad(out, [*leaves.values()], upstream)))


def causal_heads(qkv: Tensor, head_dim: int, causal: bool = True) -> Tensor:
    q, k, v = (t.unflatten(-1, (-1, head_dim)).transpose(1, 2) for t in qkv.chunk(3, dim=-1))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)


def same(got: Any, other: Tensor) -> bool:
    return is_close(got, other, rtol=1e-4)


def positionally(answer: Answer, args: dict[str, Any], group: Any) -> Any:
    return answer(*args.values(), group)


def _run_case(call: Answer, given: dict[str, Any], upstream: Any, wanted: list[str]) -> Any:
    args = {name: a.clone() if torch.is_tensor(a) else a for name, a in given.items()}
    leaves = {name: args[name].requires_grad_() for name in wanted}
    args |= {name: leaf.clone() for name, leaf in leaves.items()}  # as a layer below would give
    grad = None if upstream is None else upstream.clone()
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
        "grad_changed": grad is not None and not grad.equal(upstream),
        "saved": saved,
    }


def _run(answer: Answer, group: Any, adapt: Answer, cases: list[Any]) -> list[Any]:
    found = []
    for number, own in enumerate(cases):
        with span(f"case {number}"):
            found.append(_run_case(lambda args: adapt(answer, args, group), *own))
    return found


@dataclass
class Seen:
    """What one rank did with one case."""

    where: str
    part: RankCase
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
            if self.part.overflow and not torch.as_tensor(got).isfinite().all():
                return self.part.overflow
            advice = diagnose(self.part.mistakes.get(name, {}), rtol=1e-4)(got)
            if not advice and self.part.explain and name in self.part.outputs:
                advice = self.part.explain(got)
            return advice or otherwise

        return hint

    def expect_outputs(self, hint: str = "") -> None:
        """`hint` is shown for any fault that is not known, so it must name no cause."""
        out, names = self.found["out"], list(self.part.outputs)
        values = out if len(names) > 1 else [out]
        expect(
            is_sequence(values, len(names)),
            f"{self.where}: return ({', '.join(names)}), not {repr(out)[:60]}.",
        )
        for name in self.found["changed"]:
            raise Failure(f"{self.where}: the caller's `{name}` was changed. Work on a copy.")
        for value, (name, expected) in zip(values, self.part.outputs.items()):
            expect_close(value, expected, f"{self.where}: {name}", self._hint(name, hint))

    def expect_gradients(self, hint: str = "") -> None:
        for name, expected in self.part.grads.items():
            got = self.found["grads"][name]
            expect(
                got is not None,
                f"{self.where}: no gradient reached `{name}`. Autograd does not follow a value "
                "through `detach` or through a collective's buffer.",
            )
            what = f"{self.where}: the gradient of `{name}`"
            expect_close(got, expected, what, self._hint(name, hint))
        for name, expected in self.part.totals.items():
            terms = [found["grads"][name] for found in self.everyone]
            expect(
                all(term is not None for term in terms),
                f"{self.where}: no gradient reached `{name}` on some rank.",
            )
            what = f"{self.where}: the sum of the ranks' gradients of `{name}`"
            expect_close(torch.stack(terms).sum(0), expected, what, self._hint(name, ""))
        expect(
            not self.found["grad_changed"],
            f"{self.where}: backward changed the incoming gradient. Work on a copy.",
        )


@dataclass
class Bench:
    """An exercise's cases, and the criteria that nearly every such exercise has."""

    exercise: Check
    cases: Cases
    adapt: Answer = positionally

    def seen(self, trial: Trial, worlds: Sequence[RankGroup] = WORLDS) -> Iterator[Seen]:
        for group in worlds:
            trial.rewind()  # so that every criterion that asks for this world shares its launch
            cases = self.cases(trial, group.size)
            by_member = [
                [(part.args, part.upstream, [*part.grads, *part.totals]) for part in parts]
                for parts in zip(*cases)
            ]
            # Ask for only an eighth of the budget: that covers both passes, and an answer may
            # have only its forward right.
            travels = int(sum(part.budget for parts in cases for part in parts) / 8)
            own = Own(by_member, group.members)
            run = trial.launch_group(_run, self.adapt, own, group=group, travels=travels)
            self._expect_own_calls(run)
            for number, parts in enumerate(cases):
                everyone = [run.results[rank][number] for rank in group.members]
                for rank, part, found in zip(group.members, parts, everyone):
                    where, name = f"{part.case}, {group}, rank {rank}", f"case {number}"
                    yield Seen(where, part, found, run, rank, group.size, name, everyone)

    def _expect_own_calls(self, run: Run) -> None:
        """Refuse a message that no line of the answer sent: it is a built-in collective's backward.

        torch has too many such collectives to forbid each by name.
        """
        for call in (call for calls in run.trace.calls for call in calls if call.sent):
            expect(
                call.line != UNKNOWN or DIFFERENTIABLE not in self.exercise.forbid,
                refusal(f"Its backward {call.kind} is torch's, so a built-in collective"),
            )

    def values(
        self, title: str, points: float, hint: str = "", groups: Sequence[RankGroup] = WORLDS
    ) -> Criterion:
        def test(trial: Trial) -> None:
            for seen in self.seen(trial, groups):
                seen.expect_outputs(hint)

        return self.exercise.criterion(title, points=points)(test)

    def gradients(self, points: float, after: Criterion, hint: str = "") -> Criterion:
        def test(trial: Trial) -> None:
            for seen in self.seen(trial):
                seen.expect_gradients(hint)

        return self.exercise.criterion("gradients", points=points, after=after)(test)

    def subgroups(self, points: float, after: Criterion) -> Criterion:
        def test(trial: Trial) -> None:
            for seen in self.seen(trial, SUBGROUPS):
                # A world of three has passed, so if a group of three fails, `group` is the cause.
                hint = (
                    "Do you pass `group` to get_rank, get_world_size and every collective?"
                    if seen.ranks > 1
                    else ""
                )
                seen.expect_outputs(hint)
                seen.expect_gradients(hint)

        title = "works in a smaller group, and in a group of one rank"
        return self.exercise.criterion(title, points=points, after=after)(test)

    def bytes_sent(
        self,
        points: float,
        after: Criterion,
        advice: str,
        cause: Callable[[Seen], str] | None = None,
    ) -> Criterion:
        """`advice` restates the budget. `cause` says what the trace shows to be wrong, or ""."""

        def test(trial: Trial) -> None:
            for seen in self.seen(trial):
                sent, budget = seen.trace.bytes_sent[seen.rank], round(seen.part.budget)
                if sent > budget + 8:  # the ring formula rounds
                    why = (cause and cause(seen)) or advice
                    raise Failure(
                        f"{seen.where}: sent {sent:,} bytes, and the limit is {budget:,}.\n{why}"
                    )

        return self.exercise.criterion("bytes sent", points=points, after=after)(test)


def pair_of(answer: Answer, args: dict[str, Any], group: Any) -> Any:
    """For an answer that returns two operators: apply the one that `args` names."""
    pair = answer(group)
    if not (is_sequence(pair, 2) and all(map(callable, pair))):
        return f"not a pair of functions but {repr(pair)[:30]}"
    return pair[args["which"]](args["x"])
