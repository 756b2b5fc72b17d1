"""A learner's points for each exercise, from the last time that its check ran.

`check` records them in the working folder, so they survive a restart and cleared outputs. If there
is no record, as for a notebook from another machine, the check's saved output is used.
"""

from contextlib import suppress
from pathlib import Path

from shardgrade import markup
from shardgrade.classroom.files import write_atomically
from shardgrade.learner.folder import STATE_FOLDER, LessonCopy


def _note_of(root: Path, exercise: str) -> Path:
    return root / STATE_FOLDER / "points" / exercise


def note(root: Path, exercise: str, score: float) -> None:
    write_atomically(_note_of(root, exercise), f"{score:g}\n")


def note_here(exercise: str, score: float) -> None:
    """Record the score if this kernel runs in a working folder, or in a direct subfolder of one."""
    for root in Path("."), Path(".."):
        if (root / STATE_FOLDER).is_dir():
            return note(root, exercise, score)


def last_score(root: Path, copy: LessonCopy, exercise: str) -> float | None:
    """Return the exercise's latest score, or None if it has not been checked."""
    path = _note_of(root, exercise)
    with suppress(FileNotFoundError, ValueError):
        # No answer in a newer copy means a fresh start. In an older copy, it is only unsaved.
        started_afresh = copy.saved_at > path.stat().st_mtime and not copy.work.answered(exercise)
        return None if started_afresh else float(path.read_text())
    return _saved_score(copy, exercise)


def _saved_score(copy: LessonCopy, exercise: str) -> float | None:
    for cell in copy.notebook["cells"]:
        if markup.is_test(cell) and markup.exercise_of(cell) == exercise:
            for output in cell.get("outputs", ()):
                with suppress(KeyError, ValueError):
                    return float("".join(output["data"]["text/plain"]))
    return None
