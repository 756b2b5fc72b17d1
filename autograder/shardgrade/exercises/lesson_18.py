"""Lesson 18: overlapping communication with compute, and DeepSeek-V3's experts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardgrade.criteria import Check
from shardgrade.exercises.common import FOUR, MESSAGES, THREE, TWO, Answer, diagnose, is_sequence
from shardgrade.exercises.matmuls import MarkMatmuls, matmuls_of
from shardgrade.exercises.sharded import RankCase, ShardedCheck, differentiate, draw
from shardgrade.exercises.traffic import exposed
from shardgrade.expect import expect, expect_close
from shardgrade.trial import Own, RankGroup, Trial
from shardlab.ranks import Run
from shardlab.trace import span

LESSON = "18_overlap"
RINGS = TWO, THREE, FOUR
SUBGROUP = RankGroup(ranks=4, members=(0, 2, 3))


def _marking_matmuls(answer: Answer, args: dict[str, Any], group: Any) -> Any:
    x = args["x"].T.contiguous().T if args["is_strided"] else args["x"]
    with MarkMatmuls():
        out = answer(x, args["weight"], group)
    args["x"].copy_(x)  # so that a change to it is seen
    return out


def _matmul_cases(trial: Trial, p: int) -> Iterator[RankCase]:
    for name, is_strided in ("a contiguous x", False), ("a transposed x", True):
        blocks = draw(trial, p, trial.vary(4, 3, 6), 5)
        for rank, weight in enumerate(draw(trial, p, 7, 5)):
            matmuls, hops = F.linear(blocks, weight), torch.arange(p)
            arrivals = [matmuls[(rank + way * hops) % p].flatten(0, 1) for way in (1, -1)]
            known = {"The results are in order of arrival, and not in order of rank.": arrivals}
            args = {"x": blocks[rank], "weight": weight, "is_strided": is_strided}
            outputs, budget = {"the result": matmuls.flatten(0, 1)}, (p - 1) * blocks[0].nbytes
            yield RankCase(name, args, outputs, None, {}, budget, {"the result": known})


matmul = ShardedCheck(
    name="gather_matmul", lesson=LESSON, calls=MESSAGES, cases=_matmul_cases, adapt=_marking_matmuls
)
matmul.values("on 2, 3 and 4 ranks", points=2, groups=RINGS)


@matmul.criterion("a matmul runs during each message", points=3, after=matmul.correct)
def hides_each_message(trial: Trial) -> None:
    for result in matmul.results(trial, RINGS):
        x, a_row = result.case.args["x"], result.case.args["weight"].numel()
        rows = {start: count / a_row for start, count in matmuls_of(result.trace, result.rank)}
        expect(
            sum(rows.values()) <= result.ranks * len(x) + 0.01,
            f"{result.where}: it multiplies {sum(rows.values()):g} rows, and there are "
            f"{result.ranks * len(x)}.",
        )
        for call in result.trace.calls[result.rank]:
            during = sum(
                n for start, n in rows.items() if call.start <= start <= (call.waited or 0)
            )
            expect(
                during + 0.01 >= call.numel / x.size(1),
                f"{result.where}: between posting a {call.kind} of {call.numel / x.size(1):g} rows "
                f"and waiting for it, {during:g} rows were multiplied.",
            )
        flights = [(call.start, call.waited or 0) for call in result.calls("recv")]
        hiding = sum(n for at, n in rows.items() if any(a <= at <= b for a, b in flights))
        expect(
            hiding + 0.01 >= (result.ranks - 1) * len(x),
            f"{result.where}: {(result.ranks - 1) * len(x)} rows arrive, and only {hiding:g} are "
            "multiplied meanwhile. Each message needs its own matmul.",
        )


matmul.subgroups(points=1)
matmul.bytes_sent(points=1, advice="An all-gather sends p - 1 shards.")
matmul.safe_on_nccl(points=1, after=matmul.correct)

router = Check(name="BiasedRouter", lesson=LESSON)
EXPERTS, TOP_K = 6, 2
_EVERY_SLOT = "Count every microbatch since the last update, on every rank."


def _top(scores: Tensor) -> Tensor:
    return scores.topk(TOP_K).indices


def _route_once(answer: Answer, scores: Tensor, bias: Tensor, grad_output: Tensor) -> Any:
    layer = answer(EXPERTS, _top, 0.1)
    layer.bias.copy_(bias)
    gates, chosen = layer.route(scores.requires_grad_())
    if gates.requires_grad and gates.shape == grad_output.shape:
        gates.backward(grad_output)
    return gates, chosen, scores.grad


def _gates(scores: Tensor, chosen: Tensor) -> Tensor:
    return F.normalize(scores.gather(1, chosen), p=1)


@router.criterion("the bias affects the choice, but not the gates", points=2)
def routes(trial: Trial) -> None:
    scores, grad_output = trial.randn(9, EXPERTS).sigmoid(), trial.randn(9, TOP_K)
    bias = torch.rand(EXPERTS, generator=trial.generator)
    gates, chosen, grad = trial.launch(_route_once, scores, bias, grad_output, ranks=1).results[0]
    right = _top(scores + bias)
    choices = {
        "That ignores the bias.": _top(scores),
        "The scores have been through the sigmoid already.": _top(scores.sigmoid() + bias),
    }
    expect_close(chosen, right, "chosen", diagnose(choices))
    out, grads = differentiate(partial(_gates, chosen=right), {"scores": scores}, grad_output)
    mistakes = {
        "The gates have the bias in them.": _gates(scores + bias, right),
        "A token's gates do not add up to 1.": scores.gather(1, right),
    }
    expect_close(gates, out, "gates", diagnose(mistakes))
    expect_close(grad, grads["scores"], "the gradient of scores")


def _balance(answer: Answer, group: Any, speed: float, steps: list[list[Tensor]]) -> list[Tensor]:
    layer, biases = answer(EXPERTS, _top, speed), []
    for microbatches in steps:
        for scores in microbatches:
            layer.route(scores)
        with span("update"):
            layer.update(group)
        biases.append(layer.bias.clone())
    return biases


def _balancing(trial: Trial, group: RankGroup) -> tuple[Run, float, Tensor]:
    """Return the run, the bias's speed, and the loads by step and rank, which no bias changes."""
    trial.rewind()
    pairs = [  # each token's experts, by step and rank. The last expert is rarely chosen.
        [[(0, 1), (0, 2), (0, 1)], [(2, 3), (0, 4)], [(3, 4)]],
        [[(4, 5), (4, 3)], [(4, 2), (1, 3), (4, 3)], []],
        [[(0, 1)], [(1, 2), (1, 5)], [(0, 3), (2, 1), (0, 5), (2, 3)]],
    ]
    names = [*trial.rng.sample(range(EXPERTS - 1), EXPERTS - 1), EXPERTS - 1]
    taken = [[torch.zeros(len(own), EXPERTS) for own in step] for step in pairs]
    for step, tables in zip(pairs, taken):
        for own, table in zip(step, tables):
            for token, pair in enumerate(own):
                table[token, [names[expert] for expert in pair]] = 1
    by_rank = [
        [list((0.1 + 0.8 * step[rank]).split(2)) if len(step[rank]) else [] for step in taken]
        for rank in range(3)
    ]
    speed = trial.vary(0.02, 0.01, 0.03)
    run = trial.launch_group(_balance, speed, Own(by_rank, group.members), group=group, travels=12)
    return run, speed, torch.stack([torch.stack([t.sum(0) for t in step]) for step in taken])


