"""Resolving a link in a lesson to a file of this learner's.

Links are written for a flat working folder. But a learner may have renamed or updated a lesson, and
in a class each lesson is fetched into a folder of its own.
"""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from shardgrade.learner import pages, start_page, updates
from shardgrade.learner.folder import Folder
from shardlab.notebook import lessons, reference


@dataclass(frozen=True)
class Destination:
    path: str | None  # from the folder's root; None if there is nothing to open
    anchor: str = ""
    notice: str = ""


def find(folder: Folder, path: str, anchor: str = "") -> Destination:
    link = PurePosixPath(path)
    is_there = (folder.root / link).exists()
    if anchor == start_page.UPDATE and is_there:
        return _updated(folder, path)
    if anchor == start_page.PRACTISE:
        return _practice(folder, link.stem)
    if path == reference.START_PAGE or (link.name == reference.START_PAGE and not is_there):
        return Destination(reference.START_PAGE, anchor, " ".join(pages.refresh(folder)))
    if reference.FOLDER in link.parts and not is_there:
        inside = "/".join(link.parts[link.parts.index(reference.FOLDER) :])
        return Destination(inside, anchor, " ".join(pages.refresh(folder)))
    if link.suffix == ".ipynb" and link.stem in {*lessons.shipped(), *folder.released()}:
        return _lesson(folder, link.stem, anchor, path if is_there else None)
    return Destination(path, anchor)


def _from_root(folder: Folder, path: Path) -> str:
    return path.relative_to(folder.root).as_posix()


def _updated(folder: Folder, path: str) -> Destination:
    for copy in folder.copies(folder.released()).values():
        if _from_root(folder, copy.path) == path and not copy.is_current:
            new = updates.update(folder, copy)
            notice = f"{new.name} has your answers. {copy.path.name} stays as it was."
            return Destination(_from_root(folder, new), notice=notice)
    return Destination(None, notice="You have the newest release of that lesson.")


def _practice(folder: Folder, lesson: str) -> Destination:
    # In a process of its own, or the server would keep torch in its memory.
    draw = [sys.executable, "-P", "-m", "shardgrade", "practice", "--out", "practice", "--", lesson]
    done = subprocess.run(draw, cwd=folder.root, capture_output=True, text=True)
    if done.returncode:
        return Destination(None, notice=done.stderr.strip()[-300:])
    return Destination(done.stdout.splitlines()[-1])


def _lesson(folder: Folder, name: str, anchor: str, as_linked: str | None) -> Destination:
    released = folder.released()
    if copy := folder.copies(released).get(name):
        return Destination(_from_root(folder, copy.path), anchor)
    if as_linked:  # it cannot be read, and Lab will say why
        return Destination(as_linked, anchor)
    if name not in released:
        return Destination(None, notice=f"{name} has not been released to this class.")
    if folder.released_in is None:
        lessons.copy_missing(folder.root)
        return Destination(f"{name}.ipynb", anchor)
    # With --replace, nbgrader adds the files that the lesson's folder lacks, and replaces none.
    fetch = [sys.executable, "-m", "nbgrader", "fetch_assignment", "--replace", name]
    said = subprocess.run(fetch, cwd=folder.root, capture_output=True, text=True).stderr
    if (folder.root / name / f"{name}.ipynb").exists():
        return Destination(f"{name}/{name}.ipynb", anchor)
    return Destination(None, notice=f"{name} could not be fetched: {said.strip()[-300:]}")
