"""The lessons' files: finding them, making self-contained copies, and identifying releases."""

import base64
import hashlib
import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, AnyStr

from shardlab.notebook import reference
from shardlab.notebook.statements import TEXT_PLACEHOLDER

IN_CHECKOUT, ROOT = reference.IN_CHECKOUT, reference.ROOT
WORKING_FOLDER = ROOT / "work" if IN_CHECKOUT else Path("shardlab-work")  # unless one is named
Notebook = dict[str, Any]

_FIGURE = re.compile(r"\]\(\.\./images/([\w.-]+\.(png|gif))\)")


def with_current_imports(code: AnyStr) -> AnyStr:
    """Update the one import of a released lesson that no longer works: lesson 15's planner."""
    old, new = "shardlab.train.planner", "shardlab.planner"
    if isinstance(code, bytes):
        return code.replace(old.encode(), new.encode())
    return code.replace(old, new)


def shipped() -> dict[str, Path]:
    """Return the path of each lesson that comes with the package, by name."""
    return {path.stem: path for path in sorted((ROOT / "lessons").glob("*.ipynb"))}


def standalone(path: Path, inline: bool = False) -> Notebook:
    """Return the notebook with its figures attached, so that it can be moved or submitted.

    Its links are rewritten for a working folder. Colab does not show attachments, so with `inline`
    each figure is put in its cell's text instead. That makes the cell hard to edit.
    """
    notebook = json.loads(path.read_text(encoding="utf-8"))
    for cell in notebook["cells"]:
        if cell["cell_type"] == "markdown":
            source = "".join(cell["source"])
            for name, kind in _FIGURE.findall(source):
                data = base64.b64encode((ROOT / "images" / name).read_bytes()).decode()
                if not inline:
                    cell.setdefault("attachments", {})[name] = {f"image/{kind}": data}
                address = f"data:image/{kind};base64,{data}" if inline else f"attachment:{name}"
                source = source.replace(f"](../images/{name})", f"]({address})")
            source = reference.relinked(source, f"lessons/{path.name}")
            cell["source"] = source.splitlines(keepends=True)
    return notebook


def title(notebook: Notebook) -> str:
    """Return the lesson's first heading, such as "00 · Ranks"."""
    headings = (text[2:].splitlines()[0] for text in _prose(notebook) if text.startswith("# "))
    return next(headings, "")


def _prose(notebook: Notebook) -> list[str]:
    cells = (cell for cell in notebook["cells"] if cell.get("cell_type") == "markdown")
    return ["".join(cell.get("source") or "") for cell in cells]


def retired_cells(notebook: Notebook) -> list[str]:
    """Return the ids of cells that only earlier releases had. The learner did not add these."""
    return _about(notebook).get("retired_cells", [])


@cache
def _release(name: str) -> str:
    cells = standalone(shipped()[name])["cells"]
    return hashlib.sha256(json.dumps(cells, sort_keys=True).encode()).hexdigest()[:16]


def for_a_learner(name: str, inline: bool = False) -> Notebook:
    """Return a self-contained copy of a lesson, with the release id in its metadata."""
    notebook = standalone(shipped()[name], inline)
    notebook["metadata"]["shardlab"] = {"release": _release(name)}
    return notebook


def _about(notebook: Notebook) -> dict[str, Any]:
    """Return our part of the metadata. An editor may have removed or replaced it."""
    metadata = notebook.get("metadata")
    about = metadata.get("shardlab") if isinstance(metadata, dict) else None
    return about if isinstance(about, dict) else {}


def release_of(notebook: Notebook) -> str:
    """Return the release id in a copy's metadata, or "" if it has none."""
    return str(_about(notebook).get("release", ""))


def given_cells(notebook: Notebook) -> list[str]:
    """Return the ids of the cells that a class's copy had when it was released."""
    return _about(notebook).get("cells", [])


def has_text_of(copy: Notebook, lesson: Notebook) -> bool:
    """Whether `copy` has all of the lesson's Markdown, apart from the targets of links."""

    def without_addresses(notebook: Notebook) -> set[str]:
        return {re.sub(r"\]\(.*?\)", "", text) for text in _prose(notebook)}

    return without_addresses(lesson) - without_addresses(copy) <= {TEXT_PLACEHOLDER}


def is_current(copy: Notebook, name: str) -> bool:
    """Whether a copy is of the installed release. Without a release id, compare the text."""
    if release := release_of(copy):
        return release == _release(name)
    return has_text_of(copy, standalone(shipped()[name]))


def as_file(notebook: Notebook) -> bytes:
    return (json.dumps(notebook, indent=1, ensure_ascii=False) + "\n").encode()


def write_new(path: Path, content: bytes) -> None:
    """Write a new file. Raises FileExistsError if it exists, and never leaves a partial file."""
    with open(path, "xb") as file:
        try:
            file.write(content)
            file.flush()
        except OSError as error:
            path.unlink()
            raise OSError(error.errno, error.strerror, str(path)) from None


def copy_missing(folder: Path, inline: bool = False) -> list[str]:
    """Copy the lessons that `folder` does not have, and return their names. Nothing is replaced."""
    folder.mkdir(parents=True, exist_ok=True)
    added = []
    for name, path in shipped().items():
        with suppress(FileExistsError):
            write_new(folder / path.name, as_file(for_a_learner(name, inline)))
            added.append(name)
    return added
