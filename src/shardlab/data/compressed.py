"""Opening files that may be compressed. The file's extension says how."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardlab.errors import InputError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def open_decompressed(path: Path, mode: str, **options: Any) -> Any:
    return _OPENERS.get(path.suffix.lower(), open)(path, mode, **options)


def inner_suffix(path: Path) -> str:
    """Return the extension of the decompressed file: ".jsonl" for chats.JSONL.gz."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"{path} cannot be read ({error}): fetch it again, or give it the right extension"
        ) from error
