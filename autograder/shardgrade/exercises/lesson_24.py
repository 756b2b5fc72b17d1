"""Lesson 24: advantages, uneven rollouts, weight synchronization and bounded staleness."""

from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardgrade.criteria import Check
from shardgrade.exercises.common import MESSAGES, SUBGROUP, THREE, Answer, diagnose, mark
from shardgrade.expect import expect, expect_close, expect_memory
from shardgrade.trial import Own, RankGroup, Trial
from shardlab.ranks import Run
from shardlab.trace import Call, Trace, live_bytes, span

LESSON = "24_rl"
# The drivers begin with a barrier, as a real job has used its group, so that a batch is safe.
CALLS = (*MESSAGES, "barrier")

normalizing = Check(name="group_advantages", lesson=LESSON)


def _normalize(answer: Answer, group: Any, own: tuple[Tensor, Tensor], prompts: int) -> Any:
    given = [tensor.clone() for tensor in own]
    result = answer(*given, prompts, group)
    return result, all(map(torch.equal, given, own))


def _advantages(rewards: Tensor, ids: Tensor, correction: int = 0, power: float = 1) -> Tensor:
    result = torch.zeros_like(rewards, dtype=torch.float64)
    for prompt in ids.unique():
        values = rewards[ids == prompt].double()
        centered = values - values.mean()
        std = (centered.square().sum() / max(1, len(values) - correction)).sqrt()
        result[ids == prompt] = centered / (std**power + 1e-6)
    return result


def _expect_advantages(
    trial: Trial, group: RankGroup, counts: list[int], rewards: Tensor, advice: str = ""
) -> Run:
    prompts = 6  # of which the last has no rollout
    ids = torch.randint(
        prompts - 1, rewards.shape, generator=torch.Generator().manual_seed(trial.seed)
    )
    own = list(zip(rewards.split(counts), ids.split(counts)))
    case, args = f"On {group}, with {counts} rollouts", (Own(own, group.members), prompts)
    run = trial.launch_group(_normalize, *args, group=group, case=case, travels=4 * (prompts - 1))
    for index, rank in enumerate(group.members):

        def mine(values: Tensor, index: int = index) -> Tensor:
            return values.split(counts)[index]

        mistakes = {
            "That uses only this rank's rollouts.": _advantages(*own[index]),
            "That divides by the count minus 1.": mine(_advantages(rewards, ids, correction=1)),
            "That divides by the variance.": mine(_advantages(rewards, ids, power=2)),
            "That treats all the rollouts as one prompt's.": mine(_advantages(rewards, 0 * ids)),
        }
        (got, is_unchanged), what = run.results[rank], f"{case}, rank {rank}'s result"
        wanted = mine(_advantages(rewards, ids))
        expect_close(got, wanted, what, diagnose(mistakes, advice), rtol=1e-3, atol=1e-3)
        expect(got.dtype == rewards.dtype, f"{what} is {got.dtype}, and not {rewards.dtype}.")
        expect(is_unchanged, f"{case}, an input was changed on rank {rank}.")
    return run


@normalizing.criterion("the advantages of one process", points=2)
def normalizes(trial: Trial) -> None:
    _expect_advantages(trial, THREE, [9, 4, 12], trial.randn(25))


@normalizing.criterion("a rank with no rollouts, and a smaller group", points=1, after=normalizes)
def normalizes_anywhere(trial: Trial) -> None:
    _expect_advantages(trial, THREE, [3, 0, 4], trial.randn(7))
    _expect_advantages(trial, SUBGROUP, [6, 8], trial.randn(14, dtype=torch.float64))


@normalizing.criterion("equal rewards, and large ones", points=1, after=normalizes)
def is_accurate(trial: Trial) -> None:
    advice = "Compute in float64, and add 1e-6 to the standard deviation."
    for rewards in torch.full((60,), 0.7), 3000 + trial.randn(60) / 10, trial.randn(60) / 1e6:
        _expect_advantages(trial, THREE, [25, 15, 20], rewards, advice)


@normalizing.criterion("bytes that do not grow with n", points=2, after=normalizes)
def sends_only_sums(trial: Trial) -> None:
    few = max(_expect_advantages(trial, THREE, [9, 4, 12], trial.randn(25)).trace.bytes_sent)
    many = max(
        _expect_advantages(trial, THREE, [900, 400, 700], trial.randn(2000)).trace.bytes_sent
    )
    expect(
        many <= few,
        f"A rank sends {few:,} bytes for 25 rollouts, and {many:,} for 2,000.\n"
        "Send sums per prompt, and not rewards.",
    )


balancing = Check(name="balanced_backward", lesson=LESSON)
ROWS = 50  # of the weight


