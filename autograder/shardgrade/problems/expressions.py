"""A parser for an answer such as "2 * 7/8 * 14 GB / 50 GB/s". It never runs the text as code.

People's arithmetic is ambiguous: "15/16 billion" has the billion outside the fraction, and
"30 billion / 2 million" has the million in the divisor. Wherever the text allows two readings, the
parser asks `Choices` which one to take. `quantities.py` runs it once for each combination.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardgrade.problems.units import COUNTED, PLAIN, Dimension, Quantity, unit_named


class NotAQuantity(ValueError):
    """The message tells the learner how to write the answer."""


class Choices:
    """The decisions of one parse. The first ones are given, and the rest take option 0."""

    def __init__(self, given: tuple[bool, ...]) -> None:
        self.given = given
        self.made: list[bool] = []
        self.unusual = 0  # how many decisions went against the way that people usually write

    def choose(self, usual: bool | None) -> bool:
        """Decide a yes-or-no question. `usual` is None if people mean both equally often."""
        answer = len(self.made) < len(self.given) and self.given[len(self.made)]
        self.made.append(answer)
        self.unusual += usual is not None and answer != usual
        return answer


class Token(NamedTuple):
    text: str
    attached: bool  # no space comes before it


@dataclass(frozen=True)
class Term:
    """A value, and its expression with the brackets that show how it was read."""

    quantity: Quantity
    text: str
    has_unit: bool = False


_SLACK = 1e-9  # so that 0.3 / 0.1 is 3 to `ceil` and `floor`
_FUNCTIONS: dict[str, Callable[[float], float]] = {
    "ceil": lambda x: math.ceil(x - _SLACK),
    "floor": lambda x: math.floor(x + _SLACK),
    "log2": math.log2,
    "exp": math.exp,
}
_SIGNS = {"×": " x ", "·": " x ", "⋅": " x ", "÷": "/", "−": "-", "–": "-", "^": "**", ";": ", "}
_SPELLINGS = str.maketrans(_SIGNS | {"µ": "u", "μ": "u", "√": "sqrt", "~": "", "≈": "="})
_SUPERSCRIPT = re.compile("[⁻⁺]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_ON_THE_LINE = str.maketrans("⁻⁺⁰¹²³⁴⁵⁶⁷⁸⁹", "-+0123456789")
_SPACED_THOUSANDS = re.compile(r"(?<![\d.])[1-9]\d{0,2}(?:[ \u00a0\u202f\u2009']\d{3})+(?!\d)")
_PER_SECOND = re.compile(r"(?i)(?<=[a-z])(?: *(?:/|per ) *(?:seconds?|sec|s))\b")
_FILLER = re.compile(
    r"(?i)^\s*(?:about|roughly)\b|\bmath\."
    rf"|(?:\b(?:per|an?|each) +|/ *)(?:{'|'.join(COUNTED)})\b"
    r"|(?<=[\d) ])x\s*$"  # a ratio, as in 2.5x
)
_TOKEN = re.compile(
    r"(\s*)((?:\d[\d_]*(?:[.,]\d[\d_]*)*\.?|\.\d+)(?:[eE][-+]?\d+)?|log2|x(?=\d)"
    r"|[A-Za-z]+(?:/s\b)?|\*\*|\S)"
)
_WITH_POINT = re.compile(r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d*)(?:\.\d*)?(?:e[-+]?\d+)?")
_SWAP_SEPARATORS = str.maketrans(",.", ".,")


def tokenize(text: str) -> list[Token]:
    """The tokens of the result: working may come before an equals sign."""
    text = _SUPERSCRIPT.sub(lambda power: f"^({power[0].translate(_ON_THE_LINE)})", text)
    text = text.translate(_SPELLINGS).rpartition("=")[2].strip().removesuffix(".")
    text = _FILLER.sub("", _PER_SECOND.sub("/s", text))
    text = _SPACED_THOUSANDS.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    return [Token(word, not space) for space, word in _TOKEN.findall(text)]


def _is_number(text: str) -> bool:
    return bool(re.match(r"\.?\d", text))


def _common_dimension(terms: list[Term]) -> Dimension:
    if len({term.quantity.dimension for term in terms}) > 1:
        raise NotAQuantity(
            "its terms have different units: give each term a unit, or use brackets, as in "
            "(3 + 4) GB"
        )
    return terms[0].quantity.dimension


def _plain(term: Term) -> float:
    if term.quantity.dimension != PLAIN:
        raise NotAQuantity("an exponent, or a value that is rounded, must have no unit")
    return term.quantity.value


def _with_unit(number: Term, unit: Term) -> Term:
    if not unit.has_unit:
        return number
    return Term(number.quantity * unit.quantity, f"{number.text} {unit.text}", True)


def _bracketed(term: Term) -> Term:
    return replace(term, text=f"({term.text})")


def _times(left: Term, right: Term, sign: str) -> Term:
    quantity = left.quantity * right.quantity ** (-1 if sign == "/" else 1)
    return Term(quantity, f"{left.text} {sign} {right.text}", left.has_unit or right.has_unit)


class Parser:
    """Recursive descent, with one method for each level of precedence."""

    def __init__(self, tokens: list[Token], choices: Choices, asks_for_share: bool) -> None:
        self.tokens, self.choices, self.asks_for_share = list(tokens), choices, asks_for_share
        self.at = 0
        self.in_arguments = False  # directly inside the brackets of min or max
        self.has_spaced_comma = any(token.text == "," for token in tokens)
        self.decimal_comma: bool | None = None  # decided once for the whole text

    def parse(self) -> Term:
        term = self.sum()
        if self.peek():
            raise self.unexpected()
        return term

    def peek(self, offset: int = 0) -> str:
        at = self.at + offset
        return self.tokens[at].text if 0 <= at < len(self.tokens) else ""

    def take(self, *wanted: str) -> str:
        found = self.peek() if self.peek() in wanted else ""
        self.at += bool(found)
        return found

    def unexpected(self) -> NotAQuantity:
        if not self.peek():
            return NotAQuantity("it ends too early: is a number or a bracket missing?")
        if self.peek() == "(":
            return NotAQuantity("write * before a bracket that multiplies, as in 2 * (8 - 1)")
        return NotAQuantity(
            f"{self.peek()!r} does not fit there: use numbers, + - * / ^, brackets, and units "
            "such as GB, GiB, ms, GB/s and %"
        )

    def sum(self) -> Term:
        total = self.product()
        while sign := self.take("+", "-"):
            term = self.product()
            # In "6 + 1.5 billion", the last word may be meant for both terms.
            word = self.peek(-1)
            scale = unit_named(word)
            may_share = not total.has_unit and scale and scale.dimension == PLAIN
            if scale and may_share and scale.value > 1 and self.choices.choose(usual=False):
                total = _with_unit(_bracketed(total), Term(scale, word, True))
            value = total.quantity.value + term.quantity.value * (-1 if sign == "-" else 1)
            quantity = Quantity(value, _common_dimension([total, term]))
            has_unit = total.has_unit or term.has_unit
            total = Term(quantity, f"{total.text} {sign} {term.text}", has_unit)
        return total

    def product(self) -> Term:
        total = _with_unit(self.power(), self.units())
        while sign := self.take("*", "x", "/"):
            if sign == "/":
                total = self.quotient(total)
            else:
                total = _times(total, _with_unit(self.power(), self.units()), "*")
        return total

    def quotient(self, numerator: Term) -> Term:
        """What follows a slash: the unit may belong to the divisor or to the whole quotient."""
        slash, start = self.tokens[self.at - 1], self.at
        divisor = self.power()
        is_fraction = (  # two small whole numbers with no spaces, as in 15/16
            slash.attached
            and self.at == start + 1
            and self.tokens[start].attached
            and all(re.fullmatch(r"\d{1,3}", self.peek(offset)) for offset in (-3, -1))
        )
        if self.peek() in ("*", "x") and (self.peek(1), self.peek(2)) == ("10", "**"):
            # "14 / 5 × 10^9" may be in scientific notation.
            if self.choices.choose(usual=False if self.peek() == "*" else None):
                self.at += 1
                divisor = _bracketed(_times(divisor, self.power(), "*"))
            else:
                return _bracketed(_times(numerator, divisor, "/"))
        unit_is_attached = bool(self.peek()) and self.tokens[self.at].attached
        unit = self.units()
        if unit.quantity == Quantity(1):  # none, or a word such as "GPUs"
            return _times(numerator, divisor, "/")
        if PLAIN in (numerator.quantity.dimension, unit.quantity.dimension):
            usual: bool | None = None
            if unit.text in ("%", "percent") and not self.asks_for_share:
                usual = False
            elif is_fraction:
                usual = None if unit_is_attached else True
            elif numerator.has_unit or (unit_is_attached and not slash.attached):
                usual = False
            if self.choices.choose(usual):
                return _with_unit(_bracketed(_times(numerator, divisor, "/")), unit)
        return _times(numerator, _bracketed(_with_unit(divisor, unit)), "/")

    def units(self) -> Term:
        """The units after a number, multiplied together."""
        quantity, words = Quantity(1), []
        while unit := unit_named(word := "billion" if self.peek() == "b" else self.peek()):
            if word == "B":
                word = "billion" if self.b_means_billion() else "bytes"
                unit = unit_named(word) or unit
            quantity *= unit
            words.append(word)
            self.at += 1
        return Term(quantity, " ".join(words), bool(words))

    def b_means_billion(self) -> bool:
        """A model has 7B parameters, and a number takes 2 B."""
        if re.fullmatch(r"\d+(\.\d\d?|,\d\d?)", self.peek(-1)):  # there is no 37.3th byte
            return self.choices.choose(usual=True)
        return self.choices.choose(usual=None if self.tokens[self.at].attached else False)

    def power(self) -> Term:
        if sign := self.take("-", "+"):
            term = self.power()
            factor = Quantity(-1 if sign == "-" else 1)
            return replace(term, quantity=factor * term.quantity, text=sign + term.text)
        base = self.atom()
        if not self.take("**"):
            return base
        exponent = self.power()
        shown = re.sub(r"^\((-?\d+)\)$", r"\1", exponent.text)
        return Term(base.quantity ** _plain(exponent), f"{base.text}^{shown}", base.has_unit)

    def atom(self) -> Term:
        if _is_number(self.peek()):
            return self.number()
        function = self.take("min", "max", "sqrt", *_FUNCTIONS)
        if not self.take("("):
            raise self.unexpected()
        outer, self.in_arguments = self.in_arguments, function in ("min", "max")
        inside = [self.sum()]
        while self.in_arguments and self.take(","):
            inside.append(self.sum())
        self.in_arguments = outer
        if not self.take(")"):
            raise self.unexpected()
        quantity = inside[0].quantity
        if function in ("min", "max"):
            if len(inside) < 2:
                raise NotAQuantity(f"{function} needs two or more values, as in {function}(3, 4)")
            values = sorted(term.quantity.value for term in inside)
            quantity = Quantity(values[0 if function == "min" else -1], _common_dimension(inside))
        elif function in _FUNCTIONS:
            quantity = Quantity(_FUNCTIONS[function](_plain(inside[0])))
        elif function == "sqrt":
            quantity **= 0.5
        text = f"{function}({', '.join(term.text for term in inside)})"
        return Term(quantity, text, any(term.has_unit for term in inside))

    def number(self) -> Term:
        """A comma in it may separate thousands, decimals, or the arguments of min and max."""
        text = self.peek()
        for comma in re.finditer(",", text) if self.in_arguments else ():
            if self.choices.choose(usual=None if self.has_spaced_comma else True):
                text, rest = text[: comma.start()], text[comma.end() :]
                if re.match(r"0\d", rest):
                    raise NotAQuantity("put a space after each comma that separates two values")
                parts = Token(text, self.tokens[self.at].attached), Token(",", True)
                self.tokens[self.at : self.at + 1] = [*parts, Token(rest, True)]
                break
        self.at += 1
        digits = text.replace("_", "").lower()
        swapped = digits.translate(_SWAP_SEPARATORS)
        if self.decimal_comma is None and swapped != digits and _WITH_POINT.fullmatch(swapped):
            self.decimal_comma = self.choices.choose(usual=False)
        # Someone who writes 163,2 may still write 0.5, which has no other reading.
        if self.decimal_comma and _WITH_POINT.fullmatch(swapped):
            digits = swapped
        if not _WITH_POINT.fullmatch(digits):
            raise NotAQuantity(f"{text} is not a number: write decimals with a point, as in 1.5")
        digits = digits.replace(",", "")
        return Term(Quantity(float(digits)), digits)
