"""Assertions for criteria. Their messages tell the learner where to look."""

from collections.abc import Callable
from typing import Any

import torch

Hint = str | Callable[[Any], str | None] | None


class Failure(Exception):
    """A criterion is not met. The text is what the learner reads."""


def expect(condition: object, message: str) -> None:
    """Raise `Failure` with `message` unless `condition` is true."""
    if not condition:
        raise Failure(message)


class MemoryFailure(Failure):
    """An answer holds more memory than a criterion allows."""


def expect_memory(condition: object, message: str) -> None:
    """Like `expect`, for a memory limit. On failure, the report points out copies outside torch."""
    if not condition:
        raise MemoryFailure(message)


def expect_close(
    got: Any, expected: Any, what: str, hint: Hint = None, rtol: float = 1e-4, atol: float = 1e-5
) -> None:
    """Raise `Failure` unless the tensor or number `got` is close to `expected`.

    `what` names the value in the message. `hint` is advice to add, or a function that returns
    advice for the wrong value. The function is called only if the value has the right shape.
    """
    if not isinstance(expected, torch.Tensor):
        expected = torch.tensor(expected, dtype=torch.float64)
    is_number = isinstance(got, (int, float)) and expected.dim() == 0
    fixed_hint = f"\n{hint}" if isinstance(hint, str) and hint else ""
    if not (isinstance(got, torch.Tensor) or is_number):
        wanted = f"a tensor of shape {tuple(expected.shape)}" if expected.dim() else "a number"
        raise Failure(f"{what} is {repr(got)[:60]}, expected {wanted}{fixed_hint}")
    value, expected = torch.as_tensor(got, dtype=torch.float64), expected.detach().double()
    if value.shape != expected.shape:
        shapes = f"shape {tuple(value.shape)}, expected {tuple(expected.shape)}"
        raise Failure(f"{what} has {shapes}{fixed_hint}")
    wrong = ~torch.isclose(value, expected, rtol=rtol, atol=atol, equal_nan=True)
    if not wrong.any():
        return
    index = tuple(wrong.nonzero()[0].tolist())
    text = f"is {value[index].item():.6g}, expected {expected[index].item():.6g}"
    if index:
        text = f"at {list(index)} {text} ({int(wrong.sum())} of {wrong.numel()} elements differ)"
    advice = hint(got) if callable(hint) else hint
    raise Failure(f"{what} {text}" + (f"\n{advice}" if advice else ""))
