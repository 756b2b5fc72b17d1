"""Tokenizing users' files once, and storing the tokens on disk.

tokens-NAME.bin      the tokens, one document after another
tokens-NAME.ends     where each document ends, as 64-bit numbers
tokens-NAME.counts   for conversations, the loss mask, with one byte per token
tokens-NAME.json     the notices about each file, and a hash of all that the tokens depend on
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock
from tokenizers import Tokenizer
from tqdm import tqdm

from shardlab.data import cache
from shardlab.data.compressed import inner_suffix
from shardlab.data.tokenizing import TokenBlock, tokenize_file
from shardlab.data.vocabulary import Vocabulary
from shardlab.encoding import Notify
from shardlab.errors import InputError
from shardlab.model import default_text

_FORMAT_VERSION = 2  # increase this if the same file would give different tokens
_SUFFIXES = (".ends", ".counts", ".json", ".bin")  # .bin is written last, to mark completion
_PATH_PLACEHOLDER = "\0"  # replaces the file's path in stored notices


def token_dtype(vocab: int) -> np.dtype:
    return np.min_scalar_type(vocab - 1).newbyteorder("<")


@dataclass(frozen=True)
class Source:
    """The files to tokenize, and how. With no files, the default text is used."""

    files: tuple[str, ...]
    vocabulary: Vocabulary
    encoding: str | None = None

    def key(self, name: str) -> str:
        """Hash `name`, which depends on the text and vocabulary, with all the other inputs."""
        vocabulary = self.vocabulary
        suffixes = [inner_suffix(Path(file)) for file in self.files]
        tokenizer = vocabulary.tokenizer and vocabulary.tokenizer.to_str()
        inputs = [_FORMAT_VERSION, name, vocabulary.size, suffixes, tokenizer]
        for file in "tokenizer_config.json", "chat_template.jinja", "special_tokens_map.json":
            if vocabulary.folder and (vocabulary.folder / file).exists():
                inputs.append((vocabulary.folder / file).read_bytes().hex())
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]


def tokens_name(
    files: tuple[str, ...], tokenizer: Tokenizer | None, encoding: str | None = None
) -> str:
    """Return a file name that changes whenever the text or the vocabulary changes."""
    digests = []
    for path in files:
        with open(path, "rb") as file:
            digests.append(hashlib.file_digest(file, "sha256"))
    digest, *others = digests or [hashlib.sha256(default_text().encode())]
    for other in others:
        digest.update(other.digest())
    digest.update((encoding or "").encode())
    digest.update(json.dumps(tokenizer and tokenizer.get_vocab(), sort_keys=True).encode())
    return f"tokens-{digest.hexdigest()[:16]}.bin"


def store(path: Path, source: Source, notify: Notify) -> None:
    """Make sure that `path` holds the tokens. If several ranks call this, only the first works."""
    folder_is_new, lock = not path.parent.exists(), path.parent / ".tokenizing"
    key = source.key(path.name)
    cached = cache.folder() / f"{key}.bin"
    use_cache = source.vocabulary.tokenizer is not None  # bytes need no tokenizing
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            if not (path.exists() and _metadata(path).get("key") == key):
                if use_cache and cached.exists():
                    _link_or_copy(cached, path)
                    notify(f"An earlier run's tokens are reused, from {cached.parent}.")
                else:
                    _write(path, source, key)
    except BaseException as error:
        with suppress(OSError):
            for suffix in _SUFFIXES:
                _partial(path, suffix).unlink(missing_ok=True)
            if folder_is_new:
                lock.unlink(missing_ok=True)
                path.parent.rmdir()
        if isinstance(error, OSError):
            raise InputError(
                f"could not write to {path.parent} ({error.strerror}): use another --out"
            ) from error
        raise
    if use_cache:
        try:
            cache.make_private()
            if cached.exists():
                os.utime(cached)
            elif path.stat().st_size <= cache.MAX_BYTES:
                _link_or_copy(path, cached)
            cache.trim()
        except OSError as error:
            notify(f"The tokens are not kept for other runs: {cached.parent}: {error.strerror}.")


def repeat_notices(path: Path, files: tuple[str, ...], notify: Notify) -> None:
    """Repeat the notices that each file caused when these tokens were written."""
    for file, lines in zip(files, _metadata(path).get("said", [])):
        for line in lines:
            notify(line.replace(_PATH_PLACEHOLDER, file))


def _metadata(path: Path) -> dict:
    metadata = path.with_suffix(".json")
    return json.loads(metadata.read_text()) if metadata.exists() else {}


def _create_private(path: Path) -> BinaryIO:
    """Create a file that only its owner can read, because tokens reveal the training text."""
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))


def _partial(path: Path, suffix: str) -> Path:
    return path.with_suffix(f"{suffix}.{os.getpid()}.partial")


def _link_or_copy(source: Path, target: Path) -> None:
    """Hard-link the token files, which takes no space, or copy them if that is not possible."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for suffix in _SUFFIXES:
        origin, partial = source.with_suffix(suffix), _partial(target, suffix)
        if not origin.exists():
            target.with_suffix(suffix).unlink(missing_ok=True)
            continue
        try:
            try:
                partial.hardlink_to(origin)
            except OSError:
                with origin.open("rb") as original, _create_private(partial) as copy:
                    shutil.copyfileobj(original, copy)
            partial.replace(target.with_suffix(suffix))
        finally:
            partial.unlink(missing_ok=True)


def _write(path: Path, source: Source, key: str) -> None:
    notices: list[list[str]] = []
    count, dtype = 0, token_dtype(source.vocabulary.size)
    bar = tqdm(desc="tokenizing", unit=" tokens", unit_scale=True, delay=2, leave=False)
    with bar, ExitStack() as stack:
        files = {
            suffix: stack.enter_context(_create_private(_partial(path, suffix)))
            for suffix in _SUFFIXES
        }
        for block in _blocks(source, notices):
            files[".bin"].write(block.ids.astype(dtype).tobytes())
            files[".ends"].write((count + np.array(block.ends, "<i8")).tobytes())
            files[".counts"].write(b"" if block.loss_mask is None else block.loss_mask.tobytes())
            bar.update(len(block.ids))
            count += len(block.ids)
        files[".json"].write(json.dumps({"key": key, "said": notices}).encode())
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
    for suffix in _SUFFIXES:
        _partial(path, suffix).replace(path.with_suffix(suffix))


def _blocks(source: Source, notices: list[list[str]]) -> Iterator[TokenBlock]:
    """Yield the tokens of each file in turn, and append a list of its notices to `notices`."""
    first_with: dict[bool, str | None] = {}  # a file with conversations, and one with text
    for file in source.files or [None]:
        lines: list[str] = []
        count = 0
        for block in tokenize_file(file, source.vocabulary, source.encoding, lines.append):
            first_with.setdefault(block.loss_mask is not None, file)
            if len(first_with) > 1:
                raise InputError(
                    f"{first_with[True]} has conversations and {first_with[False]} has plain "
                    "documents: train on one kind at a time"
                )
            count += len(block.ids)
            yield block
        if count < 2:
            why = f" ({lines[-1].removeprefix(f'{file}: ')})" if lines else ""
            raise InputError(f"{file} has no text in it{why}: give a file that does")
        notices.append([line.replace(str(file), _PATH_PLACEHOLDER) for line in lines])
