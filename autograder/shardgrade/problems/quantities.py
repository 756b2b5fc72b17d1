"""Reading an answer such as "2 * 7/8 * 14 GB / 50 GB/s", without running it.

A unit belongs to the number or the bracket before it, so "14 GB / 50 GB/s" is a time. The exception
is a product whose only unit is its last word, and is of the kind asked for: "1/3 ms" is a time too,
and "100/3 %" a third.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Measure = Literal["bytes", "seconds", "share", "number", "count"]  # a count is a whole number
MAX_CHARACTERS = 500


class NotAQuantity(ValueError):
    """Its text tells the learner how to write the answer."""


class Powers(NamedTuple):
    """A rate of bytes a second is (1, -1)."""

    bytes: float = 0
    seconds: float = 0


PLAIN, BYTES, SECONDS = Powers(), Powers(bytes=1), Powers(seconds=1)
_ASKED = {"bytes": BYTES, "seconds": SECONDS}
_CALLED = {BYTES: "a size", SECONDS: "a time", Powers(1, -1): "a rate", PLAIN: "a plain number"}


@dataclass(frozen=True)
class Quantity:
    value: float  # in bytes and seconds
    powers: Powers = PLAIN

    def __mul__(self, other: "Quantity") -> "Quantity":
        powers = (mine + theirs for mine, theirs in zip(self.powers, other.powers))
        return Quantity(self.value * other.value, Powers(*powers))

    def __pow__(self, exponent: float) -> "Quantity":
        powers = Powers(*(power * exponent for power in self.powers))
        return Quantity(math.pow(self.value, exponent), powers)


def _units() -> dict[str, Quantity]:
    """By name. A name in lower case also stands for its other spellings."""
    plain = {"%": 0.01, "percent": 0.01, "k": 1e3, "thousand": 1e3, "M": 1e6, "million": 1e6}
    plain |= {"G": 1e9, "bn": 1e9, "billion": 1e9, "T": 1e12, "trillion": 1e12}
    counted = (
        "gpu rank token parameter param microbatch microbatches step update choice time number"
    )
    plain |= dict.fromkeys(counted.split(), 1)
    times = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "min": 60, "h": 3600, "hr": 3600}
    times |= {"nanosecond": 1e-9, "microsecond": 1e-6, "millisecond": 1e-3, "second": 1}
    times |= {"usec": 1e-6, "msec": 1e-3, "minute": 60, "hour": 3600, "day": 86_400}
    sizes = {"B": 1, "byte": 1, "gig": 1e9, "bit": 1 / 8}
    prefixes = [("k", "kilo"), ("m", "mega"), ("g", "giga"), ("t", "tera"), ("p", "peta")]
    for power, (letter, prefix) in enumerate(prefixes, 1):
        decimal, binary = 1000.0**power, 1024.0**power
        sizes |= {f"{letter}b": decimal, f"{prefix}byte": decimal}
        sizes |= {f"{letter}ib": binary, f"{prefix[:2]}bibyte": binary}
        bits = f"{letter.upper()}b", f"{letter}bit", f"{prefix}bit"
        sizes |= dict.fromkeys(bits, decimal / 8)
        plain[f"{letter}flop"] = decimal
    kinds = (plain, PLAIN), (times, SECONDS), (sizes, BYTES)
    return {name: Quantity(size, powers) for table, powers in kinds for name, size in table.items()}


_UNITS = _units()
_SLACK = 1e-9  # so that 0.3 / 0.1 is 3 to `ceil` and `floor`
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "ceil": lambda x: math.ceil(x - _SLACK),
    "floor": lambda x: math.floor(x + _SLACK),
    "log2": math.log2,
    "exp": math.exp,
}
_SIGNS = {"×": "*", "·": "*", "÷": "/", "−": "-", "–": "-", "^": "**", "²": "**2", "³": "**3"}
_SPELLINGS = str.maketrans(_SIGNS | {"µ": "u", "μ": "u", "√": "sqrt", "~": "", "≈": "="})
_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:[, \u00a0\u202f]\d{3})+(?!\d)")
_FILLER = re.compile(
    r"(?i)^\s*(about|roughly)\b|\bmath\.|(\b(per|an?|each) +|/ *)(rank|gpu|node)\s*$"
)
_TOKEN = re.compile(r"(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|log2|[A-Za-z]+(?:/s\b)?|\*\*|\S")


def _unit(word: str) -> Quantity | None:
    if word.endswith("/s") and (above := _unit(word.removesuffix("/s"))):
        return above * Quantity(1, SECONDS) ** -1
    spellings = word, word.lower(), word.lower().removesuffix("s")
    return next((_UNITS[name] for name in spellings if name in _UNITS), None)


def _common_powers(terms: list[Quantity]) -> Powers:
    if len({term.powers for term in terms}) > 1:
        raise NotAQuantity(
            "its terms have different units: give each its own, or write (3 + 4) GB in brackets"
        )
    return terms[0].powers


class _Parser:
    def __init__(self, tokens: list[str], asked: Powers) -> None:
        self.tokens, self.asked = tokens, asked

    def take(self, *wanted: str) -> str | None:
        return self.tokens.pop(0) if self.tokens and self.tokens[0] in wanted else None

    def stumble(self) -> NotAQuantity:
        if not self.tokens:
            return NotAQuantity("it ends too early: is a number or a bracket missing?")
        if self.tokens[0] == "(":
            return NotAQuantity("write * before a bracket that multiplies, as in 2 * (8 - 1)")
        return NotAQuantity(
            f"{self.tokens[0]!r} does not fit there: use numbers, + - * / ^, brackets, and units "
            "such as GB, GiB, ms, GB/s and %"
        )

    def sum(self) -> Quantity:
        terms = [self.product()]
        while sign := self.take("+", "-"):
            terms.append(self.product() * Quantity(-1 if sign == "-" else 1))
        return Quantity(sum(term.value for term in terms), _common_powers(terms))

    def product(self) -> Quantity:
        total, unit = self.factor()
        total *= unit
        has_units = total.powers != PLAIN
        while sign := self.take("*", "x", "/"):
            number, unit = self.factor()
            exponent = -1 if sign == "/" else 1
            is_last = self.tokens[:1] not in (["*"], ["x"], ["/"])
            is_asked_for = unit.powers == self.asked != PLAIN or unit == _UNITS["%"]
            is_for_all = is_last and not has_units and is_asked_for
            total *= number**exponent * unit ** (1 if is_for_all else exponent)
            has_units |= (number * unit).powers != PLAIN
        return total

    def factor(self) -> tuple[Quantity, Quantity]:
        """A number, and the units that follow it."""
        number, unit = self.power(), Quantity(1)
        while self.tokens and (more := _unit(self.tokens[0])):
            unit *= more
            self.tokens.pop(0)
        return number, unit

    def power(self) -> Quantity:
        if self.take("-"):
            return Quantity(-1) * self.power()
        base = self.atom()
        return base ** self.plain(self.power()) if self.take("**") else base

    def atom(self) -> Quantity:
        if self.tokens and re.match(r"\.?\d", self.tokens[0]):
            return Quantity(float(self.tokens.pop(0).replace("_", "")))
        function = self.take("min", "max", "sqrt", *_FUNCTIONS)
        if not self.take("("):
            raise self.stumble()
        inside = [self.sum()]
        while function in ("min", "max") and self.take(","):
            inside.append(self.sum())
        if not self.take(")"):
            raise self.stumble()
        if function in ("min", "max"):
            pick: Any = min if function == "min" else max
            return Quantity(pick(each.value for each in inside), _common_powers(inside))
        if function in _FUNCTIONS:
            return Quantity(_FUNCTIONS[function](self.plain(inside[0])))
        return inside[0] ** 0.5 if function else inside[0]

    @staticmethod
    def plain(quantity: Quantity) -> float:
        if quantity.powers != PLAIN:
            raise NotAQuantity("an exponent, or what is rounded, must be a plain number")
        return quantity.value


def read(text: str, measure: Measure) -> float:
    """In bytes or seconds, which is also what a number with no unit is taken to be in."""
    if len(text) > MAX_CHARACTERS:
        raise NotAQuantity(f"it has over {MAX_CHARACTERS} characters: give only the result")
    result = text.translate(_SPELLINGS).rpartition("=")[2]  # working may come before it
    result = _GROUPED.sub(lambda number: re.sub(r"\D", "", number[0]), _FILLER.sub("", result))
    if re.search(r"\d,\d", result):
        raise NotAQuantity("write decimals with a point, as in 1.5, and a space after other commas")
    asked = _ASKED.get(measure, PLAIN)
    parser = _Parser(_TOKEN.findall(result.strip().removesuffix(".")), asked)
    try:
        quantity = parser.sum()
    except NotAQuantity:
        raise
    except (ArithmeticError, ValueError, RecursionError):
        quantity = Quantity(math.nan)
    if not math.isfinite(quantity.value):
        raise NotAQuantity("it has no value: look for a division by zero, or a huge power")
    if parser.tokens:
        raise parser.stumble()
    if quantity.powers not in (asked, PLAIN):
        found = _CALLED.get(quantity.powers, "a mixture of units")
        billions = ' B means bytes: write "billion" out.' * bool(re.search(r"\d ?B\b", result))
        raise NotAQuantity(
            f"it is {found}, and {_CALLED[asked]} is asked for.{billions}".rstrip(".")
        )
    return quantity.value


_SHOWN_IN = {
    "bytes": {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3, "bytes": 1},
    "seconds": {"min": 60, "s": 1, "ms": 1e-3, "µs": 1e-6},
    "share": {"%": 0.01},
}


def shown(value: float, measure: Measure) -> str:
    """To four digits, in a form that `read` takes."""
    units: dict[str, Any] = _SHOWN_IN.get(measure, {"": 1})
    name = next((name for name, size in units.items() if abs(value) >= size), list(units)[-1])
    number = value if measure == "count" else float(f"{value / units[name]:.4g}")
    return f"{number:,.12g} {name}".strip()
