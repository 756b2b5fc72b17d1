"""Lesson 01: collectives from messages, graded on values, bytes and rounds."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from shardgrade.criteria import Check
from shardgrade.exercises.common import MESSAGES, Answer, is_close, is_sequence
from shardgrade.expect import expect, expect_close
from shardgrade.trial import Own, RankGroup, Trial
from shardlab.trace import Trace, span

LESSON = "01_collectives"
WORLDS = [RankGroup(ranks=3), RankGroup(ranks=4), RankGroup(ranks=2)]
ODD_GROUPS = [RankGroup(ranks=5, members=(1, 2, 4)), RankGroup(ranks=1)]
BEYOND_FLOAT32 = 2.0**130
# By the name of the case: each member's input, and the arguments that all of them get.
Calls = dict[str, tuple[list[Any], tuple[Any, ...]]]


@dataclass(frozen=True)
class Case:
    """One call of the answer by one group. Lists are indexed by rank within the group."""

    name: str
    members: Sequence[int]
    inputs: list[Any]
    args: tuple[Any, ...]
    after: list[Any]  # each rank's input after the call
    returned: list[Any]
    trace: Trace

    def places(self) -> Iterator[tuple[int, str]]:
        for index, rank in enumerate(self.members):
            yield index, f"{self.name}: rank {rank}'s"

    def expect_rounds(self, limit: int, advice: str) -> None:
        took = self.trace.rounds
        expect(took <= limit, f"{self.name}: {took} rounds, and {limit} are enough.\n{advice}")

    def expect_bytes(self, limits: list[int], advice: str) -> None:
        for rank, limit in zip(self.members, limits):
            sent = self.trace.bytes_sent[rank]
            text = f"{self.name}: rank {rank} sent {sent} bytes, and {limit} are enough."
            expect(sent <= limit, f"{text}\n{advice}".strip())

    def messages(self, index: int, kind: str) -> list[int]:
        """Return the size of each "send" or each "recv" of the group's member at `index`."""
        return [call.nbytes for call in self.trace.calls[self.members[index]] if call.kind == kind]


def _call(answer: Answer, group: Any, calls: list[Any]) -> list[Any]:
    optional = () if group is None else (group,)  # so that the answer's default is tried too
    results = []
    for number, (mine, args) in enumerate(calls):
        with span(str(number)):
            results.append((mine, answer(mine, *args, *optional)))
    return results


def _must_travel(inputs: list[Any]) -> int:
    """Return a lower bound on the bytes that a correct answer sends for these inputs."""
    if isinstance(inputs[0], Tensor):
        return (len(inputs) - 1) * inputs[0].nbytes
    return sum(row[j].nbytes for i, row in enumerate(inputs) for j in range(len(row)) if i != j)


def _cases(trial: Trial, calls: Calls, *, group: RankGroup) -> list[Case]:
    """Make all the calls in one launch."""
    members, places = group.members, range(group.size)
    own = Own([[(inputs[i], args) for inputs, args in calls.values()] for i in places], members)
    travels = sum(_must_travel(inputs) for inputs, _ in calls.values())
    run = trial.launch_group(_call, own, group=group, case=f"On {group}", travels=travels)
    cases = []
    for number, (name, (inputs, args)) in enumerate(calls.items()):
        after, returned = map(list, zip(*(run.results[rank][number] for rank in members)))
        trace = run.trace.within(str(number))
        cases.append(Case(f"{name} on {group}", members, inputs, args, after, returned, trace))
    return cases


broadcast = Check(name="tree_broadcast", lesson=LESSON, calls=MESSAGES)
TREES = [RankGroup(ranks=8), RankGroup(ranks=5), RankGroup(ranks=2)]


def _broadcasts(trial: Trial, groups: list[RankGroup], any_root: bool) -> Iterator[Case]:
    for group in groups:
        calls: Calls = {}
        for root in group.members[-2:] if any_root else group.members[:1]:
            inputs = [trial.randn(trial.vary(6, 5, 9)) for _ in group.members]
            calls[f"src={root}"] = inputs, (root,)
        yield from _cases(trial, calls, group=group)


