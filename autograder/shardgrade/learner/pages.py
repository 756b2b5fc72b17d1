"""Keeping our own files in a working folder current: the start page and `reference/`."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress

from shardgrade.classroom.files import write_atomically
from shardgrade.learner import start_page
from shardgrade.learner.folder import OURS, Folder, write_beside
from shardlab.notebook import reference


def refresh(folder: Folder) -> list[str]:
    """One that the learner has changed is first saved under another name. Returns such notices."""
    wanted = {reference.place_of(name): reference.content_of(name) for name in reference.files()}
    wanted[reference.START_PAGE] = start_page.text(folder).encode()
    return list(_write(folder, wanted))


def _write(folder: Folder, wanted: dict[str, bytes]) -> Iterator[str]:
    record = folder.root / OURS / "written.json"
    written: dict[str, str] = {}
    with suppress(FileNotFoundError, ValueError):
        written = json.loads(record.read_bytes())
    for name, content in wanted.items():
        path = folder.root / name
        found = path.read_bytes() if path.exists() else None
        if found == content:
            continue
        if found is not None and _digest(found) != written.get(name):
            kept = write_beside(path, found)
            yield f"{name} is the course's own file. What you wrote in it is now in {kept.name}."
        write_atomically(path, content, 0o644)
    digests = {name: _digest(content) for name, content in wanted.items()}
    if digests != written:
        write_atomically(record, json.dumps(digests))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
