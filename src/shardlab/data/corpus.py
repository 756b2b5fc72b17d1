"""Stored tokens as rows of a batch. A rank reads only its own rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardlab.data.order import sample
from shardlab.data.store import token_dtype
from shardlab.model import IGNORE

Span = tuple[int, int]  # where some tokens start and stop in the file


class Batch(NamedTuple):
    tokens: Tensor  # all are (rows, seq)
    targets: Tensor  # IGNORE where there is nothing to learn
    documents: Tensor | None  # each token's document, if documents are masked


@dataclass(frozen=True)
class Corpus:
    """Documents end to end, cut into rows of `seq` targets. The last row may be short."""

    path: Path
    vocab: int
    seq: int
    mask_documents: bool = False
    spans: tuple[Span, ...] | None = None  # where it is not the whole file

    @property
    def tokens(self) -> int:
        return sum(stop - start for start, stop in self._spans())

    def __len__(self) -> int:
        targets = self.tokens - 1  # nothing predicts the first token
        return (targets + self.seq - 1) // self.seq

    def places(self, row: int) -> np.ndarray:
        """Where that row's tokens are in the file: its inputs, and then its last target."""
        starts, stops = np.array(self._spans()).T
        after = np.cumsum(stops - starts)  # where each span ends, with the gaps closed
        wanted = np.arange(row * self.seq, min((row + 1) * self.seq + 1, after[-1]))
        span = after.searchsorted(wanted, side="right")
        return stops[span] - (after[span] - wanted)

    def rows(self, indices: Iterable[int]) -> Batch:
        """An index beyond the last row gives one that is all padding."""
        indices, count = list(indices), len(self)
        shape = (len(indices), self.seq)
        tokens, targets = np.zeros(shape, int), np.full(shape, IGNORE)
        documents = np.full(shape, -1)
        stored, counts = np.memmap(self.path, token_dtype(self.vocab), "r"), counts_of(self.path)
        ends = document_ends(self.path, self.vocab)
        for row, index in enumerate(indices):
            if index < count:
                places = self.places(index)
                inputs, following, length = places[:-1], places[1:], len(places) - 1
                learnt = np.ones(length, bool) if counts is None else counts[following].astype(bool)
                if self.mask_documents:
                    numbers = ends.searchsorted(places, side="right")
                    documents[row, :length] = numbers[:-1]
                    learnt &= numbers[:-1] == numbers[1:]  # nothing predicts another's first token
                tokens[row, :length] = stored[inputs]
                targets[row, :length] = np.where(learnt, stored[following].astype(int), IGNORE)
        masks = torch.from_numpy(documents) if self.mask_documents else None
        return Batch(torch.from_numpy(tokens), torch.from_numpy(targets), masks)

    def shuffled(
        self, place: int, size: int, seed: int, group: ProcessGroup | None = None
    ) -> Batch:
        """This rank's rows of the `size` that follow `place` in the stream of shuffled epochs."""
        return self.rows(sample(place, size, len(self), seed, group))

    def batch(
        self, place: int, size: int, seed: int, group: ProcessGroup | None = None
    ) -> tuple[Tensor, Tensor]:
        """The tokens and targets of those."""
        return self.shuffled(place, size, seed, group)[:2]

    def in_order(self, size: int, group: ProcessGroup | None = None) -> Iterator[Batch]:
        """Every row once: this rank's part of each batch of `size`. The last is padded."""
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        for first in range(0, len(self), size):
            yield self.rows(range(first + rank, first + size, ranks))

    def _spans(self) -> tuple[Span, ...]:
        return self.spans or ((0, _length(self.path, self.vocab)),)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conversations(Corpus):
    """A row holds whole conversations: one, or as many as fit if documents are masked."""

    bounds: np.ndarray  # (conversations, 2): where each starts, and stops or is cut short
    firsts: np.ndarray  # each row's first conversation, and lastly their number

    @property
    def tokens(self) -> int:
        return int(np.diff(self.bounds).sum())

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def places(self, row: int) -> np.ndarray:
        held = self.bounds[self.firsts[row] : self.firsts[row + 1]]
        return np.concatenate([np.arange(start, stop) for start, stop in held])


def counts_of(path: Path) -> np.ndarray | None:
    """Whether the loss counts each token. None for plain documents, where it counts all."""
    counts = path.with_suffix(".counts")
    return np.memmap(counts, np.uint8, "r") if counts.exists() and counts.stat().st_size else None


def document_ends(path: Path, vocab: int) -> np.ndarray:
    ends = path.with_suffix(".ends")
    return np.memmap(ends, "<i8", "r") if ends.exists() else np.array([_length(path, vocab)])


def _length(path: Path, vocab: int) -> int:
    return path.stat().st_size // token_dtype(vocab).itemsize
