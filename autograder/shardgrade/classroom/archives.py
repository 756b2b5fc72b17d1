"""Listing the files of a folder or a zip, including nested zips.

A name in an archive is never used as a path on disk, so an archive cannot write outside.
"""

import io
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from shardlab.errors import InputError

MAX_ENTRIES = 20_000
MAX_TOTAL_BYTES = 8 * 2**30
MAX_INNER_BYTES = 2**30  # of the zips inside, together: they are held in memory
MAX_DEPTH = 3
UNPACKING_ERRORS = (RuntimeError, EOFError, zipfile.BadZipFile, zlib.error)
_IGNORED_NAMES = {"__MACOSX", ".ipynb_checkpoints", ".DS_Store"}


@dataclass(frozen=True)
class Entry:
    path: PurePosixPath  # a zip inside counts as a folder
    size: int
    read: Callable[[], bytes]
    modified: float  # in seconds since the epoch


def _read(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    with archive.open(info) as file:
        return file.read(info.file_size)  # never more than it declares


def _members(archive: zipfile.ZipFile, inside: PurePosixPath) -> list[Entry]:
    return [
        Entry(
            inside / i.filename.replace("\\", "/").lstrip("/"),
            i.file_size,
            partial(_read, archive, i),
            time.mktime((*i.date_time, 0, 0, -1)),  # a zip has local times, with no zone
        )
        for i in archive.infolist()
        if not i.is_dir()
    ]


@contextmanager
def entries(source: Path) -> Iterator[list[Entry]]:
    """List the files. A nested zip that is damaged, too large or too deep is listed as one file."""
    with ExitStack() as stack:
        if source.is_dir():
            files = (p for p in sorted(source.rglob("*")) if p.is_file() and not p.is_symlink())
            level = [
                Entry(PurePosixPath(p.relative_to(source)), s.st_size, p.read_bytes, s.st_mtime)
                for p, s in ((p, p.stat()) for p in files)
            ]
        else:
            try:
                level = _members(stack.enter_context(zipfile.ZipFile(source)), PurePosixPath())
            except (OSError, zipfile.BadZipFile):
                raise InputError(
                    f"{source} is neither a folder nor a whole zip: download it again."
                ) from None
            if len(level) > MAX_ENTRIES or sum(entry.size for entry in level) > MAX_TOTAL_BYTES:
                limits = f"{MAX_ENTRIES:,} files or {MAX_TOTAL_BYTES >> 30} GiB"
                raise InputError(f"{source} unpacks to over {limits}: import it in parts.")
        yield _Unpacker(stack).unpack(level, depth=1)


class _Unpacker:
    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack
        self.held, self.count, self.size = 0, 0, 0  # of the zips inside, and of their files

    def unpack(self, level: list[Entry], depth: int) -> list[Entry]:
        found = []
        for entry in level:
            if _IGNORED_NAMES.isdisjoint(entry.path.parts):
                is_zip = entry.path.suffix.lower() == ".zip" and depth < MAX_DEPTH
                inner = self._open(entry) if is_zip else []
                found += self.unpack(inner, depth + 1) if inner else [entry]
        return found

    def _open(self, entry: Entry) -> list[Entry]:
        if self.held + entry.size > MAX_INNER_BYTES:
            return []
        try:
            archive = self.stack.enter_context(zipfile.ZipFile(io.BytesIO(entry.read())))
        except UNPACKING_ERRORS:
            return []
        self.held += entry.size
        inner = _members(archive, entry.path)
        count, size = self.count + len(inner), self.size + sum(member.size for member in inner)
        if count > MAX_ENTRIES or size > MAX_TOTAL_BYTES:
            return []
        self.count, self.size = count, size
        return inner