def _broadcast_hint(case: Case, index: int) -> str:
    got = case.after[index]
    owner = next((r for r, own in zip(case.members, case.inputs) if torch.equal(got, own)), None)
    if owner is None:
        return ""
    if all(torch.equal(got, other) for other in case.after):
        return f"Every rank ends with rank {owner}'s tensor. Does the broadcast start at src?"
    if owner != case.members[index]:
        return f"That is what rank {owner} started with."
    if case.messages(index, "recv"):
        return "It is unchanged, although a message arrived. Do you receive into `tensor` itself?"
    return "It is unchanged: this rank received no message."


def _expect_broadcast(case: Case) -> None:
    expected = case.inputs[case.members.index(case.args[0])]
    for index, whose in case.places():
        expect_close(case.after[index], expected, f"{whose} tensor", _broadcast_hint(case, index))


@broadcast.criterion("copies rank 0's tensor on 2, 5 and 8 ranks", points=1)
def copies(trial: Trial) -> None:
    for case in _broadcasts(trial, TREES, any_root=False):
        _expect_broadcast(case)


@broadcast.criterion(
    "works for any root, in a smaller group, and on one rank", points=1, after=copies
)
def copies_anywhere(trial: Trial) -> None:
    for case in _broadcasts(trial, [TREES[1], *ODD_GROUPS], any_root=True):
        _expect_broadcast(case)


@broadcast.criterion("⌈log2 p⌉ rounds and p - 1 messages", points=2, after=copies)
def doubles(trial: Trial) -> None:
    for case in _broadcasts(trial, TREES, any_root=False):
        p, sent = len(case.members), sum(case.trace.bytes_sent)
        advice = "A rank sends one message per round. Every rank with the tensor should send."
        case.expect_rounds(math.ceil(math.log2(p)), advice)
        once = (p - 1) * case.inputs[0].nbytes
        expect(sent <= once, f"{case.name}: {sent} bytes in total. Send to each rank only once.")


broadcast.safe_on_nccl(points=1, after=copies)


def _chunks(tensor: Tensor, p: int) -> tuple[Tensor, ...]:
    return tensor.flatten().tensor_split(p)


def _fill_others_with_nan(rows: Tensor) -> None:
    for index, row in enumerate(rows):
        for i, chunk in enumerate(_chunks(row, len(rows))):
            if i != index:
                chunk.fill_(torch.nan)


def _rings(
    trial: Trial, groups: list[RankGroup], awkward: bool = False, with_nan: bool = False
) -> Iterator[Case]:
    """Use small integers, so that a wrong sum is easy to read and to recognize.

    With `with_nan`, each rank's matrix is NaN outside its own chunk.
    """
    shapes: list[tuple[int, ...]] = [(trial.vary(12, 24, 36),)]
    if awkward:
        shapes = [(trial.vary(10, 13, 22),), (2,), (2, trial.vary(7, 4, 5))]
    for group in groups:
        calls: Calls = {}
        for shape in shapes:
            rows = torch.randint(1, 100, (group.size, *shape), generator=trial.generator)
            rows = rows.double() * BEYOND_FLOAT32 if len(shape) > 1 else rows.float()
            name = f"{shape[0]} elements" if len(shape) == 1 else f"a float64 matrix {shape}"
            if with_nan and len(shape) > 1:
                _fill_others_with_nan(rows)
            calls[name] = [row.clone() for row in rows], ()
        yield from _cases(trial, calls, group=group)


def _miscounted(got: Tensor, terms: list[Tensor]) -> bool:
    """Whether each element is a sum that takes each of its terms 0, 1 or 2 times."""
    counts = product(range(3), repeat=len(terms))
    sums = [torch.stack([n * term for n, term in zip(ns, terms)]).sum(0) for ns in counts]
    return bool((torch.stack(sums) == got).any(0).all())


