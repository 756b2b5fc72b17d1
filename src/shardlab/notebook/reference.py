"""The manual and the source files that lessons link to, and where they lie in a working folder.

In the project a link is relative, as from `lessons/` to `../docs/glossary.md`. A working folder
has the lessons and the start page at its top, and everything else under `reference/`.
"""

import posixpath
import re
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
IN_CHECKOUT = not (PACKAGE / "course").is_dir()
ROOT = PACKAGE.parent.parent if IN_CHECKOUT else PACKAGE / "course"

FOLDER = "reference"
START_PAGE, START_PAGE_SOURCE = "START.md", "docs/start.md"
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=(?:#[\w-]*)?\))")  # the path in [text](path#anchor)

_LINKED = (
    "README.md",
    "LICENSE",
    "docs/*.md",
    "docs/*.pdf",
    "cluster/*",
    "examples/*.py",
    "autograder/*.py",
    "images/00_map.png",
    "images/readme_*",
)


@cache
def files() -> dict[str, Path]:
    """By their paths in the project."""
    found = {path.relative_to(ROOT).as_posix(): path for at in _LINKED for path in ROOT.glob(at)}
    for path in PACKAGE.rglob("*.py"):
        if not path.is_relative_to(PACKAGE / "course"):
            found[f"src/shardlab/{path.relative_to(PACKAGE).as_posix()}"] = path
    return found


def place_of(project_path: str) -> str:
    """In a working folder."""
    if project_path == START_PAGE_SOURCE:
        return START_PAGE
    if project_path.startswith("lessons/"):
        return posixpath.basename(project_path)
    return f"{FOLDER}/{project_path}"


def relinked(markdown: str, page: str) -> str:
    """The text of the project's `page`, with its links as they must be in a working folder."""

    def moved(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(page), link[0]))
        if target not in files() and not fnmatch(target, "lessons/*.ipynb"):
            return link[0]
        return posixpath.relpath(f"/{place_of(target)}", f"/{posixpath.dirname(place_of(page))}")

    return LINK.sub(moved, markdown)


def content_of(project_path: str) -> bytes:
    """As a working folder has it."""
    content = files()[project_path].read_bytes()
    if project_path.endswith(".md"):
        return relinked(content.decode(), project_path).encode()
    return content
