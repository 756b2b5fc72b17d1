"""Actions and schedules, in the notation of `torch.distributed.pipelining`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

from shardlab.errors import InputError

MAX_ACTIONS = 1_000_000
_ACTION = r"([0-9]{1,9})([FBIW])([0-9]{1,9})"
_SINGLE = re.compile(_ACTION)
_PAIR = re.compile(rf"\(\s*{_ACTION}\s*;\s*{_ACTION}\s*\)(?:OVERLAP_F_B)?")


class ScheduleError(InputError):
    """A schedule that cannot be run. The message says which action is wrong, and why."""


class Action(NamedTuple):
    """One stage's work on one microbatch. `2F0` is stage 2's forward of microbatch 0."""

    stage: int
    kind: str  # F (forward), B (backward), I (input gradient) or W (weight gradient)
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"


Slot = tuple[Action, ...]  # one entry of a schedule: an action, or an F overlapped with a B


def format_slot(slot: Slot) -> str:
    return str(slot[0]) if len(slot) == 1 else f"({slot[0]};{slot[1]})OVERLAP_F_B"


def parse_slot(text: str) -> Slot:
    normalized = text.strip().upper() if isinstance(text, str) else ""
    match = _SINGLE.fullmatch(normalized) or _PAIR.fullmatch(normalized)
    if not match:
        raise ScheduleError(
            f"{text!r:.40} is not an action: write the stage, then F, B, I or W, then the "
            "microbatch, as in 2F0"
        )
    parts = match.groups()
    slot = [Action(int(s), k, int(m)) for s, k, m in zip(parts[::3], parts[1::3], parts[2::3])]
    slot.sort(key=lambda action: action.kind != "F")
    if len(slot) == 2 and (slot[0].kind, slot[1].kind) != ("F", "B"):
        raise ScheduleError(f"{text!r} must overlap one F with one B, as in (0F3;3B1)OVERLAP_F_B")
    return tuple(slot)


@dataclass(frozen=True)
class Schedule:
    """A pipeline schedule. `rows[rank]` lists what that rank runs, in order.

    A rank holds the stages that its actions name. A `forward_only` schedule has no backward passes,
    and is for evaluation.
    """

    rows: tuple[tuple[Slot, ...], ...]
    name: str = field(default="schedule", compare=False)
    forward_only: bool = False

    @classmethod
    def parse(cls, rows: Iterable[str | Iterable[str]], name: str = "schedule") -> Self:
        """Read each rank's actions, such as `["0F0", "0B0"]` or `"0F0 0B0"`, without validation."""
        cells = (row.split() if isinstance(row, str) else row for row in rows)
        return cls(tuple(tuple(map(parse_slot, row)) for row in cells), name)

    def forwards(self) -> Self:
        """Return a forward-only schedule with the same forward passes in the same order."""
        rows = (tuple((a,) for slot in row for a in slot if a.kind == "F") for row in self.rows)
        return type(self)(tuple(rows), self.name, forward_only=True)

    @property
    def order(self) -> list[list[str]]:
        """Each rank's actions as strings."""
        return [[format_slot(slot) for slot in row] for row in self.rows]

    @property
    def ranks(self) -> int:
        return len(self.rows)

    @cached_property
    def placement(self) -> tuple[tuple[int, ...], ...]:
        """For each rank, the stages that it holds."""
        return tuple(tuple(sorted({a.stage for slot in row for a in slot})) for row in self.rows)

    @cached_property
    def stages(self) -> int:
        return 1 + max((stages[-1] for stages in self.placement if stages), default=-1)

    @cached_property
    def microbatches(self) -> int:
        return 1 + max((a.microbatch for row in self.rows for s in row for a in s), default=-1)

    def actions(self, rank: int) -> Iterator[Action]:
        """Yield a rank's actions in order. An overlapped pair gives its F and then its B."""
        return (action for slot in self.rows[rank] for action in slot)

    def holders(self, stage: int) -> list[int]:
        """Return the ranks that hold the stage. DualPipe has two, and other schedules have one."""
        return [rank for rank, stages in enumerate(self.placement) if stage in stages]

    def __str__(self) -> str:
        return "\n".join(f"rank {rank}: {' '.join(row)}" for rank, row in enumerate(self.order))

    def __repr__(self) -> str:
        return f"<Schedule {self.name}: {self.ranks} ranks, {self.microbatches} microbatches>"
