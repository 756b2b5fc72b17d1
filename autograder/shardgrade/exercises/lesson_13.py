"""Lesson 13: routing tokens to experts on other ranks, load balancing, and expert gradients."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardgrade.criteria import Check
from shardgrade.exercises.common import Answer, diagnose, is_sequence
from shardgrade.exercises.sharded import (
    TORCH_COLLECTIVES,
    TORCH_TENSOR_PARALLEL,
    RankCase,
    ShardedCheck,
    differentiate,
    draw,
)
from shardgrade.expect import expect, expect_close
from shardgrade.trial import Own, Trial

LESSON = "13_expert_parallel"

router = Check(name="route", lesson=LESSON, forbid=["shardlab.model.moe"])


def _route(answer: Answer, x: Tensor, weight: Tensor, top_k: int) -> Any:
    leaves = x.requires_grad_(), weight.requires_grad_()
    found = answer(*leaves, top_k)
    if not is_sequence(found, 3):
        return None

    def gradients(value: Any) -> Any:
        if not getattr(value, "requires_grad", False):
            return None, None
        loss = value.square().sum()
        return torch.autograd.grad(loss, leaves, retain_graph=True, allow_unused=True)

    return *found, gradients(found[0]), gradients(found[2])


def _reference_route(x: Tensor, weight: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    probabilities = (x @ weight.T).softmax(-1)
    gates, chosen = probabilities.topk(top_k)
    return gates, chosen, len(weight) * probabilities.mean(0)[chosen].mean()


def _routings(trial: Trial) -> Iterator[tuple[str, Any, Any]]:
    for top_k in (2, 1):
        x, weight = draw(trial, trial.vary(10, 9, 13), 5).abs(), draw(trial, 6, 5)
        weight[-1] = -3  # so that no token chooses the last expert
        got = trial.launch(_route, x, weight, top_k, ranks=1, case=f"top {top_k}").results[0]
        expect(got is not None, "Return three values: (gates, chosen, balance).")
        with torch.enable_grad():
            expected = _route(_reference_route, x.clone(), weight.clone(), top_k)
        yield f"top {top_k} of 6", got, expected


@router.criterion("gates and chosen experts", points=1)
def routes(trial: Trial) -> None:
    for case, got, (gates, chosen, *_) in _routings(trial):
        expect_close(got[1], chosen, f"{case}: chosen", "The most probable expert comes first.")
        advice = "These add up to 1. Take the softmax over all the experts, before choosing."
        normalized = gates / gates.sum(-1, keepdim=True)
        hint = diagnose({advice: normalized}, "A gate is the expert's probability.")
        expect_close(got[0], gates, f"{case}: gates", hint)


@router.criterion("the auxiliary loss", points=1, after=routes)
def balances(trial: Trial) -> None:
    rule = "It is E times the sum, over experts, of share of the assignments × mean probability."
    by_t = "That is top_k times too large. Divide each load by the T * k assignments, and not by T."
    for case, got, (_, chosen, balance, *_) in _routings(trial):
        hint = diagnose({by_t: balance * chosen.size(1)}, rule)
        expect_close(got[2], balance, f"{case}: balance", hint)


@router.criterion("gradients reach the router's weight and x", points=2, after=balances)
def learns(trial: Trial) -> None:
    for case, got, expected in _routings(trial):
        for source, found, wanted in zip(("gates", "balance"), got[3:], expected[3:]):
            for name, value, grad in zip(("x", "weight"), found, wanted):
                what = f"{case}: the gradient of {name} through {source}"
                expect(value is not None, f"{what} is missing, so the router cannot learn from it.")
                expect_close(value, grad, what, "Is part of it detached?")


def _exchange_cases(trial: Trial, p: int) -> Iterator[RankCase]:
    for case, first_sends, last_receives in [
        ("uneven counts", True, True),
        ("the first rank sends nothing", False, True),
        ("the last rank gets nothing", True, False),
    ]:
        counts = torch.randint(1, 4, (p, p), generator=trial.generator)  # by sender, then receiver
        counts[0, -1] += 3
        if not first_sends:
            counts[0] = 0
        if not last_receives:
            counts[:, -1] = 0
        rows = [draw(trial, 3, int(n)).T for n in counts.sum(1)]
        grads = [draw(trial, 3, int(n)).T for n in counts.sum(0)]

        def moved(by_rank: list[Tensor], table: Tensor, rank: int) -> Tensor:
            return torch.cat([t.split(row.tolist())[rank] for t, row in zip(by_rank, table)])

        for rank in range(p):
            send, receive = counts[rank].tolist(), counts[:, rank].tolist()
            args = {"rows": rows[rank], "send": send, "receive": receive}
            outputs, back = {"the result": moved(rows, counts, rank)}, moved(grads, counts.T, rank)
            budget = (sum(send) + sum(receive) - 2 * send[rank]) * 3 * 8
            yield RankCase(case, args, outputs, grads[rank], {"rows": back}, budget)


moving = ShardedCheck(
    name="exchange", lesson=LESSON, forbid=TORCH_COLLECTIVES, cases=_exchange_cases
)
moving.values("the rows that arrive", points=1, hint="They come in order of their senders.")
moving.gradients(points=2, hint="Each gradient goes back to where its row came from.")
moving.subgroups(points=1)
moving.bytes_sent(points=1, advice="Send each row to its one rank, without padding.")


def _moe_output(chosen: Tensor, x: Tensor, gates: Tensor, up: Tensor, down: Tensor) -> Tensor:
    hidden = F.gelu(torch.einsum("nh,nkih->nki", x, up[chosen]), approximate="tanh")
    return torch.einsum("nk,nki,nkhi->nh", gates, hidden, down[chosen])


def _is_gated_sum(row: Tensor, gates: Tensor, outputs: Tensor) -> bool:
    """Whether some choice of one of `outputs` for each gate adds up to `row`."""
    sums = torch.zeros_like(row)[None]
    for gate in gates:
        sums = (sums[:, None] + gate * outputs).flatten(0, 1)
    return bool(torch.isclose(sums, row, rtol=1e-4, atol=1e-5).all(-1).any())


def _mixed_up(chosen: Tensor, full: dict[str, Tensor], mine: Tensor, got: Tensor) -> str:
    """Return advice if the output consists of the right rows in the wrong order."""
    hidden = F.gelu(torch.einsum("nh,eih->nei", full["x"], full["up"]), approximate="tanh")
    outputs = torch.einsum("nei,ehi->neh", hidden, full["down"])  # by token, then by expert
    assignments = outputs[torch.arange(len(chosen))[:, None], chosen].flatten(0, 1)
    tokens = list(zip(got.double(), full["gates"][mine], outputs[mine]))
    if all(_is_gated_sum(row, gates, assignments) for row, gates, _ in tokens):
        return "The experts' outputs are right, but the order of the rows is not. Undo each sort."
    if all(_is_gated_sum(row, gates, own) for row, gates, own in tokens):
        return "Tokens went to the wrong experts. Rows arrive grouped by sender, not by expert."
    return ""


def _own_part(full: dict[str, Tensor], mine: Tensor, rank: int, p: int) -> dict[str, Any]:
    """Select a rank's tokens of `x` and `gates`, and its experts of the weights."""
    return {n: t[mine] if n in ("x", "gates") else t.chunk(p)[rank] for n, t in full.items()}