def _sum_hint(case: Case, index: int, terms: list[Tensor]) -> Callable[[Tensor], str]:
    def hint(got: Tensor) -> str:
        total = torch.stack(terms).sum(0)
        right = (got == total).flatten()
        extra = len(right) % len(terms)
        if got.isinf().all() and total.dtype == torch.float64:
            return "These numbers are too large for float32. Keep the tensor's own dtype."
        if torch.equal(case.after[index], case.inputs[index]) and case.messages(index, "recv"):
            return "It is unchanged. Do you add into `tensor` itself? `a = a + b` makes a copy."
        if torch.equal(got, terms[index]):
            return "It is unchanged: no other rank's values were added to it."
        if extra and right[:-extra].all() and len(right) > extra:
            return f"Only the last {extra} elements are wrong. Does your split keep the remainder?"
        if any(torch.equal(got, term) for term in terms):
            return "Those are one rank's values. Add the chunk that arrives, instead of copying it."
        if is_close(got, total / len(terms)):
            return "That is the mean, not the sum."
        if _miscounted(got, terms):
            return "Some ranks' values are missing or counted twice. Add each rank's chunk once."
        return ""

    return hint


def _expect_scattered(case: Case) -> None:
    p = len(case.members)
    for index, whose in case.places():
        terms = [_chunks(tensor, p)[index] for tensor in case.inputs]
        got = _chunks(case.after[index], p)
        if not torch.equal(got[index], torch.stack(terms).sum(0)):
            sums = _chunks(torch.stack(case.inputs).sum(0), p)
            done = [i for i, chunk in enumerate(got) if len(chunk) and torch.equal(chunk, sums[i])]
            text = f"{whose} complete sum is in chunk {done[:1]}, not [{index}]."
            advice = "Which chunk must rank r send first, so that it receives chunk r last?"
            expect(not done, f"{text} {advice}")
        hint = _sum_hint(case, index, terms)
        expect_close(got[index], sum(terms), f"{whose} chunk {index}", hint)


def _gather_hint(case: Case, index: int, i: int) -> str:
    p = len(case.members)
    got = _chunks(case.after[index], p)[i]
    if torch.equal(got, _chunks(case.inputs[index], p)[i]):
        return "That chunk is unchanged: nothing was copied into it."
    if got.isnan().any():
        return "The other chunks can hold anything, even NaN. Overwrite them instead of adding."
    for rank, tensor in zip(case.members, case.inputs):
        for j, chunk in enumerate(_chunks(tensor, p)):
            if torch.equal(got, chunk):
                return (
                    f"That is what rank {rank} had in chunk {j}. In each round, send the chunk "
                    "that arrived in the round before. The receiver stores it at the same index."
                )
    return ""


def _expect_gathered(case: Case) -> None:
    p = len(case.members)
    for index, whose in case.places():
        for i, got in enumerate(_chunks(case.after[index], p)):
            hint = _gather_hint(case, index, i)
            expect_close(got, _chunks(case.inputs[i], p)[i], f"{whose} chunk {i}", hint)


def _expect_summed(case: Case) -> None:
    for index, whose in case.places():
        hint = _sum_hint(case, index, case.inputs)
        expect_close(case.after[index], sum(case.inputs), f"{whose} tensor", hint)


