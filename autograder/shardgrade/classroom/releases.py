"""Telling the releases of a lesson apart, when an instructor has fixed it during the term."""

import hashlib
import json
import re
from itertools import takewhile
from pathlib import Path

from shardgrade import markup
from shardgrade.catalogue import LOCAL_EXERCISES
from shardgrade.submission import Notebook, Submission
from shardlab.notebook import lessons


def stamp(notebook: Notebook, source: Path) -> None:
    """Record a release id and the ids of the cells in the notebook's metadata."""
    checks = source / LOCAL_EXERCISES
    content = json.dumps(notebook["cells"], sort_keys=True).encode()
    digest = hashlib.sha256(content + (checks.read_bytes() if checks.exists() else b""))
    about = notebook["metadata"].setdefault("shardlab", {})
    about["release"] = digest.hexdigest()[:16]
    about["cells"] = [cell.get("id") for cell in notebook["cells"]]


def _words(markdown: str) -> tuple[str, ...]:
    """Split Markdown into words, without the targets of links, which differ between copies."""
    return tuple(re.sub(r"\]\(.*?\)", "", markdown).split())


def unseen_questions(work: Submission) -> list[str]:
    """Return the questions that are missing from the student's copy, or have changed since."""
    if work.release and work.release == lessons.release_of(work.released):
        return []
    prose = {_words(text.source) for text in work.cells if not text.is_code}
    has_lesson_text = any(not text.is_code for text in work.given)
    cells, unseen = work.released["cells"], []
    for at, cell in enumerate(cells):
        if not (markup.is_exercise(cell) or markup.is_written(cell)):
            continue
        answer = work.answers.get(markup.grade_id(cell))
        above = takewhile(
            lambda other: other["cell_type"] == "markdown" and not markup.is_written(other),
            reversed(cells[:at]),
        )
        is_reworded = has_lesson_text and any(_words(markup.source(c)) not in prose for c in above)
        if not answer or is_reworded or answer.checksum not in ("", markup.checksum(cell)):
            unseen.append(markup.grade_id(cell))
    return unseen
