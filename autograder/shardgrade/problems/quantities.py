"""The value of an answer to a calculation, and the other values that its text could mean."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from shardgrade.problems.expressions import Choices, NotAQuantity, Parser, Term, Token, tokenize
from shardgrade.problems.units import BYTES, PLAIN, RATE, SECONDS

Measure = Literal["bytes", "seconds", "share", "number", "count"]  # a count is a whole number
MAX_CHARACTERS = 500
MAX_PARSES = 512

_ASKED = {"bytes": BYTES, "seconds": SECONDS}
_CALLED = {BYTES: "a size", SECONDS: "a time", RATE: "a rate", PLAIN: "a plain number"}
_NO_VALUE = "it has no value: look for a division by zero, or a huge power"
_SHOWN_IN: dict[str, dict[str, float]] = {
    "bytes": {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3, "bytes": 1},
    "seconds": {"min": 60, "s": 1, "ms": 1e-3, "µs": 1e-6},
    "share": {"%": 0.01},
}


class Reading(NamedTuple):
    value: float  # in bytes or seconds, which is also the unit of a number that has none
    expression: str  # with brackets and full words, so that it has only this reading
    measure: Measure

    def __str__(self) -> str:
        result = shown(self.value, self.measure)
        is_same = result.replace(" ", "") == self.expression.replace(" ", "")
        return result if is_same else f"{self.expression} = {result}"


class Ambiguous(NotAQuantity):
    def __init__(self, first: Reading, second: Reading) -> None:
        super().__init__(f"it can mean {first}, or {second}. Write the one that you mean")


def _checked(term: Term, measure: Measure) -> Reading:
    asked, dimension = _ASKED.get(measure, PLAIN), term.quantity.dimension
    if not math.isfinite(term.quantity.value):
        raise NotAQuantity(_NO_VALUE)
    if dimension not in (asked, PLAIN):
        found = _CALLED.get(dimension, "a mixture of units")
        raise NotAQuantity(f"it is {found}, and {_CALLED[asked]} is asked for")
    return Reading(term.quantity.value, term.text, measure)


def _parses(tokens: list[Token], measure: Measure) -> Iterator[tuple[int, Reading | NotAQuantity]]:
    """Yield the outcome of each combination of choices, with its number of unusual choices."""
    pending: list[tuple[bool, ...]] = [()]
    for _ in range(MAX_PARSES):
        choices = Choices(pending.pop())
        outcome: Reading | NotAQuantity
        try:
            outcome = _checked(Parser(tokens, choices, measure == "share").parse(), measure)
        except NotAQuantity as error:
            outcome = error
        except (ArithmeticError, ValueError, RecursionError):
            outcome = NotAQuantity(_NO_VALUE)
        yield choices.unusual, outcome
        new = range(len(choices.given), len(choices.made))
        pending += [(*choices.made[:at], True) for at in new]
        if not pending:
            return
    raise NotAQuantity("it can be read in too many ways: give only the result")


def readings(text: str, measure: Measure) -> list[Reading]:
    """The usual reading of `text`, followed by any less usual ones that have other values.

    Raises `Ambiguous` if two readings are equally usual, and `NotAQuantity` if there is none.
    """
    if len(text) > MAX_CHARACTERS:
        raise NotAQuantity(f"it has over {MAX_CHARACTERS} characters: give only the result")
    outcomes = sorted(_parses(tokenize(text), measure), key=lambda outcome: outcome[0])
    distinct: list[tuple[int, Reading]] = []
    for unusual, found in outcomes:
        if isinstance(found, Reading) and not any(
            math.isclose(found.value, known.value) for _, known in distinct
        ):
            distinct.append((unusual, found))
    if not distinct:
        raise NotAQuantity(str(outcomes[0][1]))
    if len(distinct) > 1 and distinct[0][0] == distinct[1][0]:
        raise Ambiguous(distinct[0][1], distinct[1][1])
    return [reading for _, reading in distinct]


def read(text: str, measure: Measure) -> float:
    """The value of the usual reading, in bytes or seconds."""
    return readings(text, measure)[0].value


def shown(value: float, measure: Measure) -> str:
    """Format a value to four digits, in a form that `read` accepts."""
    units = _SHOWN_IN.get(measure, {"": 1})
    name = next((name for name, size in units.items() if abs(value) >= size), list(units)[-1])
    number = value if measure == "count" else float(f"{value / units[name]:.4g}")
    # Spaces group the digits, because many readers take a comma for a decimal point.
    digits = f"{number:,.12g}".replace(",", " " if abs(number) >= 10_000 else "")
    return f"{digits} {name}".strip()
