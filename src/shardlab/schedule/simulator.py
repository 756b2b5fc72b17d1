"""Simulating a schedule: each rank runs its actions in order, each one as early as possible."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from shardlab.schedule.actions import Action, Schedule, ScheduleError, Slot, format_slot
from shardlab.schedule.costs import Costs
from shardlab.schedule.validation import find_owners

_IN_FLIGHT_CHANGE = {"F": 1, "I": 0, "B": -1, "W": -1}


@dataclass(frozen=True, repr=False)
class Simulation:
    """`starts[rank][i]` and `ends[rank][i]` are the times of `schedule.rows[rank][i]`."""

    schedule: Schedule
    starts: list[list[float]]
    ends: list[list[float]]

    @property
    def makespan(self) -> float:
        """The time of the step, from the first start to the last end."""
        return max((ends[-1] for ends in self.ends if ends), default=0)

    @cached_property
    def busy(self) -> list[float]:
        """The time that each rank spends computing."""
        return [sum(ends) - sum(starts) for starts, ends in zip(self.starts, self.ends)]

    @property
    def bubble(self) -> float:
        """Idle time divided by busy time: (p − 1)/m for GPipe."""
        busy = sum(self.busy)
        return max(0.0, (self.schedule.ranks * self.makespan - busy) / busy) if busy else 0.0

    @property
    def idle_share(self) -> float:
        """Idle time divided by total time: (p − 1)/(m + p − 1) for GPipe."""
        return self.bubble / (1 + self.bubble)

    @property
    def longest_span(self) -> float:
        """The longest time from one rank's first start to its last end."""
        return max(ends[-1] - starts[0] for starts, ends in zip(self.starts, self.ends))

    @cached_property
    def peak_in_flight(self) -> list[int]:
        """For each rank, the most forwards whose activations it holds at once."""
        if self.schedule.forward_only:
            return [1] * self.schedule.ranks
        return [
            max(accumulate(_IN_FLIGHT_CHANGE[action.kind] for slot in row for action in slot))
            for row in self.schedule.rows
        ]

    def __repr__(self) -> str:
        return (
            f"<Simulation of {self.schedule.name}: makespan {self.makespan:g}, "
            f"bubble {self.bubble:.3f}, peak in flight {self.peak_in_flight}>"
        )


class Wait(NamedTuple):
    """`rank` cannot start `slot` until rank `holder` has run `needs`."""

    rank: int
    slot: Slot
    needs: Action
    holder: int


class Deadlock(ScheduleError):
    """Ranks that wait for each other. `so_far` has the times of the actions that did run."""

    def __init__(self, cycle: list[Wait], so_far: Simulation) -> None:
        self.cycle, self.so_far = cycle, so_far
        waits = [
            f"rank {rank} is at {format_slot(slot)}, which needs {needs} from "
            + ("later in its own schedule" if holder == rank else f"rank {holder}")
            for rank, slot, needs, holder in cycle
        ]
        if len(waits) > 4:
            waits[2:-1] = [f"{len(waits) - 3} more ranks wait in turn"]
        super().__init__(
            f"deadlock: {'; '.join(waits)}. Move one of the needed actions to an earlier position"
        )

    def __reduce__(self) -> tuple[type, tuple[list[Wait], Simulation]]:
        return Deadlock, (self.cycle, self.so_far)


def validate(schedule: Schedule) -> Schedule:
    """Return the schedule, or raise a `ScheduleError` that says why it cannot run."""
    simulate(schedule)
    return schedule


def simulate(schedule: Schedule, costs: Costs | None = None) -> Simulation:
    """Return the start and end time of every action, or raise a `ScheduleError`.

    The time that this takes is linear in the number of actions.
    """
    costs = costs or Costs()
    owners = find_owners(schedule)
    m, last_stage = schedule.microbatches, schedule.stages - 1
    table = costs.table(schedule.stages)
    result = Simulation(schedule, [[] for _ in schedule.rows], [[] for _ in schedule.rows])

    # When each output and each input gradient was finished, indexed like `owners`.
    outputs: list[float | None] = [None] * len(owners)
    gradients: list[float | None] = [None] * len(owners)
    blocked: dict[int, tuple[str, int]] = {}  # for each blocked rank, the result that it needs

    def ready_at(rank: int, slot: Slot, time: float) -> float | None:
        for stage, kind, microbatch in slot:
            if kind == "W" or stage == (0 if kind == "F" else last_stage):
                continue  # it depends only on earlier actions of the same rank
            index = (stage - 1 if kind == "F" else stage + 1) * m + microbatch
            done = (outputs if kind == "F" else gradients)[index]
            if done is None:
                blocked[rank] = kind, index
                return None
            if owners[index] != rank:
                done += costs.p2p
            if done > time:
                time = done
        return time

    runnable = list(range(schedule.ranks))
    while runnable:
        rank = runnable.pop()
        row, starts, ends = schedule.rows[rank], result.starts[rank], result.ends[rank]
        for position in range(len(ends), len(row)):
            slot = row[position]
            start = ready_at(rank, slot, ends[-1] if ends else 0)
            if start is None:
                break
            end = start + duration(slot, table)
            starts.append(start)
            ends.append(end)
            for stage, kind, microbatch in slot:
                if kind == "W":
                    continue
                index = stage * m + microbatch
                (outputs if kind == "F" else gradients)[index] = end
                consumer = index + m if kind == "F" else index - m
                if 0 <= consumer < len(owners) and owners[consumer] in blocked:
                    del blocked[owners[consumer]]
                    runnable.append(owners[consumer])
    if blocked:
        raise Deadlock(_cycle(result, blocked, owners), result)
    return result


def duration(slot: Slot, table: dict[str, list[float]]) -> float:
    stage, kind, _ = slot[0]
    if len(slot) == 1:
        return table[kind][stage]
    return table["FB"][stage] if "FB" in table else table["F"][stage] + table["B"][slot[1].stage]


def _cycle(
    so_far: Simulation, blocked: dict[int, tuple[str, int]], owners: list[int]
) -> list[Wait]:
    """Follow the waits from one blocked rank until a rank repeats, and return that cycle."""
    schedule = so_far.schedule
    waits: dict[int, Wait] = {}
    rank = min(blocked)
    while rank not in waits:
        kind, index = blocked[rank]
        stage, microbatch = divmod(index, schedule.microbatches)
        wanted = {Action(stage, k, microbatch) for k in ("F" if kind == "F" else "BI")}
        needs = next(action for action in schedule.actions(owners[index]) if action in wanted)
        waits[rank] = Wait(rank, schedule.rows[rank][len(so_far.ends[rank])], needs, owners[index])
        rank = owners[index]
    return list(waits.values())[list(waits).index(rank) :]
