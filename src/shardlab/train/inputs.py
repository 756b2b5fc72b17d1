"""Checking a job's data files, and tokenizing them into its run folder."""

import os
from collections.abc import Sequence
from pathlib import Path

from shardlab.data.store import Source, repeat_notices, store, tokens_name
from shardlab.data.vocabulary import Vocabulary
from shardlab.encoding import Notify
from shardlab.errors import InputError
from shardlab.train.settings import Files


def readable(given: str | Path | Sequence[str | Path], flag: str) -> Files:
    """Check that the files can be read, and return their absolute paths."""
    names = [given] if isinstance(given, (str, Path)) else given
    paths = [Path(name).expanduser() for name in names]
    for path in paths:
        if not path.exists():
            default = ", or leave it out for sample text" if flag == "--data" else ""
            raise InputError(f"there is no file {path}: check {flag}{default}")
        if not path.is_file() or not os.access(path, os.R_OK):
            raise InputError(
                f"{path} is not a file that can be read: give {flag} text, JSON or Parquet files"
            )
    found = tuple(str(path.absolute()) for path in paths)
    return found[0] if len(found) == 1 else found


def tokens_of(
    folder: Path,
    vocabulary: Vocabulary,
    encoding: str | None,
    notify: Notify,
    files: Files,
    *,
    saved: str | None = None,
    given_again: bool = False,
    flag: str = "--data",
) -> Path:
    """Tokenize `files` into the run's folder. A resumed run must get the token file it `saved`."""
    paths = (files,) if isinstance(files, str) else files or ()
    if saved and not given_again and (folder / saved).exists():
        path = folder / saved
    else:
        if gone := [file for file in paths if not Path(file).exists()]:  # as run.json names them
            raise InputError(
                f"{folder} has lost its tokens, and {gone[0]} is gone: give {flag} the same text"
            )
        path = folder / tokens_name(paths, vocabulary.tokenizer, encoding)
        if saved not in (None, path.name):
            raise InputError(f"{folder} was trained on other text: use that, or another --out")
        if not (saved and path.exists()):
            store(path, Source(paths, vocabulary, encoding), notify)
    repeat_notices(path, paths, notify)
    return path
