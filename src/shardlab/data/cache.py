"""A cache of tokenized files for later runs. Only its owner can read it, and old entries expire."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 20 * 10**9
MAX_DAYS = 30  # since a run last used them


def folder() -> Path:
    return Path(os.environ.get("SHARDLAB_CACHE") or Path.home() / ".cache" / "shardlab", "tokens")


def make_private() -> None:
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder().chmod(0o700)


def trim() -> None:
    """Remove the entries that are too old, and then the least recently used until the rest fit."""
    entries: dict[str, dict[Path, os.stat_result]] = defaultdict(dict)
    for path in folder().glob("*"):
        with suppress(FileNotFoundError):  # another run is trimming too
            entries[path.name.partition(".")[0]][path] = path.stat()
    last_used = {key: max(s.st_mtime for s in files.values()) for key, files in entries.items()}
    bytes_left, oldest = MAX_BYTES, time.time() - MAX_DAYS * 86_400
    for key in sorted(entries, key=last_used.__getitem__, reverse=True):
        size = sum(status.st_size for status in entries[key].values())
        if size <= bytes_left and last_used[key] >= oldest:
            bytes_left -= size
            continue
        for path in sorted(entries[key]):  # the .bin first, because it marks a complete entry
            path.unlink(missing_ok=True)
