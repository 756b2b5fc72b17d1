"""The sends and receives that a schedule needs, in an order that cannot deadlock.

NCCL runs a rank's calls in the order in which they were posted, and a send may block until its
receive is posted. So we sort all messages by their simulated send time, and every rank posts its
messages in that order. The earliest unfinished message is then first in the queue on both ranks.
"""

from bisect import bisect_right
from itertools import pairwise
from typing import NamedTuple

from shardlab.schedule.actions import Action, Schedule, Slot
from shardlab.schedule.costs import Costs
from shardlab.schedule.simulator import simulate
from shardlab.schedule.validation import find_owners


class Message(NamedTuple):
    """An activation or a gradient that is sent from one rank to another."""

    source: int
    target: int
    needed_by: Action  # the F or B that needs it; an I is also written as B here


class Instruction(NamedTuple):
    """One instruction for a rank: post `posts`, wait for the oldest `waits`, and run `slot`."""

    posts: list[Message]
    waits: int
    slot: Slot  # empty in a rank's last instruction


def consumer(action: Action) -> Action:
    """Return the action that needs the result of an F, B or I. Its stage may be out of range."""
    stage, kind, microbatch = action
    return Action(stage + 1, "F", microbatch) if kind == "F" else Action(stage - 1, "B", microbatch)


def plan_messages(schedule: Schedule, costs: Costs | None = None) -> list[list[Instruction]]:
    """Return each rank's instructions. Any costs are safe, and accurate costs minimize waiting."""
    if costs and not all(map(all, costs.table(schedule.stages).values())):
        costs = None  # with actions of zero duration, the order of messages would be ambiguous
    ends = simulate(schedule, costs).ends
    owners, m = find_owners(schedule), schedule.microbatches

    timed_messages = []
    for rank, row in enumerate(schedule.rows):
        for slot, end in zip(row, ends[rank]):
            for needed_by in (consumer(action) for action in slot if action.kind != "W"):
                if 0 <= needed_by.stage < schedule.stages:
                    target = owners[needed_by.stage * m + needed_by.microbatch]
                    if target != rank:
                        timed_messages.append((end, Message(rank, target, needed_by)))

    # Each of the two ranks posts a message in its last gap between actions up to the send time.
    posts: list[list[list[Message]]] = [[[] for _ in range(len(row) + 1)] for row in schedule.rows]
    for time, message in sorted(timed_messages):
        for rank in message.source, message.target:
            posts[rank][bisect_right(ends[rank], time)].append(message)
    for rank, rank_posts in enumerate(posts):
        _post_receives_early(rank, rank_posts)
    return [_instructions(row, rank_posts) for row, rank_posts in zip(schedule.rows, posts)]


def _post_receives_early(rank: int, posts: list[list[Message]]) -> None:
    """Move each receive one action earlier, unless a send comes before it. The order is kept.

    Real durations differ from the costs, and a receive that is posted late blocks its sender.
    """
    for before, current in pairwise(posts):
        while current and current[0].target == rank:
            before.append(current.pop(0))


def _instructions(row: tuple[Slot, ...], posts: list[list[Message]]) -> list[Instruction]:
    position = {message.needed_by: n for n, message in enumerate((x for p in posts for x in p), 1)}
    instructions, waited = [], 0
    for slot, before in zip(row, posts):
        inputs = [a._replace(kind="B") if a.kind == "I" else a for a in slot]
        needed = max(waited, *(position.get(action, 0) for action in inputs))
        instructions.append(Instruction(before, needed - waited, slot))
        waited = needed
    return [*instructions, Instruction(posts[-1], len(position) - waited, ())]
