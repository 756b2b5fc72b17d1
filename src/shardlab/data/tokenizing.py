"""Converting a file of any supported kind to blocks of tokens."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardlab.data import text
from shardlab.data.chat import PLAIN_TEMPLATE, encode_conversation
from shardlab.data.records import Conversation, RecordStats
from shardlab.data.token_files import holds_tokens, read_tokens
from shardlab.data.vocabulary import Vocabulary
from shardlab.encoding import Notify
from shardlab.errors import InputError
from shardlab.model import default_text

_CHUNKS_PER_BATCH = 256


class TokenBlock(NamedTuple):
    ids: np.ndarray
    ends: Sequence[int] | np.ndarray  # where documents end, from the block's start
    loss_mask: np.ndarray | None = None  # for a conversation: whether each token is in the loss


def tokenize_file(
    file: str | None, vocabulary: Vocabulary, encoding: str | None, notify: Notify
) -> Iterator[TokenBlock]:
    """Yield the tokens of a file, or of the default text. `notify` is told what was used."""
    if file is None:
        yield from text_blocks(text.split_document([default_text()]), vocabulary)
    elif holds_tokens(Path(file)):
        for ids in read_tokens(Path(file), vocabulary.size, notify):
            yield TokenBlock(ids, np.flatnonzero(ids == vocabulary.end) + 1)
        yield TokenBlock(np.zeros(0, np.int64), [0])  # its last document ends with the file
    else:
        stats = RecordStats()
        chunks: Any = text.read(Path(file), stats, notify, encoding)
        for is_text, run in groupby(chunks, key=lambda chunk: isinstance(chunk, str)):
            if is_text:
                yield from text_blocks(run, vocabulary)
            else:
                yield from _conversation_blocks(run, vocabulary, file, notify)
        notify(f"{file}: {stats if stats.seen else 'plain text, as one document'}")


def text_blocks(chunks: Iterable[str], vocabulary: Vocabulary) -> Iterator[TokenBlock]:
    """Tokenize text chunks. Without a tokenizer, each byte is a token.

    A document ends with the end-of-text token, or with a blank line if the model has no such token.
    """
    chunks, tokenizer, at_start = iter(chunks), vocabulary.tokenizer, True
    while batch := list(islice(chunks, _CHUNKS_PER_BATCH)):
        texts = ["\n\n" if chunk == text.END else chunk for chunk in batch]
        chunk_ids: list[np.ndarray] = []
        if tokenizer is None:
            chunk_ids = [np.frombuffer(chunk.encode(), np.uint8) for chunk in texts]
        else:
            encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            for chunk, encoded in zip(batch, encodings):
                ids = encoded.ids
                if chunk == text.END and vocabulary.end is not None:
                    ids = [vocabulary.end]
                chunk_ids.append(np.array(vocabulary.begin + ids if at_start else ids, np.int64))
                at_start = chunk == text.END
        ends = np.cumsum([len(each) for each in chunk_ids])[[chunk == text.END for chunk in batch]]
        yield TokenBlock(_check_range(np.concatenate(chunk_ids), vocabulary.size), ends)


def _conversation_blocks(
    conversations: Iterable[Conversation], vocabulary: Vocabulary, file: str, notify: Notify
) -> Iterator[TokenBlock]:
    if vocabulary.chat_tokenizer.chat_template == PLAIN_TEMPLATE:
        notify(f'The model has no chat template, so {file} is written as "User:" and "Assistant:".')
    changes: Counter[str] = Counter()
    for number, conversation in enumerate(conversations, 1):
        try:
            ids, loss_mask = encode_conversation(conversation, vocabulary.chat_tokenizer, changes)
        except InputError as error:
            raise InputError(
                f"{file}, conversation {number}: {error}. Fix or remove it, or change the template"
            ) from error
        yield TokenBlock(_check_range(ids, vocabulary.size), [len(ids)], loss_mask)
    for change, count in changes.items():
        notify(f"{file}, in {count:,} conversations: {change}.")


def _check_range(ids: np.ndarray, vocab: int) -> np.ndarray:
    if int(ids.max(initial=0)) >= vocab:
        raise InputError(
            f"the tokenizer gives token {ids.max()} and the model has only {vocab}: put the "
            "model's own tokenizer in its folder"
        )
    return ids