def _loss(weight: Tensor, rollout: Tensor, advantage: Any) -> Tensor:
    """It depends on the order of the tokens, so that a rollout must stay in one piece."""
    return (
        advantage
        * (weight[rollout % ROWS] * (1 + weight.new_ones(len(rollout)).cumsum(0) % 3)).sum()
    )


def _backward(answer: Answer, group: Any, own: tuple[Tensor, list[int], Tensor]) -> Any:
    weight, seen = torch.zeros(ROWS, dtype=torch.float64, requires_grad=True), []

    def loss_of(rollout: Tensor, advantage: float) -> Tensor:
        seen.append(len(rollout))
        return _loss(weight, rollout, advantage)

    answer(loss_of, *own, group)
    return torch.zeros_like(weight) if weight.grad is None else weight.grad, seen


def _expect_balanced(
    trial: Trial, group: RankGroup, lengths: list[list[int]], slack: float = 1.25
) -> tuple[Run, int]:
    """An even split exists, unless one rollout exceeds a share. Also return the tokens' bytes."""
    trial.rewind()
    flat, counts = sum(lengths, []), [len(own) for own in lengths]
    # Small tokens would be so short in a pickle that sending them twice would go unnoticed.
    tokens = torch.randint(2**30, (sum(flat),), generator=trial.generator)
    advantages = trial.randn(len(flat))
    own = list(zip(tokens.split([*map(sum, lengths)]), lengths, advantages.split(counts)))
    case = f"On {group}, with rollouts of {lengths} tokens"
    run = trial.launch_group(_backward, Own(own, group.members), group=group, case=case, travels=8)
    grads, seen = zip(*(run.results[rank] for rank in group.members))
    trained = sorted(sum(seen, []))
    expect(trained == sorted(flat), f"{case}, `loss_of` gets rollouts of {list(seen)} tokens.")

    weight = torch.zeros(ROWS, dtype=torch.float64, requires_grad=True)
    for rollout, advantage in zip(tokens.split(flat), advantages):
        _loss(weight, rollout, advantage).backward()
    summed: Any = weight.grad
    mistakes = {
        "The losses are not divided by the number of tokens.": summed,
        "That divides by the number of rollouts.": summed / len(flat),
        "That divides by one rank's tokens, and not by all.": summed * group.size / len(tokens),
    }
    hint = diagnose(
        mistakes, "Has each rollout its own advantage, and the global count as divisor?"
    )
    expect_close(sum(grads), summed / len(tokens), f"{case}, the sum of the gradients", hint)
    busiest, best = max(map(sum, seen)), max(*flat, len(tokens) / group.size)
    expect(
        busiest <= slack * best,
        f"{case}, the busiest rank gets {busiest:,} tokens, and {best:,.0f} are possible.\n"
        "Place the longest rollouts first, and count each rank's tokens.",
    )
    return run, tokens.nbytes


def _long_on_one_rank(trial: Trial) -> list[list[int]]:
    unit = trial.vary(100, 110, 120)
    return [[unit * n for n in own] for own in ([1, 2, 1, 1], [9, 8, 7, 3], [2, 1, 1])]


@balancing.criterion("the gradient of one process, with the work shared", points=3)
def shares_work(trial: Trial) -> None:
    _expect_balanced(trial, THREE, _long_on_one_rank(trial))


@balancing.criterion("ranks with no rollouts, and a smaller group", points=1, after=shares_work)
def shares_anywhere(trial: Trial) -> None:
    _expect_balanced(trial, THREE, [[], [], [7, trial.vary(5, 4, 6)]])
    _expect_balanced(trial, SUBGROUP, [[2, 1], [6, 5]])


@balancing.criterion("within 5% of the best balance", points=2, after=shares_work)
def balances(trial: Trial) -> None:
    n = trial.vary(10, 8, 12)
    for lengths in (
        [[2] * n, [2] * n, [2 * n]],
        [[n, 1, 1], [1] * (2 * n - 4), [n - 1, 2, 1, n, n, n]],
    ):
        _expect_balanced(trial, THREE, lengths, slack=1.05)


@balancing.criterion("no token is sent twice", points=1, after=shares_work)
def sends_tokens_once(trial: Trial) -> None:
    run, size = _expect_balanced(trial, THREE, _long_on_one_rank(trial))
    sent = sum(run.trace.bytes_sent)
    expect(
        sent <= size + 5000,  # for the lengths and the advantages
        f"The ranks send {sent:,} bytes, and all the tokens have {size:,}.\n"
        "Send a rollout only to its owner.",
    )


ranges = Check(name="overlap", lesson=LESSON, calls=())


def _intersect(answer: Answer, cases: list[tuple[int, ...]]) -> list[Any]:
    results = [answer(range(*case[:2]), range(*case[2:])) for case in cases]
    return [list(result) if isinstance(result, range) else repr(result) for result in results]


