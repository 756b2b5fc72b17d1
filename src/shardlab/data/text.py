"""Reading text and conversations from plain text, JSON or Parquet files, compressed or not."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from shardlab.data import parquet
from shardlab.data.compressed import inner_suffix, open_decompressed, reading
from shardlab.data.messages import RecordError
from shardlab.data.records import Conversation, Example, RecordStats, records_in
from shardlab.encoding import Notify, decode
from shardlab.errors import InputError

END = ""  # in a stream of text chunks, marks the end of a document
_CHUNK_SIZE = 2**14  # characters
_SAMPLE_SIZE = 2**20  # bytes
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# The first bytes of gzip, xz, zstd and zip files, and then of PDF, PNG and old Office files.
_ARCHIVE_MAGIC = (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")
_BINARY_MAGIC = (b"%PDF-", b"\x89PNG", b"\xd0\xcf\x11\xe0")


def read(
    path: Path, stats: RecordStats, notify: Notify = print, encoding: str | None = None
) -> Iterator[str | Conversation]:
    """Yield a file's conversations, or its text in short chunks with `END` after each document.

    A plain text file is one document, and so is each JSON record and each SQuAD paragraph. The file
    is streamed, unless it is a single JSON value. `stats` counts the used and skipped records.
    """
    if parquet.is_parquet(path):
        yield from _contents(_records_of_table(path, stats), stats)
        return
    with reading(path):
        encoding = decode(_encoding_sample(path), path, encoding, notify).encoding
    encoding = "utf_8_sig" if encoding.lower() in ("utf_8", "utf-8") else encoding
    try:
        # Text mode turns CRLF and CR into LF.
        with reading(path), open_decompressed(path, "rt", encoding=encoding) as file:
            is_json = inner_suffix(path) in _JSON_SUFFIXES or _looks_like_json(file)
            file.seek(0)
            if is_json:
                yield from _contents(_records_of_json(file, path, stats), stats)
            else:
                yield from split_document(iter(lambda: file.read(_CHUNK_SIZE), ""))
    except UnicodeError as error:
        raise InputError(
            f"{path} is not all {encoding}: save it as UTF-8, or give --encoding"
        ) from error


def split_document(blocks: Iterable[str]) -> Iterator[str]:
    """Yield one document, stripped, in chunks that end between words so that no token is split."""
    pending, started = "", False
    for block in blocks:
        pending = pending + block if started else (pending + block).lstrip()
        started = started or bool(pending)
        if len(pending) >= _CHUNK_SIZE:
            word_end = len(pending.rpartition(" ")[0].rstrip()) or len(pending)
            yield pending[:word_end]
            pending = pending[word_end:]
    if pending.strip():
        yield pending.rstrip()
    if started:
        yield END


def _encoding_sample(path: Path) -> bytes:
    """Return bytes for guessing the encoding: the first block that is not ASCII, or the last."""
    with open_decompressed(path, "rb") as file:
        head = file.read(_SAMPLE_SIZE)
        if head.startswith(_ARCHIVE_MAGIC) or head[257:262] == b"ustar":  # the last is tar
            raise InputError(
                f"{path} is not text: unpack it. Only a text's .gz, .bz2 or .xz is read as it is"
            )
        if head.startswith(_BINARY_MAGIC):
            raise InputError(f"{path} is not text: save it as plain text or JSON Lines")
        if b"\0" in head:  # UTF-16 or UTF-32: the block ends on a whole code unit already
            return head
        while head.isascii() and (block := file.read(_SAMPLE_SIZE)):
            head = block
        return head + file.readline(_SAMPLE_SIZE)  # finish the line, to not split a character


def _looks_like_json(file: TextIO) -> bool:
    head = file.read(_SAMPLE_SIZE).lstrip()
    return head.startswith("{") and ('"paragraphs"' in head or _is_json(head.partition("\n")[0]))


def _is_json(line: str) -> bool:
    try:
        json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _records_of_table(path: Path, stats: RecordStats) -> Iterator[Example]:
    for number, row in enumerate(parquet.rows(path), 1):
        try:
            yield from records_in(row, stats)
        except RecordError as error:
            raise InputError(f"{path}, row {number}, cannot be trained on: {error}") from error


def _contents(records: Iterator[Example], stats: RecordStats) -> Iterator[str | Conversation]:
    """Count the records, and yield their conversations or the chunks of their text."""
    previous = None
    for record in records:
        # SQuAD as JSON Lines repeats a paragraph for each of its questions.
        if record.fields == ("context",) and record.content == previous:
            stats.skipped["repeats of the context before"] += 1
        else:
            stats.used[record.fields] += 1
            if isinstance(text := record.content, str):
                starts = range(0, len(text), _CHUNK_SIZE)
                yield from split_document(text[start : start + _CHUNK_SIZE] for start in starts)
            else:
                yield record.content
        previous = record.content


def _records_of_json(file: TextIO, path: Path, stats: RecordStats) -> Iterator[Example]:
    """Parse each line of the file as JSON, or the entire file as one JSON value."""
    first = next((line for line in iter(file.readline, "") if line.strip()), "")
    one_value = inner_suffix(path) == ".json" or first.strip() in ("{", "[")
    by_line = _is_json(first) or not one_value
    file.seek(0)
    for number, chunk in enumerate(file if by_line else [file.read()], 1):
        chunk = chunk.lstrip("\ufeff")  # files joined by `cat` keep their byte-order marks
        if not chunk.strip():
            continue
        try:
            yield from records_in(json.loads(chunk, strict=False), stats)
        except json.JSONDecodeError as error:
            line = number + chunk.rstrip().count("\n", 0, error.pos)
            raise InputError(
                f"{path}, line {line}, is not JSON ({error.msg}): fix it, or rename the file to "
                ".txt to train on it as plain text"
            ) from error
        except (RecordError, RecursionError) as error:
            location = f"line {number}" if by_line else f"record {stats.seen + 1}"
            raise InputError(f"{path}, {location}, cannot be trained on: {error}") from error