def _ring_check(
    name: str,
    does: str,
    expect_right: Callable[[Case], None],
    *,
    passes: int,
    with_nan: bool = False,
) -> Check:
    """Make the check of a collective that goes around the ring `passes` times."""
    exercise = Check(name=name, lesson=LESSON, calls=MESSAGES)

    @exercise.criterion(f"{does} on 2, 3 and 4 ranks", points=1)
    def values(trial: Trial) -> None:
        for case in _rings(trial, WORLDS):
            expect_right(case)

    @exercise.criterion("unequal chunks, a smaller group, and one rank", points=1, after=values)
    def awkward(trial: Trial) -> None:
        for case in _rings(trial, [WORLDS[0], *ODD_GROUPS], awkward=True, with_nan=with_nan):
            expect_right(case)

    rounds = "p - 1" if passes == 1 else f"{passes}(p - 1)"

    @exercise.criterion(f"{rounds} rounds, with n/p bytes per message", points=2, after=values)
    def costs(trial: Trial) -> None:
        for case in _rings(trial, WORLDS):
            p = len(case.members)
            limit = passes * (p - 1) * case.inputs[0].nbytes // p
            full = any(case.inputs[0].nbytes in case.messages(i, "send") for i in range(p))
            advice = "In each round, send one chunk, not the tensor." if full else ""
            case.expect_bytes([limit] * p, advice)
            case.expect_rounds(passes * (p - 1), "All the ranks can send in every round.")

    exercise.safe_on_nccl(points=1, after=values)
    return exercise


reduce_scatter = _ring_check(
    "ring_reduce_scatter", "sums each rank's chunk", _expect_scattered, passes=1
)
all_gather = _ring_check(
    "ring_all_gather", "gathers every chunk", _expect_gathered, passes=1, with_nan=True
)
all_reduce = _ring_check("ring_all_reduce", "sums a vector", _expect_summed, passes=2)

uneven = Check(name="uneven_all_to_all", lesson=LESSON, calls=MESSAGES)


def _deliveries(trial: Trial, groups: list[RankGroup], empty: bool = False) -> Iterator[Case]:
    for group in groups:
        p = group.size
        lengths = [[trial.rng.randint(1, 40) for _ in range(p)] for _ in range(p)]
        if empty:
            lengths[0], lengths[-1][0] = [0] * p, 0
        dtype = torch.float64 if empty else torch.float32
        inputs = [[trial.randn(n, dtype=dtype) for n in row] for row in lengths]
        calls: Calls = {f"{dtype} chunks": (inputs, ())}
        if empty:  # bfloat16 cannot hold 257, so lengths must not be sent in the chunks' dtype
            long = [[trial.randn(257).bfloat16() for _ in group.members] for _ in group.members]
            calls["bfloat16 chunks"] = long, ()
        yield from _cases(trial, calls, group=group)


def _expect_delivered(case: Case) -> None:
    p = len(case.members)
    for index, whose in case.places():
        got = case.returned[index]
        is_list = is_sequence(got, p)
        expect(is_list, f"{whose} result must be a list of {p} tensors, one from each rank.")
        for i in range(p):
            hint = f"It must be the chunk that group rank {i} had for this rank, with no padding."
            expect_close(got[i], case.inputs[i][index], f"{whose} result[{i}]", hint)


@uneven.criterion("delivers every chunk on 2, 3 and 4 ranks", points=1)
def delivers(trial: Trial) -> None:
    for case in _deliveries(trial, WORLDS):
        _expect_delivered(case)


@uneven.criterion("empty chunks, a smaller group, and one rank", points=1, after=delivers)
def delivers_anywhere(trial: Trial) -> None:
    for case in _deliveries(trial, ODD_GROUPS, empty=True):
        _expect_delivered(case)


@uneven.criterion("stays within the limits on bytes and rounds", points=2, after=delivers)
def within_budget(trial: Trial) -> None:
    for case in _deliveries(trial, WORLDS):
        p = len(case.members)
        limits = [
            sum(chunk.nbytes + 8 for i, chunk in enumerate(chunks) if i != index)
            for index, chunks in enumerate(case.inputs)
        ]
        case.expect_bytes(limits, "Send each chunk's length, and then the unpadded chunk.")
        case.expect_rounds(2 * (p - 1), "Every rank can send and receive in every round.")


uneven.safe_on_nccl(points=1, after=delivers)


# Warm-up: a broadcast in which the root sends to each other rank.
warm_up = Check(name="naive_broadcast", lesson=LESSON, calls=MESSAGES)


@warm_up.criterion("every member gets the root's tensor, for any root and group", points=0)
def naive_copies(trial: Trial) -> None:
    copies_anywhere.test(trial)
