"""Writing in a course directory: whole files, one command at a time, and for its owner."""

import fcntl
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardlab.notebook.lessons import with_current_imports


def write_atomically(path: Path, text: str | bytes, mode: int = 0o600) -> None:
    """Whenever we are killed, the file is either whole or as it was."""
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
def one_at_a_time(folder: Path) -> Iterator[None]:
    """Wait for any other command that is at work in that folder. A killed one holds nothing."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another shardgrade to finish in {folder}.", file=sys.stderr)
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def hand_over(folder: Path, uid: int, gid: int, former: int = 0) -> None:
    """Give a user what root, or a `former` owner, made there. Students' files stay their own."""
    for path in (folder, *folder.rglob("*")) if folder.exists() else ():
        if path.lstat().st_uid in (0, former):
            os.chown(path, uid, gid, follow_symlinks=False)
