"""The three kinds of problem. A `Family` generates problems of one type with random numbers."""

import random
import string
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from typing import Any

from shardgrade.problems import quantities
from shardgrade.problems.quantities import Measure

TOLERANCE = 0.01  # of a calculation's answer, unless that is a count
LETTERS = string.ascii_uppercase
_MAX_DRAWS = 10_000


@dataclass(frozen=True, kw_only=True)
class Problem:
    question: str  # in Markdown, with the numbers that were drawn in bold
    solution: str  # worked, in plain text
    family: str = ""
    points: float = 0

    @property
    def is_fair(self) -> bool:
        """Whether the right answer and all the known wrong answers can be told apart."""
        return True


@dataclass(frozen=True, kw_only=True)
class Calculation(Problem):
    measure: Measure
    answer: float
    mistakes: dict[str, float]  # advice: the wrong answer that it is for

    def matches(self, got: float, value: float, tolerances: float = 1) -> bool:
        within = 1e-6 if self.measure == "count" else tolerances * TOLERANCE * abs(value)
        return abs(got - value) <= within

    @property
    def is_fair(self) -> bool:
        values = [self.answer, *self.mistakes.values()]
        return self.answer > 0 and not any(self.matches(*two, 3) for two in combinations(values, 2))


@dataclass(frozen=True, kw_only=True)
class MultipleChoice(Problem):
    options: dict[str, str]  # option: the advice if it is chosen wrongly
    answer: str  # a letter


@dataclass(frozen=True, kw_only=True)
class BugHunt(Problem):
    program: str  # with the fault in it; its function is called `program`
    setting: float  # a number in the program, which its check must know


def calculation(
    question: str, *, measure: Measure, why: str, working: str, mistakes: dict[str, float]
) -> Calculation:
    """Make a problem whose answer is the value of `working`, so the solution cannot disagree."""
    answer = quantities.read(working, measure)
    solution = f"{why}\n{working} = {quantities.shown(answer, measure)}"
    return Calculation(
        question=question, solution=solution, measure=measure, answer=answer, mistakes=mistakes
    )


def choice(
    rng: random.Random, question: str, *, options: Mapping[str, str], right: str
) -> MultipleChoice:
    """Make a multiple-choice problem. `options` maps each option to how it can be recognized."""
    order = rng.sample(list(options), len(options))
    letter = LETTERS[order.index(right)]
    return MultipleChoice(
        question=question,
        solution=f"{letter}: {right}\nHow to tell: {options[right]}",
        options={option: options[option] for option in order},
        answer=letter,
    )


@dataclass(frozen=True)
class Family:
    name: str  # stored in keys and notebooks, so it never changes
    make: Callable[[random.Random], Problem | None]  # None means: try other numbers
    points: float = 2

    def draw(self, seed: object) -> Problem:
        rng = random.Random(f"{self.name} {seed}")
        for _ in range(_MAX_DRAWS):
            if (problem := self.make(rng)) and problem.is_fair:
                return replace(problem, family=self.name, points=self.points)
        raise AssertionError(f"{self.name} draws no fair problem")


def family(make: Callable[[random.Random], Problem | None]) -> Family:
    return Family(make.__name__, make)


_KINDS = {kind.__name__: kind for kind in (Calculation, MultipleChoice, BugHunt)}


def as_data(problem: Problem) -> dict[str, Any]:
    return {"kind": type(problem).__name__, **asdict(problem)}


def from_data(data: dict[str, Any]) -> Problem:
    return _KINDS[data["kind"]](**{name: value for name, value in data.items() if name != "kind"})
