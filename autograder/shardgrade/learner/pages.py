"""Keeping a working folder up to date: the start page, `reference/`, and old lessons' imports."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shardgrade.classroom.files import update_imports, write_atomically
from shardgrade.learner import start_page
from shardgrade.learner.folder import STATE_FOLDER, Folder, write_beside
from shardlab.notebook import reference


def refresh(folder: Folder) -> list[str]:
    """Bring the folder up to date, and return notices for the learner.

    If the learner has edited one of our files, their version is first saved under another name.
    """
    notices = list(_update_imports(folder))
    wanted = {reference.place_of(name): reference.content_of(name) for name in reference.files()}
    wanted[reference.START_PAGE] = start_page.text(folder).encode()
    return [*notices, *_write(folder, wanted)]


def _update_imports(folder: Folder) -> Iterator[str]:
    """Keep an older copy of a lesson runnable, for a learner who does not want the new release."""
    for copy in folder.all_copies(folder.released()):
        name = copy.path.relative_to(folder.root)
        backup = Path(STATE_FOLDER, "originals", name)
        if update_imports(copy.path, folder.root / backup):
            yield f"Updated an import in {name}: a module has moved. The original is {backup}."


def _write(folder: Folder, wanted: dict[str, bytes]) -> Iterator[str]:
    record = folder.root / STATE_FOLDER / "written.json"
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
