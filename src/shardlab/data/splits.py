"""Splitting stored tokens into training and evaluation data, and packing conversations."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from shardlab.data.corpus import Conversations, Corpus, document_ends, load_loss_mask
from shardlab.encoding import Notify
from shardlab.errors import InputError

# One document in twenty is held out, evenly spaced through the files, up to these limits.
EVAL_INTERVAL, MAX_EVAL_DOCUMENTS, MAX_EVAL_TOKENS = 20, 100, 100_000
LONGEST_DEFAULT_SEQ = 1024

Split = tuple[Corpus, Corpus | None]  # for training, and for evaluation


def conversation_seq(path: Path, vocab: int, positions: int) -> int | None:
    """Return a sequence length that fits the longest conversation, or None for plain text."""
    if load_loss_mask(path) is None:
        return None
    inputs = int(np.diff(document_ends(path, vocab), prepend=0).max()) - 1
    return min(inputs + -inputs % 32, LONGEST_DEFAULT_SEQ, positions)  # most layouts divide 32


def split_corpus(full: Corpus, hold_out: bool, notify: Notify) -> Split:
    """Return the training corpus, and the evaluation corpus if `hold_out` is set."""
    if load_loss_mask(full.path) is not None:
        return _split_conversations(full, hold_out, notify)
    return _split_text(full, notify) if hold_out else (full, None)


def _eval_indices(documents: int) -> np.ndarray:
    count = min(max(documents // EVAL_INTERVAL, 1), MAX_EVAL_DOCUMENTS)
    return np.arange(1, count + 1) * documents // count - 1


def _split_text(full: Corpus, notify: Notify) -> Split:
    ends = document_ends(full.path, full.vocab)
    total = int(ends[-1])
    held_out = [(int(ends[i - 1]) if i else 0, int(ends[i])) for i in _eval_indices(len(ends))]
    size = sum(stop - start for start, stop in held_out)
    what = f"{len(held_out)} of {len(ends):,} documents"
    if not 2 <= size <= min(total // 4, MAX_EVAL_TOKENS):  # documents are too few, or too long
        size, what = min(total // EVAL_INTERVAL, MAX_EVAL_TOKENS), "the end of the text"
        held_out = [(total - size, total)]
    if size < 2:
        raise InputError(f"{total} tokens are too few to hold some out: give --eval-data")
    notify(f"Held out for evaluation: {what}, {size:,} tokens.")
    edges = [0, *(edge for span in held_out for edge in span), total]
    kept = tuple(zip(edges[::2], edges[1::2]))
    return replace(full, spans=kept), replace(full, spans=tuple(held_out))


def _split_conversations(full: Corpus, hold_out: bool, notify: Notify) -> Split:
    def as_corpus(bounds: np.ndarray) -> Conversations:
        firsts = _pack(bounds, full.seq) if full.mask_documents else np.arange(len(bounds) + 1)
        return Conversations(**vars(full), bounds=bounds, first_in_row=firsts)

    bounds = _truncate(full.path, full.vocab, full.seq, notify)
    if not hold_out:
        return as_corpus(bounds), None
    if len(bounds) < 2:
        raise InputError("one conversation is too few to hold some out: give --eval-data")
    held_out = _eval_indices(len(bounds))
    notify(f"Held out for evaluation: {len(held_out)} of {len(bounds):,} conversations.")
    return as_corpus(np.delete(bounds, held_out, 0)), as_corpus(bounds[held_out])


def _truncate(path: Path, vocab: int, seq: int, notify: Notify) -> np.ndarray:
    """Return each conversation's bounds at this length. Drop those that lose all their answers."""
    ends, loss_mask = np.array(document_ends(path, vocab)), load_loss_mask(path)
    assert loss_mask is not None
    starts = np.concatenate([[0], ends[:-1]])
    bounds = np.stack([starts, np.minimum(ends, starts + seq + 1)], axis=1)
    long = np.flatnonzero(bounds[:, 1] < ends)
    without_answer = [i for i in long if not loss_mask[bounds[i, 0] + 1 : bounds[i, 1]].any()]
    enough = f"--seq {(ends - starts).max() - 1} would hold them all"
    if len(without_answer) == len(bounds):
        raise InputError(f"no conversation reaches its answer within {seq} tokens: {enough}")
    notice = f"{len(long):,} of {len(bounds):,} conversations are cut short at --seq {seq}"
    if without_answer:
        notice += f", and {len(without_answer):,} of those are left out, as no answer is in them"
    notify(f"{notice}; {enough}." if len(long) else f"{notice}.")
    return np.delete(bounds, np.array(without_answer, int), 0)


def _pack(bounds: np.ndarray, seq: int) -> np.ndarray:
    """Fill sequences with conversations, in order. Return each sequence's first conversation."""
    first_in_row, space = [], 0
    for index, length in enumerate(np.diff(bounds).ravel().tolist()):
        if length > space:
            first_in_row.append(index)
            space = seq + 1
        space -= length
    return np.array([*first_in_row, len(bounds)])
