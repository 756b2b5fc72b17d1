"""A working folder, and how to find the learner's copy of each lesson in it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from shardgrade import submission
from shardgrade.submission import Notebook, Submission, Ungradable
from shardlab.notebook import lessons

STATE_FOLDER = ".shardlab"  # in a working folder: the points, and which files we wrote


@dataclass(frozen=True)
class LessonCopy:
    work: Submission
    notebook: Notebook  # as it is saved, with its outputs
    saved_at: float
    is_current: bool  # False if a newer release exists

    @property
    def path(self) -> Path:
        return self.work.path


@dataclass
class Folder:
    root: Path
    released_in: Path | None = None  # in a class: where the instructor puts `LESSON/LESSON.ipynb`
    patterns: Sequence[str] = ("*.ipynb", "*/*.ipynb")
    _read: dict[Path, tuple[object, LessonCopy | None]] = field(default_factory=dict)

    def released(self) -> dict[str, Notebook]:
        """Return the blank lessons that this learner can open, by name."""
        paths = lessons.shipped()
        if self.released_in:
            folders = sorted(self.released_in.glob("*"))
            paths = {folder.name: folder / f"{folder.name}.ipynb" for folder in folders}
        return {name: json.loads(p.read_bytes()) for name, p in paths.items() if p.is_file()}

    def all_copies(self, released: dict[str, Notebook]) -> list[LessonCopy]:
        paths = [path for pattern in self.patterns for path in self.root.glob(pattern)]
        visible = [path for path in paths if "/." not in f"/{path.relative_to(self.root)}"]
        return [copy for path in visible if released and (copy := self._copy(path, released))]

    def copies(self, released: dict[str, Notebook]) -> dict[str, LessonCopy]:
        """Return each lesson's main copy: the one with most answers, and then the newest."""
        found = self.all_copies(released)
        found.sort(
            key=lambda copy: (copy.work.effort, _is_begun(copy), copy.is_current, copy.saved_at)
        )
        return {copy.work.lesson: copy for copy in found}

    def _copy(self, path: Path, released: dict[str, Notebook]) -> LessonCopy | None:
        if not path.is_file():
            return None
        status = path.stat()
        releases = {n: lessons.release_of(r) for n, r in released.items()}
        version = status.st_mtime_ns, status.st_size, releases
        if path not in self._read or self._read[path][0] != version:
            copy = None
            with suppress(Ungradable, ValueError):  # a notebook of the learner's own, or no JSON
                work = submission.read(path, released)
                notebook = json.loads(path.read_bytes())
                copy = LessonCopy(work, notebook, status.st_mtime, self._is_current(work, notebook))
            self._read[path] = version, copy
        return self._read[path][1]

    def _is_current(self, work: Submission, notebook: Notebook) -> bool:
        if self.released_in is None:
            return lessons.is_current(notebook, work.lesson)
        if release := lessons.release_of(work.released):
            return work.release == release
        return is_exam(work.released) or lessons.has_text_of(notebook, work.released)


def _is_begun(copy: LessonCopy) -> bool:
    """Whether the copy has any answer, even one to a warm-up."""
    return any(map(copy.work.answered, copy.work.answers))


def nearest() -> Path:
    """Return the working folder at or near the current folder, or else the current folder."""
    candidates = Path(), Path(".."), lessons.WORKING_FOLDER
    return next((root for root in candidates if (root / STATE_FOLDER).is_dir()), Path())


def is_exam(released: Notebook) -> bool:
    return "exam" in released.get("metadata", {}).get("shardlab", {})


def write_beside(path: Path, content: bytes) -> Path:
    """Write to the first free name of `name-2.ext`, `name-3.ext`, ..., and return its path."""
    number = 2
    while True:
        free = path.with_stem(f"{path.stem}-{number}")
        with suppress(FileExistsError):
            lessons.write_new(free, content)
            return free
        number += 1
