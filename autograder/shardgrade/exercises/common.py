"""Helpers that the checks of several lessons share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardgrade.trial import RankGroup
from shardlab.trace import span

Answer = Callable[..., Any]
Mistakes = Mapping[str, Tensor | float | Sequence[Tensor | float]]  # advice: the wrong result(s)
MESSAGES = ("send", "recv")
ONE, TWO, THREE, FOUR = (RankGroup(ranks=ranks) for ranks in (1, 2, 3, 4))
SUBGROUP = RankGroup(ranks=3, members=(1, 2))


def is_close(got: Any, value: Tensor | float, rtol: float = 1e-3, atol: float = 1e-5) -> bool:
    """Whether `got`, which an answer returned and may be of any type, is close to `value`."""
    if not isinstance(got, (Tensor, int, float)):
        return False
    got, value = (torch.as_tensor(each, dtype=torch.float64) for each in (got, value))
    return got.shape == value.shape and got.allclose(value, rtol, atol, equal_nan=True)


def diagnose(mistakes: Mistakes, otherwise: str = "", **tolerance: float) -> Callable[[Any], str]:
    """Make a hint for `expect_close` that recognizes known mistakes.

    `mistakes` maps each piece of advice to the result that its mistake gives, or to a list of such
    results. The hint is the first advice with a result close to the answer's, or else `otherwise`.
    """

    def hint(got: Any) -> str:
        for advice, results in mistakes.items():
            values = results if isinstance(results, Sequence) else [results]
            if any(is_close(got, value, **tolerance) for value in values):
                return advice
        return otherwise

    return hint


def is_sequence(
    value: Any, length: int | None = None, of: type | tuple[type, ...] = object
) -> bool:
    """Whether `value` is a list or tuple, with the given length and type of items."""
    if not isinstance(value, (list, tuple)):
        return False
    return length in (None, len(value)) and all(isinstance(item, of) for item in value)


def call_answer(answer: Answer, *args: Any) -> Any:
    """The simplest driver for `Trial.launch`."""
    return answer(*args)


def mark(name: str) -> None:
    """Record this moment in the trace, as an empty span."""
    with span(name):
        pass