def _layer_cases(trial: Trial, p: int) -> Iterator[RankCase]:
    own, h = 3, trial.vary(8, 6, 10)
    for case, top_k, tokens_on_rank_0, experts_in_use in [
        ("top 2", 2, 5, own * p),
        ("top 1, and rank 0 has no token", 1, 0, own * p),
        ("top 2, all to the first two experts", 2, 5, 2),
    ]:
        sizes = [tokens_on_rank_0, *(5 + rank for rank in range(1, p))]
        n = sum(sizes)
        choices = draw(trial, n, experts_in_use)
        chosen, grad_output = choices.topk(top_k).indices, draw(trial, n, h)
        full = {"x": draw(trial, n, h), "gates": draw(trial, n, top_k).abs()}
        full |= {"up": draw(trial, own * p, 12, h), "down": draw(trial, own * p, h, 12)}
        out, grads = differentiate(lambda c=chosen, **w: _moe_output(c, **w), full, grad_output)
        ungated = _moe_output(chosen, **full | {"gates": torch.ones_like(full["gates"])})
        home = torch.arange(p).repeat_interleave(torch.tensor(sizes))[:, None]
        for rank in range(p):
            mine = home[:, 0] == rank
            args, wanted = _own_part(full, mine, rank, p), _own_part(grads, mine, rank, p)
            args = {"x": args.pop("x"), "gates": args.pop("gates"), "chosen": chosen[mine], **args}
            travelling = int(((home == rank) != (chosen // own == rank)).sum())
            # Beside its h numbers, each row may carry two more, such as its expert and its gate.
            budget = 8 * (2 * travelling * (h + 2) + p * p * own)
            known = {"the output": {"The gates were not applied.": ungated[mine]}}
            outputs = {"the output": out[mine]}
            part = RankCase(case, args, outputs, grad_output[mine], wanted, budget, known)
            part.explain = partial(_mixed_up, chosen, full, mine)
            yield part


layer = ShardedCheck(
    name="expert_layer", lesson=LESSON, forbid=TORCH_TENSOR_PARALLEL, cases=_layer_cases
)
layer.values("the output, also when a rank or an expert has no token", points=3)
layer.gradients(points=2)
layer.subgroups(points=1)
layer.bytes_sent(
    points=2,
    advice="Send only the counts, and one row per assignment to its expert's rank and back.",
)
layer.safe_on_nccl(points=1, after=layer.correct)


placing = Check(name="place_experts", lesson=LESSON)


def _skewed_loads(trial: Trial, ranks: int, each: int) -> list[int]:
    """Loads that can be placed so that every rank has exactly 10,000."""
    loads = []
    for _ in range(ranks):
        weights = [trial.rng.uniform(0.5, 2) ** 2 for _ in range(each)]
        own = [int(10_000 * weight / sum(weights)) for weight in weights]
        loads += [10_000 - sum(own[1:]), *own[1:]]
    trial.rng.shuffle(loads)
    return loads


def _advice(held: list[list[int]]) -> str:
    """Return advice on a placement, which is given as the experts' loads on each rank."""
    busiest = max(held, key=sum)
    heavy = sorted(load for own in held for load in own)[-len(held)]
    if sum(load >= heavy for load in busiest) > len(held) / 2:
        return " Most of the busy experts are together on that rank."
    if any(0 < a - b < sum(busiest) - sum(own) for own in held for a in busiest for b in own):
        return " Swapping one of its experts with another rank's would still help."
    return ""


def _expect_within(trial: Trial, limit: float) -> None:
    shapes = [(4, 8), (8, 8), (8, 6), (6, 7), (4, 12), (6, 6)] * 2
    cases = [(_skewed_loads(trial, ranks, each), ranks) for ranks, each in shapes]
    results = []
    for (loads, ranks), placement in zip(cases, trial.call(cases)):
        case, each = f"{len(loads)} experts on {ranks} ranks", len(loads) // ranks
        is_lists = is_sequence(placement, ranks, of=(list, tuple))
        expect(is_lists, f"{case}: return a list of {ranks} lists of experts.")
        held = [expert for own in placement for expert in own]
        once = all(isinstance(e, int) for e in held) and sorted(held) == list(range(len(loads)))
        expect(once, f"{case}: every expert's index must appear exactly once.")
        counts = [len(own) for own in placement]
        expect(set(counts) == {each}, f"{case}: the ranks hold {counts} experts, not {each} each.")
        placed = [[loads[expert] for expert in own] for own in placement]
        results.append((max(map(sum, placed)) / 10_000 - 1, case, placed))
    excess, case, placed = max(results)
    message = f"{case}: the busiest rank is {excess:.1%} above the best.{_advice(placed)}"
    expect(excess <= limit, message)


@placing.criterion("a valid placement within 15% of the best", points=2)
def decent(trial: Trial) -> None:
    _expect_within(trial, 0.15)


@placing.criterion("within 1% of the best", points=2, after=decent)
def excellent(trial: Trial) -> None:
    _expect_within(trial, 0.01)


averaging = Check(name="average_moe_gradients", lesson=LESSON)


def _average(answer: Answer, size: int, grads: list[Tensor | None]) -> list[Any]:
    ranks = range(dist.get_world_size())
    replicas, _ = dist.new_subgroups_by_enumeration([list(ranks[i::size]) for i in range(size)])
    params = [torch.nn.Parameter(torch.zeros(2, 3, dtype=torch.float64)) for _ in range(4)]
    for param, grad in zip(params, grads):
        param.grad = None if grad is None else grad.clone()
    answer(params[:2], params[2:], replicas)
    return [param.grad for param in params]


def _expect_averaged(trial: Trial, *, ranks: int, size: int, missing: bool = False) -> None:
    grads = draw(trial, ranks, 4, 2, 3)
    given: list[list[Tensor | None]] = [[grad.clone() for grad in own] for own in grads]
    case = f"{ranks} ranks in EP groups of {size}"
    if missing:
        grads[1, 2], given[1][2] = 0, None
        case += ", one gradient None"
    run = trial.launch(_average, size, Own(given), ranks=ranks, case=case, travels=grads[0].nbytes)
    too_large = (
        f"It is too large by a factor of {size}, the size of the EP group: one replica's gradient "
        "already adds up that many ranks' losses."
    )
    mixed = "That is the mean over all ranks, which mixes different experts."
    divisor = "The sum is right. Divide it by the number of losses in the mean."
    for rank, found in enumerate(run.results):
        for index, got in enumerate(found):
            what, mean = f"{case}: rank {rank}'s", grads[:, index].mean(0)
            if index < 2:
                advice = "Replicated weights are averaged over all ranks."
                expect_close(got, mean, f"{what} shared gradient", advice)
            else:
                total = grads[rank % size :: size, index].sum(0)
                mistakes = {too_large: [total / ranks * size], mixed: [mean]}
                mistakes[divisor] = [total / n for n in range(1, 17)]
                expect_close(got, total / ranks, f"{what} expert gradient", diagnose(mistakes))


@averaging.criterion("the gradients of the mean loss", points=3)
def averages(trial: Trial) -> None:
    _expect_averaged(trial, ranks=4, size=2)
    _expect_averaged(trial, ranks=3, size=3)


@averaging.criterion("an expert that got no token on one rank", points=1, after=averages)
def no_token(trial: Trial) -> None:
    _expect_averaged(trial, ranks=4, size=2, missing=True)