@ranges.criterion("ranges that overlap, nest or are apart", points=0)
def intersects(trial: Trial) -> None:
    cases = [(2, 4, 3, 6), (3, 6, 2, 4), (0, 9, 4, 6), (4, 6, 0, 9), (0, 3, 3, 5), (7, 9, 1, 2)]
    for (a, b, c, d), got in zip(cases, trial.launch(_intersect, cases, ranks=1).results[0]):
        wanted = [index for index in range(a, b) if index in range(c, d)]
        expect(got == wanted, f"range({a}, {b}) and range({c}, {d}) give {got}, expected {wanted}.")


syncing = Check(name="sync_weights", lesson=LESSON, calls=CALLS)
DIMS = [0, 1, None, 1, 0]


def _sync(answer: Answer, weights: list[Tensor] | None, *arguments: Any) -> Any:
    dist.barrier()
    before = live_bytes()
    with span("sync"):
        if weights is not None:
            answer(weights, list(DIMS), *arguments)
    return weights and [weight.float() for weight in weights], before


class Sync(NamedTuple):
    run: Run
    cap: int
    needed: int  # the bytes that the generators hold
    messages: int  # as the lesson's steps make them


def _expect_synced(trial: Trial, trainers: list[int], generators: list[int], ranks: int) -> Sync:
    trial.rewind()
    columns = trial.vary(36, 24, 48)
    shapes = [(60, columns), (48, 2 * columns), (18, columns), (6, 12), (6, 12)]
    full, cap = [trial.randn(*shape) for shape in shapes], 11 * columns
    wanted = {rank: [w.chunk(len(trainers))[i] for w in full] for i, rank in enumerate(trainers)}
    given, messages = [wanted[rank] for rank in trainers], 0
    for j, rank in enumerate(generators):
        shards = [w if d is None else w.chunk(len(generators), d)[j] for w, d in zip(full, DIMS)]
        wanted[rank] = [shard.bfloat16() for shard in shards]
        given.append([torch.full(s.shape, torch.nan, dtype=torch.bfloat16) for s in shards])
        for weight, shard, dim in zip(full, shards, DIMS):
            senders = (torch.arange(len(shard)) + j * len(shard) * (dim == 0)) * len(trainers)
            rows = (senders // len(weight)).bincount()
            messages += int((rows / (cap // (2 * shard.size(1)))).ceil().sum())
    needed = sum(shard.nbytes for rank in generators for shard in wanted[rank])
    case, own = f"From {trainers} to {generators}", Own(given, trainers + generators)
    run = trial.launch(
        _sync, own, trainers, generators, cap, ranks=ranks, case=case, travels=needed
    )
    for rank, shards in wanted.items():
        for got, shard, dim in zip(run.results[rank][0], shards, DIMS):
            what = f"{case}, with dim {dim}, rank {rank}'s weight"
            advice = "Subtract the start of each side's own shard from the full weight's rows."
            hint = diagnose({"Nothing has been received into it.": torch.nan * shard}, advice)
            expect_close(got, shard, what, hint, rtol=1e-6, atol=0)
    return Sync(run, cap, needed, messages)


def _three_to_two(trial: Trial) -> Sync:
    return _expect_synced(trial, [0, 1, 2], [3, 4], ranks=5)


@syncing.criterion("the right weights, for any lists of ranks", points=3)
def syncs(trial: Trial) -> None:
    _three_to_two(trial)
    _expect_synced(trial, [4, 1], [5, 0, 2], ranks=6)


@syncing.criterion("only the bytes that the generators hold", points=2, after=syncs)
def sends_only_overlaps(trial: Trial) -> None:
    run, _, needed, _ = _three_to_two(trial)
    sent = sum(run.trace.bytes_sent)
    expect(
        sent <= needed,
        f"The ranks send {sent:,} bytes, and the generators hold {needed:,}.\n"
        "Send only the overlap of two shards, and convert it to bf16 first.",
    )


@syncing.criterion("messages and memory within the cap", points=2, after=syncs)
def keeps_to_the_cap(trial: Trial) -> None:
    run, cap, _, enough = _three_to_two(trial)
    sends = [call.nbytes for calls in run.trace.calls for call in calls if call.kind == "send"]
    expect(max(sends) <= cap, f"A message has {max(sends):,} bytes, and `cap` is {cap:,}.")
    for rank, peak in enumerate(run.trace.within("sync").peak_memory):
        added = peak - run.results[rank][1]
        expect_memory(
            added <= 2 * cap,
            f"Rank {rank} allocates {added:,} bytes, and `cap` is {cap:,}.\n"
            "Convert one message at a time, and not a whole weight.",
        )
    expect(
        len(sends) <= 2 * enough,
        f"The ranks send {len(sends)} messages, and {enough} are enough.\n"
        "Put as many rows into a message as fit.",
    )


syncing.safe_on_nccl(points=1, after=syncs)

looping = Check(name="rollout_loop", lesson=LESSON, calls=CALLS)
WEIGHTS = 100  # elements. They are far more than a batch has


def _loop(answer: Answer, secrets: Tensor | None, steps: int, bound: int, pair: list[int]) -> Any:
    """Version v of the weights is filled with a number that only the trainer knows, and batch i
    has a number that only the generator knows. So both must really travel."""
    dist.barrier()
    log: list[Any] = []

    def generate(weights: Tensor, batch: Tensor) -> None:
        mark("work")
        batch.copy_(torch.stack([own[len(log)], weights.min(), weights.max()]))
        log.append(None)

    def update(weights: Tensor, batch: Tensor) -> None:
        mark("work")
        log.append([*batch.tolist(), weights.max().item()])
        weights.fill_(own[len(log)])

    if secrets is not None:
        own = secrets
        answer(torch.zeros(WEIGHTS), torch.zeros(3), generate, update, steps, bound, *pair)
    return log


def _expect_looped(trial: Trial, steps: int, bound: int, pair: Sequence[int] = (0, 1)) -> Trace:
    trial.rewind()
    versions, batches = trial.randn(2, 2 * steps + 2)
    versions[0] = 0
    case, own = f"With steps = {steps} and bound = {bound}", Own([versions, batches], pair)
    arguments, ranks = (own, steps, bound, list(pair)), max(pair) + 1
    run = trial.launch(_loop, *arguments, ranks=ranks, case=case, travels=steps * 3 * 4)
    trained, made = run.results[pair[0]], len(run.results[pair[1]])
    counts = f"`generate` is called {made} times, and `update` {len(trained)} times"
    expect(made == len(trained) == steps, f"{case}, {counts}.")
    for index, (name, lowest, highest, current) in enumerate(trained):
        expect(name == batches[index], f"{case}, update {index} does not get batch {index}.")
        expect(
            current == versions[index],
            f"{case}, update {index} lacks the trainer's newest weights.",
        )
        is_a_version = lowest == highest and highest in versions.tolist()
        expect(is_a_version, f"{case}, batch {index} is not made with one version of the weights.")
        version = versions.tolist().index(highest)
        expect(
            index - version <= bound,
            f"{case}, batch {index} comes from version {version}, which is too stale.\n"
            "Send the weights one round before they would be too old.",
        )
    return run.trace


def _cases(trial: Trial) -> list[tuple[int, int]]:
    return [*product([trial.vary(7, 10, 13)], [1, 2, 3]), (1, 1)]


def _makespan(trace: Trace) -> int:
    """The time if each piece of work takes 1, and a message waits for both of its ends."""

    @cache
    def reached(rank: int, moment: float) -> int:
        """When the rank gets to this moment of its own run. Only the order of moments counts."""
        events: list[tuple[float, Call | None]] = [(s.start, None) for s in trace.spans[rank]]
        events += [(call.end, call) for call in trace.calls[rank] if call.partner and call.end]
        earlier = [event for event in events if event[0] < moment]
        if not earlier:
            return 0
        last, call = max(earlier, key=lambda event: event[0])
        if call is None or call.partner is None:
            return reached(rank, last) + 1
        return max(reached(rank, last), reached(call.partner.rank, call.partner.start))

    return max(reached(rank, float("inf")) for rank in range(len(trace.calls)))


@looping.criterion("every batch once, and none too stale", points=3)
def bounds_staleness(trial: Trial) -> None:
    for case in _cases(trial):
        _expect_looped(trial, *case)
    _expect_looped(trial, 4, 1, pair=(2, 0))


@looping.criterion("generation overlaps with training", points=2, after=bounds_staleness)
def overlaps(trial: Trial) -> None:
    for steps, bound in _cases(trial):
        time = _makespan(_expect_looped(trial, steps, bound))
        expect(
            time <= steps + 1,
            f"With steps = {steps} and bound = {bound}, the loop takes {time} units of time, and "
            f"{steps + 1} are enough.\nThe trainer must work on one batch while the next is made.",
        )


@looping.criterion("the weights are sent only when needed", points=1, after=overlaps)
def sends_weights_seldom(trial: Trial) -> None:
    for steps, bound in _cases(trial):
        sent = _expect_looped(trial, steps, bound).bytes_sent[0] // (4 * WEIGHTS)
        enough = len(range(bound + 1, steps, bound))
        expect(
            sent <= enough,
            f"With steps = {steps} and bound = {bound}, the weights are sent {sent} times, and "
            f"{enough} are enough.",
        )


looping.safe_on_nccl(points=1, after=bounds_staleness)