@router.criterion("the bias follows all the ranks' loads", points=3, after=routes)
def balances(trial: Trial) -> None:
    for group in THREE, SUBGROUP:
        run, speed, loads = _balancing(trial, group)

        def moved(loads: Tensor, speed: float = speed) -> Tensor:
            return speed * (loads.sum(-1, keepdim=True) - EXPERTS * loads).sign().cumsum(0)

        for index, rank in enumerate(group.members):
            mistakes = {
                "That follows this rank's own tokens alone.": moved(loads[:, index]),
                "That counts the tokens of earlier steps too.": moved(loads.sum(1).cumsum(0)),
                "That favors the busy experts.": -moved(loads.sum(1)),
            }
            for step, got in enumerate(run.results[rank]):
                totals = loads[step].sum(0).int().tolist()
                what = f"{group}, step {step + 1}, with loads {totals} in all: rank {rank}'s bias"
                at_this_step = {why: biases[step] for why, biases in mistakes.items()}
                hint = diagnose(at_this_step, _EVERY_SLOT)
                expect_close(got, moved(loads.sum(1))[step], what, hint)


@router.criterion("one collective per step", points=1, after=balances)
def talks_once(trial: Trial) -> None:
    run, _, loads = _balancing(trial, THREE)
    calls = max(map(len, run.trace.calls))
    expect(calls <= len(loads), f"A rank makes {calls} calls in {len(loads)} steps.")


chooser = Check(name="choose_in_nodes", lesson=LESSON, calls=())


