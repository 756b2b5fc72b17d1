"""The duration of each kind of action, for the simulator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Self

from shardlab.errors import InputError

Cost = float | Sequence[float]  # one number, or one for each stage


@dataclass(frozen=True)
class Costs:
    """The durations of actions and of a message, all in the same unit.

    Each action's cost is one number, or a sequence with a number for each stage. B defaults to I +
    W. FB is the cost of an overlapped pair, and defaults to F + B.
    """

    F: Cost = 1
    B: Cost | None = None
    I: Cost = 1
    W: Cost = 1
    FB: Cost | None = None  # if given per stage, the stage of the pair's F is used
    p2p: float = 0  # the latency of a message between two ranks

    def __post_init__(self) -> None:
        if not isinstance(self.p2p, Real):
            raise InputError("p2p is one number for every link, such as p2p=0.5")
        for name, cost in self._given().items():
            for value in cost if isinstance(cost, Sequence) else [cost]:
                if not (math.isfinite(value) and value >= 0):
                    raise InputError(f"the cost {name} is {value}: give a finite time, 0 or more")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read text such as `F=1,B=2,p2p=0.5`. `F=18:16:21` gives a cost for each stage."""
        names = {field.name.lower(): field.name for field in fields(cls)}
        given: dict[str, Any] = {}
        for item in filter(None, map(str.strip, text.split(","))):
            key, _, numbers = item.partition("=")
            try:
                name = names[key.strip().lower()]
                values = [float(number) for number in numbers.split(":")]
            except (KeyError, ValueError):
                raise InputError(
                    f"cannot read the cost {item!r}: write F, B, I, W, FB or p2p, then a number "
                    "with a decimal point, as in F=1.5,B=3 or, for each stage, F=18:16:21"
                ) from None
            if name in given:
                raise InputError(f"the cost {name} is given twice: keep one")
            values = [int(value) if value.is_integer() else value for value in values]
            given[name] = values[0] if len(values) == 1 else tuple(values)
        return cls(**given)

    def table(self, stages: int) -> dict[str, list[float]]:
        """Return the cost of each kind of action at each stage. FB is included only if given."""
        table = {}
        for name, cost in self._given().items():
            table[name] = list(cost) if isinstance(cost, Sequence) else [cost] * stages
            if len(table[name]) != stages:
                raise InputError(
                    f"{name} has {len(table[name])} costs and the schedule has {stages} stages: "
                    f"give one number, or {stages}"
                )
        del table["p2p"]
        table.setdefault("B", [i + w for i, w in zip(table["I"], table["W"])])
        return table

    def scaled(self, factor: float) -> Self:
        """Multiply all costs except `p2p` by `factor`. Use 1/v for v chunks per rank."""
        changes: dict[str, Any] = {
            name: tuple(c * factor for c in cost) if isinstance(cost, Sequence) else cost * factor
            for name, cost in self._given().items()
            if name != "p2p"
        }
        return replace(self, **changes)

    def _given(self) -> dict[str, Cost]:
        return {name: cost for name, cost in vars(self).items() if cost is not None}
