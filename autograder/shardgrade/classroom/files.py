"""File operations in a course directory: atomic writes, locking, and ownership."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from shardlab.notebook.lessons import with_current_imports


def write_atomically(path: Path, text: str | bytes, mode: int = 0o600) -> None:
    """Write a file so that it is either complete or unchanged, even if the process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(handle, "wb") as file:
            file.write(text.encode() if isinstance(text, str) else text)
        os.chmod(draft, mode)
        os.replace(draft, path)
    except OSError as error:
        os.unlink(draft)
        raise OSError(error.errno, error.strerror, str(path)) from None


def update_imports(notebook: Path, backup: Path) -> bool:
    """If a notebook imports a module that has moved, copy it to `backup` and fix the import.

    Returns whether it was changed. It keeps its date, which tells when its owner last saved it.
    """
    original, status = notebook.read_bytes(), notebook.stat()
    updated = with_current_imports(original)
    if updated != original:
        write_atomically(backup, original)
        write_atomically(notebook, updated, status.st_mode & 0o777)
        os.utime(notebook, ns=(status.st_atime_ns, status.st_mtime_ns))
    return updated != original


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, after waiting for any other command. A killed command releases it."""
    lock = FileLock(folder / ".lock", mode=0o666)  # both the owner and root run commands here
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for another shardgrade to finish in {folder}.", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def change_owner(folder: Path, uid: int, gid: int, former: int = 0) -> None:
    """Give the files of root, or of a `former` owner, to a user. Students' files are unchanged."""
    for path in (folder, *folder.rglob("*")) if folder.exists() else ():
        if path.lstat().st_uid in (0, former):
            os.chown(path, uid, gid, follow_symlinks=False)