def _choose(scores: Tensor, top_k: int, nodes: int, limit: int, rated: int = 0) -> Tensor:
    """The reference. A node is rated by its `rated` best scores, by default `top_k // limit`."""
    each, chosen = scores.size(1) // nodes, []
    for row in scores.tolist():
        best = [sorted(row[node * each :][:each], reverse=True) for node in range(nodes)]
        kept = sorted(range(nodes), key=lambda node: -sum(best[node][: rated or top_k // limit]))
        allowed = [expert for expert in range(len(row)) if expert // each in kept[:limit]]
        chosen.append(sorted(allowed, key=row.__getitem__, reverse=True)[:top_k])
    return torch.tensor(chosen)


def _choose_each(answer: Answer, cases: list[tuple[Any, ...]]) -> list[Any]:
    return [(answer(*case), case[0]) for case in cases]


def _expect_choices(trial: Trial, lowest: float, advice: str) -> None:
    shapes = [(4, 4, 2), (6, 6, 3), (2, 3, 1), (3, 4, 3), (4, 2, 2)]  # top_k, nodes, limit
    tokens = trial.vary(12, 10, 14)
    cases = [(lowest + draw(trial, tokens, 24).sigmoid(), *shape) for shape in shapes]
    for case, (got, after) in zip(cases, trial.launch(_choose_each, cases, ranks=1).results[0]):
        scores, top_k, nodes, limit = case
        where = f"{top_k} experts on {limit} of {nodes} nodes"
        expect(scores.equal(after), f"{where}: the caller's `scores` were changed.")
        mistakes = {
            "Those are the best experts anywhere.": scores.topk(top_k).indices,
            "That rates a node by its best score alone.": _choose(*case, rated=1),
            "That rates a node by all of its scores.": _choose(*case, rated=24),
        }
        expect_close(got, _choose(*case), f"{where}: the result", diagnose(mistakes, advice))
        expect(got.dtype == torch.int64, f"{where}: the indices are {got.dtype}, not int64.")


@chooser.criterion("the best experts on the best nodes", points=2)
def chooses(trial: Trial) -> None:
    _expect_choices(trial, 0.0, "")


@chooser.criterion("negative scores", points=1, after=chooses)
def chooses_among_negatives(trial: Trial) -> None:
    _expect_choices(trial, -500.0, "Can an excluded expert win when all the scores are below 0?")


PER_NODE, WIDTH = 3, 16  # experts, and the numbers in a token


def _moe_output(
    x: Tensor, gates: Tensor, chosen: Tensor, experts: Tensor, first: int = 0
) -> Tensor:
    """Apply the experts from index `first` on. Each expert is a vector that scales its input."""
    weights = (chosen[..., None] == first + torch.arange(len(experts))) * gates[..., None]
    return (weights.sum(1)[..., None] * (x[:, None] * experts).tanh()).sum(1)


def _with_node(answer: Answer, args: dict[str, Any], group: Any) -> Any:
    runs = []

    def run_node(rows: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        runs.append(len(rows))
        return _moe_output(rows, gates, chosen, args["experts"], PER_NODE * dist.get_rank(group))

    out = answer(args["x"], args["gates"], args["chosen"], PER_NODE, run_node, group)
    return out if len(runs) == 1 else f"from {len(runs)} calls of run_node, and not one"


def _dispatch_case(trial: Trial, name: str, counts: list[int], reach: int) -> Iterator[RankCase]:
    """Ranks have `counts` tokens, which choose among the first `reach` experts."""
    p, total = len(counts), sum(counts)
    chosen = torch.rand(total, reach, generator=trial.generator).topk(3).indices
    full = {"x": draw(trial, total, WIDTH), "gates": draw(trial, total, 3)}
    full["experts"], grad_output = draw(trial, p * PER_NODE, WIDTH), draw(trial, total, WIDTH)
    out, grads = differentiate(partial(_moe_output, chosen=chosen), full, grad_output)
    home = torch.arange(p).repeat_interleave(torch.tensor(counts))
    visits = F.one_hot(chosen // PER_NODE, p).any(1) & (home[:, None] != torch.arange(p))
    for rank in range(p):
        own, experts = home == rank, slice(rank * PER_NODE, (rank + 1) * PER_NODE)

        def cut(of: dict[str, Tensor], own: Tensor = own, experts: slice = experts) -> Any:
            return {"x": of["x"][own], "gates": of["gates"][own], "experts": of["experts"][experts]}

        # Each visit moves a row, with its gates and experts, there and back in both directions.
        rows = int(visits[own].sum() + visits[:, rank].sum())
        budget = 8 * (rows * (2 * WIDTH + 6) + p * PER_NODE)
        args, outputs = cut(full) | {"chosen": chosen[own]}, {"the result": out[own]}
        yield RankCase(name, args, outputs, grad_output[own], cut(grads), budget)


def _dispatch_cases(trial: Trial, p: int) -> Iterator[RankCase]:
    tokens = trial.vary(12, 11, 14)
    counts = [tokens + rank for rank in range(p)]
    yield from _dispatch_case(trial, "3 experts per token", counts, p * PER_NODE)
    counts = [0, *[5] * (p - 1)]
    yield from _dispatch_case(trial, "all choose node 0, which has no tokens", counts, 3)


dispatch = ShardedCheck(
    name="once_per_node", lesson=LESSON, cases=_dispatch_cases, adapt=_with_node
)
dispatch.values(
    "the result", points=2, hint="It is the sum of a token's rows from all of its nodes."
)
dispatch.gradients(points=1)
crosses_once = dispatch.bytes_sent(
    points=3,
    advice="A token crosses once to each node that has one of its experts, and to no other.",
)
dispatch.subgroups(points=1, after=crosses_once)
dispatch.safe_on_nccl(points=1, after=crosses_once)

pair = Check(name="run_pair", lesson=LESSON)


def _phase(weight: Tensor, x: Tensor) -> Tensor:
    with span("phase"):
        return (weight @ x.T).tanh().T  # not contiguous


def _run_pair(answer: Answer, group: Any, xs: Tensor, weights: list[Tensor]) -> Any:
    return answer(list(xs), [partial(_phase, weight) for weight in weights], group)


def _pairs(trial: Trial) -> Iterator[tuple[str, RankGroup, Run, Tensor, int]]:
    """Yield each run, with the right results by rank and microbatch, and the number of phases."""
    for group, count in (TWO, trial.vary(5, 4, 6)), (SUBGROUP, 2), (TWO, 1):
        trial.rewind()
        p, where = group.size, f"{count} phase{'s' * (count > 1)} on {group}"
        xs = draw(trial, p, 2, 2 * p, 3)
        weights = [draw(trial, p, 4 + n, 3 + n) for n in range(count)]
        own = Own([[weight[rank] for weight in weights] for rank in range(p)], group.members)
        job = Own(xs, group.members), own
        run = trial.launch_group(_run_pair, *job, group=group, case=where, travels=8 * (count > 1))
        for number, weight in enumerate(weights, 1):
            xs = (xs @ weight[:, None].mT).tanh()
            if number < count:
                xs = xs.unflatten(2, (p, 2)).transpose(0, 2).flatten(2, 3)
        yield where, group, run, xs, count


@pair.criterion("both results", points=1)
def runs_both(trial: Trial) -> None:
    for where, group, run, results, _ in _pairs(trial):
        for rank, expected in zip(group.members, results):
            got = run.results[rank]
            expect(is_sequence(got, 2), f"{where}: return the two results, not {repr(got)[:60]}.")
            for number in range(2):
                hint = diagnose({"That is the other microbatch's.": expected[1 - number]})
                what = f"{where}: rank {rank}'s result {number}"
                expect_close(got[number], expected[number], what, hint)


@pair.criterion("a phase runs during every all-to-all", points=3, after=runs_both)
def takes_turns(trial: Trial) -> None:
    for where, group, run, _, count in _pairs(trial):
        for rank in group.members:
            calls, phases = run.trace.calls[rank], run.trace.spans[rank]
            phases = [each for each in phases if each.name == "phase"]
            expect(
                len(phases) == 2 * count,
                f"{where}: rank {rank} calls a phase {len(phases)} times, and not {2 * count}.",
            )
            late = [calls.index(call) + 1 for call in exposed(calls, phases)]
            expect(
                not late,
                f"{where}: of rank {rank}'s {len(calls)} calls, numbers {late} were waited for "
                "before any phase had begun.",
            )


pair.safe_on_nccl(points=1, after=takes_turns)


# Warm-up: the matmuls of a collective matmul, without its messages.
warm_up = Check(name="matmul_by_rounds", lesson=LESSON)


def _as_held(shards: Tensor, rank: int) -> list[Tensor]:
    return [shards[(rank - i) % len(shards)] for i in range(len(shards))]


def _run_warm_up(answer: Answer, shards: Tensor, weight: Tensor) -> list[Tensor]:
    return [answer(_as_held(shards, rank), weight, rank) for rank in range(len(shards))]


@warm_up.criterion("the results are in the order of the ranks", points=0)
def warm_up_matches(trial: Trial) -> None:
    weight = trial.randn(5, 3, dtype=torch.float64)
    for ranks in 3, 4:
        shards = trial.randn(ranks, 2, 3, dtype=torch.float64)
        run = trial.launch(_run_warm_up, shards, weight, ranks=1, case=f"{ranks} shards")
        for rank, result in enumerate(run.results[0]):
            by_round = torch.cat(_as_held(shards, rank)) @ weight.T
            mistakes = {"That is the order of the rounds, and not of the ranks.": by_round}
            hint = diagnose(mistakes, "The shard of round i belongs to rank (rank - i) % p.")
            what = f"The result for rank {rank} of {ranks}"
            expect_close(result, shards.flatten(0, 1) @ weight.T, what, hint)
