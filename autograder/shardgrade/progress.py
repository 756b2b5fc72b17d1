"""`shardgrade notebook`: the scores of saved notebooks, or of a whole working folder."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardgrade import submission
from shardgrade.grading import Graded, Grader, released_lessons
from shardgrade.submission import Ungradable
from shardlab.errors import InputError

Scored = tuple[dict[str, Any], Graded | None]


def _groups(path: Path) -> list[list[Path]]:
    """Return lists of files to grade together. In a folder, these are the copies of one lesson."""
    if path.is_file():
        return [[path]]
    groups: dict[str, list[Path]] = defaultdict(list)
    for file in sorted(path.glob("*.ipynb")):
        lesson = next((name for name in released_lessons() if name in file.name), None)
        with suppress(Ungradable):
            lesson = submission.read(file, released_lessons()).lesson
        if lesson:
            groups[lesson].append(file)
    if not groups:
        what = "holds no lesson" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {what}: name a saved lesson, or your working folder.")
    return [groups[lesson] for lesson in sorted(groups)]


def _score(files: list[Path], grader: Grader, encoding: str | None) -> Scored:
    row: dict[str, Any] = dict.fromkeys(("file", "lesson", "score", "max_score"))
    try:
        handed_in = submission.read_best(files, released_lessons(), encoding)
    except Ungradable as error:
        status = f"cannot be graded: {error}"
        return row | {"file": str(files[0]), "exercises": {}, "status": status, "repairs": []}, None
    graded = grader.grade(handed_in)
    row |= {"file": str(handed_in.path), "lesson": handed_in.lesson}
    row |= {"score": graded.score, "max_score": graded.max_score}
    row["exercises"] = {name: report.score for name, report in graded.reports.items()}
    return row | {"status": "graded", "repairs": graded.repairs + graded.flags}, graded


def score(paths: Sequence[Path], encoding: str | None = None) -> Iterator[Scored]:
    groups = [group for path in paths for group in _groups(path)]
    with Grader() as grader:
        for files in groups:
            yield _score(files, grader, encoding)


def in_full(row: dict[str, Any], graded: Graded | None) -> str:
    if graded is None:
        return f"{row['file']} {row['status']}"
    heading = f"{row['file']}: {graded.score:g} of {graded.max_score:g} automatic points"
    notes = "".join(f"\nNote: {repair}" for repair in row["repairs"])
    return "\n\n".join([heading + notes, *map(str, graded.reports.values())])


def in_one_line(row: dict[str, Any], graded: Graded | None) -> str:
    if graded is None:
        return in_full(row, graded)
    filled = int(10 * graded.score / graded.max_score)
    to_do = next((f"next: {name}" for name, r in graded.reports.items() if not r.passed), "done")
    points = f"{graded.score:3g} of {graded.max_score:<3g}"
    return f"{row['lesson']:25} {'█' * filled:·<10} {points} {to_do}"
