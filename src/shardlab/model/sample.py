"""Text that needs no download, for lessons and tests: Python's own language reference."""

import random
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from shardlab.model.gpt import IGNORE


@cache
def default_text() -> str:
    """Python's language reference, which comes with every installation of Python."""
    from pydoc_data.topics import topics

    return "\n\n".join(topics[name] for name in sorted(topics))


def text_batch(
    step: int, batch: int, seq: int, *, seed: int = 0, device: torch.device | str = "cpu"
) -> tuple[Tensor, Tensor]:
    """A step's tokens and targets, both (batch, seq), from the bytes of the default text.

    They depend only on the arguments, so every rank gets the same batch.
    """
    text = default_text().encode()
    rng = random.Random(f"{seed} {step}")
    starts = [rng.randrange(len(text) - seq) for _ in range(batch)]
    rows = torch.tensor([list(text[start : start + seq + 1]) for start in starts], device=device)
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def paragraphs() -> list[str]:
    """Return the default text's prose paragraphs, without duplicates. Their lengths vary widely."""
    prose = (part for part in default_text().split("\n\n") if part[:1].isupper())
    return list(dict.fromkeys(" ".join(part.split()) for part in prose if part.endswith(".")))


def padded(
    rows: Sequence[Sequence[int]], seq: int, *, device: torch.device | str = "cpu"
) -> tuple[Tensor, Tensor]:
    """Turn sequences of unequal lengths into tokens and targets, both (len(rows), seq).

    Long sequences are truncated. Short ones are padded, with `IGNORE` as the target.
    """
    truncated = [list(row[: seq + 1]) for row in rows]
    tokens = [row[:seq] + [0] * (seq - len(row)) for row in truncated]
    targets = [row[1:] + [IGNORE] * (seq - len(row[1:])) for row in truncated]
    return torch.tensor(tokens, device=device), torch.tensor(targets, device=device)
