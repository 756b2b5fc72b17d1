"""What the exercises of any lesson may need for looking at what came back."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Answer = Callable[..., Any]
MESSAGES = ("send", "recv")


def near(got: Any, mistake: Tensor) -> bool:
    """Whether a wrong result is what a known mistake would give."""
    if not isinstance(got, Tensor) or got.shape != mistake.shape:
        return False
    return torch.allclose(got.double(), mistake.double(), rtol=1e-3, atol=1e-5, equal_nan=True)


def diagnose(mistakes: Mapping[str, Tensor], otherwise: str) -> Callable[[Any], str]:
    """A hint for `expect_close`: the advice for the first mistake that gives the wrong result."""
    return lambda got: next((text for text in mistakes if near(got, mistakes[text])), otherwise)
