"""Reading stored tokens as batches of sequences. Each rank reads only the sequences it needs."""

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
    tokens: Tensor  # all three have shape (sequences, seq)
    targets: Tensor  # IGNORE for tokens that are not in the loss
    documents: Tensor | None  # the document ID of each token, if documents are masked


@dataclass(frozen=True)
class Corpus:
    """Concatenated documents, split into sequences of `seq` targets. The last may be shorter."""

    path: Path
    vocab: int
    seq: int
    mask_documents: bool = False
    spans: tuple[Span, ...] | None = None  # the parts of the file to use; by default all of it

    @property
    def tokens(self) -> int:
        return sum(stop - start for start, stop in self._spans())

    def __len__(self) -> int:
        targets = self.tokens - 1  # nothing predicts the first token
        return (targets + self.seq - 1) // self.seq

    def token_indices(self, row: int) -> np.ndarray:
        """Return the indices in the file of a sequence's inputs, followed by its last target."""
        starts, stops = np.array(self._spans()).T
        span_ends = np.cumsum(stops - starts)  # where each span ends, if the gaps are removed
        wanted = np.arange(row * self.seq, min((row + 1) * self.seq + 1, span_ends[-1]))
        span = span_ends.searchsorted(wanted, side="right")
        return stops[span] - (span_ends[span] - wanted)

    def rows(self, indices: Iterable[int]) -> Batch:
        """Read the sequences with these indices. An index past the end gives only padding."""
        indices, count = list(indices), len(self)
        shape = (len(indices), self.seq)
        tokens, targets = np.zeros(shape, int), np.full(shape, IGNORE)
        documents = np.full(shape, -1)
        stored = np.memmap(self.path, token_dtype(self.vocab), "r")
        loss_mask, ends = load_loss_mask(self.path), document_ends(self.path, self.vocab)
        for row, index in enumerate(indices):
            if index >= count:
                continue
            in_file = self.token_indices(index)
            inputs, following, length = in_file[:-1], in_file[1:], len(in_file) - 1
            in_loss = np.ones(length, bool) if loss_mask is None else loss_mask[following] != 0
            if self.mask_documents:
                document_ids = ends.searchsorted(in_file, side="right")
                documents[row, :length] = document_ids[:-1]
                in_loss &= document_ids[:-1] == document_ids[1:]  # no target in another document
            tokens[row, :length] = stored[inputs]
            targets[row, :length] = np.where(in_loss, stored[following].astype(int), IGNORE)
        masks = torch.from_numpy(documents) if self.mask_documents else None
        return Batch(torch.from_numpy(tokens), torch.from_numpy(targets), masks)

    def shuffled(
        self, position: int, size: int, seed: int, group: ProcessGroup | None = None
    ) -> Batch:
        """Read this rank's part of the `size` sequences at `position` in the shuffled order."""
        return self.rows(sample(position, size, len(self), seed, group))

    def in_order(self, size: int, group: ProcessGroup | None = None) -> Iterator[Batch]:
        """Yield this rank's part of each batch of `size`, for one epoch. The last is padded."""
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        for first in range(0, len(self), size):
            yield self.rows(range(first + rank, first + size, ranks))

    def _spans(self) -> tuple[Span, ...]:
        return self.spans or ((0, _length(self.path, self.vocab)),)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conversations(Corpus):
    """Each sequence has one conversation, or as many as fit if documents are masked."""

    bounds: np.ndarray  # (conversations, 2): the start and the end of each, after truncation
    first_in_row: np.ndarray  # each sequence's first conversation, then the total number

    @property
    def tokens(self) -> int:
        return int(np.diff(self.bounds).sum())

    def __len__(self) -> int:
        return len(self.first_in_row) - 1

    def token_indices(self, row: int) -> np.ndarray:
        in_row = self.bounds[self.first_in_row[row] : self.first_in_row[row + 1]]
        return np.concatenate([np.arange(start, stop) for start, stop in in_row])


def load_loss_mask(path: Path) -> np.ndarray | None:
    """Return whether each token is in the loss. For plain text all are, and the result is None."""
    file = path.with_suffix(".counts")
    return np.memmap(file, np.uint8, "r") if file.exists() and file.stat().st_size else None


def document_ends(path: Path, vocab: int) -> np.ndarray:
    ends = path.with_suffix(".ends")
    return np.memmap(ends, "<i8", "r") if ends.exists() else np.array([_length(path, vocab)])


def _length(path: Path, vocab: int) -> int:
    return path.stat().st_size // token_dtype(vocab).itemsize
