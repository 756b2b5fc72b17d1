"""Reading a saved notebook, even a damaged one, and matching its cells to the released lesson.

We take only the text and the pasted images of the learner's cells. Their outputs, tags and points
are ignored.
"""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from shardgrade import markup
from shardgrade.markup import Cell
from shardlab.encoding import decode
from shardlab.errors import InputError
from shardlab.notebook.lessons import release_of

MAX_FILE_BYTES = 512 * 2**20
MAX_CELLS = 2_000
MAX_CELL_CHARACTERS = 200_000
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
Notebook = dict[str, Any]
Images = dict[str, dict[str, str]]  # a cell's attachments: by name and type, in base64


class Ungradable(InputError):
    """The file cannot be graded. It gets this message as its status, and no score."""


@dataclass(eq=False)
class SavedCell:
    """One cell of the learner's file."""

    number: int  # counted from 1
    is_code: bool
    source: str
    id: str
    grade_id: str
    last_run: int
    images: Images = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def checksum(self) -> str:
        return markup.checksum({"metadata": self.metadata})

    def is_blank(self, released: Cell) -> bool:
        """Whether it is empty or still a stub, perhaps the stub of another release."""
        if self.source.split() in ([], markup.source(released).split()):
            return True
        if self.checksum in ("", markup.checksum(released)):
            return False
        kind = "code" if self.is_code else "markdown"
        with suppress(KeyError, TypeError, ValueError):  # the metadata is damaged
            cell = {"cell_type": kind, "source": self.source, "metadata": self.metadata}
            return markup.is_as_released(cell)
        return False

    def defines(self, name: str) -> bool:
        if not self.is_code or name not in self.source:  # far quicker than the pattern
            return False
        pattern = rf"^(?:(?:def|class)\s+{name}\b|{name}\s*=[^=])"
        return bool(re.search(pattern, self.source, re.MULTILINE))


@dataclass
class Submission:
    path: Path
    lesson: str
    released: Notebook
    cells: list[SavedCell]
    answers: dict[str, SavedCell]  # by `grade_id`, written answers too
    given: dict[SavedCell, Cell]  # the learner's other cells that came with the lesson
    repairs: list[str] = field(default_factory=list)
    release: str = ""  # the release id in the file's metadata

    @property
    def exercises(self) -> list[str]:
        return [markup.exercise_of(c) for c in self.released["cells"] if markup.is_test(c)]

    @property
    def effort(self) -> int:
        """The number of graded questions that the learner has answered."""
        return len(self.texts_of_answers)

    @property
    def texts_of_answers(self) -> dict[str, str]:
        """The source of each answer that has points and is not blank."""
        warm_ups = {markup.grade_id(c) for c in self.released["cells"] if markup.is_warm_up(c)}
        graded = (name for name in self.answers if name not in warm_ups and self.answered(name))
        return {name: self.answers[name].source for name in graded}

    def answered(self, name: str) -> bool:
        blank = next(cell for cell in self.released["cells"] if markup.grade_id(cell) == name)
        return name in self.answers and not self.answers[name].is_blank(blank)

    def rebuilt(self) -> Notebook:
        """Return the released notebook, with the learner's answers and added cells in it."""
        notebook = copy.deepcopy(self.released)
        places = {text: name for name, text in self.answers.items()}
        places |= {text: cell["id"] for text, cell in self.given.items()}
        added: dict[str | None, list[Cell]] = {}
        place = None
        for text in self.cells:
            if text not in places:
                added.setdefault(place, []).append(_new_cell(text))
            place = places.get(text, place)
        cells = added.get(None, [])
        for cell in notebook["cells"]:
            name = markup.grade_id(cell)
            if name in self.answers:
                cell["source"] = self.answers[name].source
                if markup.is_written(cell) and self.answers[name].images:
                    cell["attachments"] = self.answers[name].images
            cell["source"] = markup.source(cell)
            cells += [cell, *(added.pop(name, None) or added.pop(cell["id"], []))]
        return notebook | {"cells": cells}


def _new_cell(text: SavedCell) -> Cell:
    cell: Cell = {"id": f"added-{text.number}", "metadata": {}, "source": text.source}
    if text.is_code:
        return cell | {"cell_type": "code", "execution_count": None, "outputs": []}
    return cell | {"cell_type": "markdown", "attachments": text.images}


def _read_cells(
    path: Path, repairs: list[str], encoding: str | None
) -> tuple[list[SavedCell], str]:
    """Return the notebook's cells and its release id. Any repair is noted in `repairs`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise Ungradable(f"{path.name} is over {MAX_FILE_BYTES >> 20} MiB: clear its outputs.")
        raw = path.read_bytes()
    except OSError as error:
        raise Ungradable(f"cannot read {path}: {error.strerror}.") from None
    try:
        content, encoding = decode(raw, path.name, encoding, notify=lambda _: None)
        if encoding.replace("-", "_") != "utf_8":
            repairs.append(f"read as {encoding}{'' if 'utf' in encoding else ', not Unicode'}")
        notebook = json.loads(content, strict=False)
        texts = [_text(number, cell) for number, cell in enumerate(notebook["cells"], 1)]
    except InputError as error:
        raise Ungradable(f"{error}.") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        why = "is not a notebook, or was cut short" if raw.strip() else "is empty"
        raise Ungradable(f"{path.name} {why}: save it again from JupyterLab.") from None
    if len(texts) > MAX_CELLS:
        raise Ungradable(f"{path.name} has over {MAX_CELLS:,} cells: delete those not needed.")
    for text in texts:
        if len(text.source) > MAX_CELL_CHARACTERS:
            repairs.append(f"cell {text.number} left out: over {MAX_CELL_CHARACTERS:,} characters")
    return [text for text in texts if len(text.source) <= MAX_CELL_CHARACTERS], release_of(notebook)


def _text(number: int, cell: Cell) -> SavedCell:
    source = "".join(cell.get("source") or "").replace("\r\n", "\n")
    count = cell.get("execution_count")
    has_flags = isinstance(cell.get("metadata"), dict)
    return SavedCell(
        number,
        cell.get("cell_type") == "code",
        source.encode(errors="replace").decode(),
        str(cell.get("id", "")),
        markup.grade_id(cell) if has_flags else "",
        count if isinstance(count, int) else 0,
        _images(cell.get("attachments")),
        cell["metadata"] if has_flags else {},
    )


def _images(attachments: Any) -> Images:
    return {
        name: {kind: re.sub(r"[^A-Za-z0-9+/=]", "", "".join(forms[kind]))}
        for name, forms in (attachments.items() if isinstance(attachments, dict) else ())
        for kind in IMAGE_TYPES
        if isinstance(forms, dict) and isinstance(forms.get(kind), (str, list))
    }


def _count_exercises(cells: list[SavedCell], released: Notebook) -> int:
    """Count the exercises of the released lesson that have a cell in this notebook."""
    names = [markup.grade_id(cell) for cell in released["cells"] if markup.is_exercise(cell)]
    return sum(any(text.grade_id == n or text.defines(n) for text in cells) for n in names)


def read(path: Path, lessons: Mapping[str, Notebook], encoding: str | None = None) -> Submission:
    """Read the notebook at `path` as a submission of the best match among `lessons`."""
    repairs: list[str] = []
    cells, release = _read_cells(path, repairs, encoding)

    def fit(name: str) -> tuple[int, bool, str]:
        # The later lesson wins a tie: the capstone has all of an earlier one's answers in it.
        return _count_exercises(cells, lessons[name]), name in path.name, name

    lesson = max(lessons, key=fit)
    if not _count_exercises(cells, lessons[lesson]):
        which = lesson if len(lessons) == 1 else "any lesson"
        raise Ungradable(f"{path.name} has no exercise of {which}: is it the right file?")
    if path.stem != lesson:
        repairs.append(f"{path.name} taken as {lesson}")
    submission = Submission(path, lesson, lessons[lesson], cells, {}, {}, repairs, release)
    _find_code_answers(submission)
    _find_given_cells(submission)
    _find_written_answers(submission)
    return submission


def read_best(
    paths: Sequence[Path], lessons: Mapping[str, Notebook], encoding: str | None = None
) -> Submission:
    """Read several files for one lesson. Return the one with most answers, and then the newest."""
    readable, errors = {}, []
    for path in sorted(paths):
        try:
            readable[path] = read(path, lessons, encoding)
        except Ungradable as error:
            errors.append(str(error))
    best = max(readable, key=lambda p: (readable[p].effort, p.stat().st_mtime), default=None)
    if best is None or (errors and not readable[best].effort):  # the work may be in the bad file
        raise Ungradable(errors[0] if errors else "no notebook was handed in.")
    others = [path.name for path in sorted(paths) if path != best]
    if others:
        readable[best].repairs.append(f"graded {best.name}, not {', '.join(others)}")
    return readable[best]


def _choose(submission: Submission, cell: Cell, candidates: list[SavedCell]) -> None:
    """Pick the learner's answer to the released `cell` from `candidates`, and note any repair."""
    name = markup.grade_id(cell)
    if not candidates:
        if not markup.is_warm_up(cell):
            submission.repairs.append(f"{name}: no cell holds an answer")
        return

    def preference(text: SavedCell) -> tuple[object, ...]:
        started = not text.is_blank(cell) and markup.STUB not in text.source
        return started, text.defines(name), text.grade_id == name, text.last_run, text.number

    best = submission.answers[name] = max(candidates, key=preference)
    if len(candidates) > 1:
        numbers = ", ".join(str(text.number) for text in candidates)
        submission.repairs.append(f"{name}: of cells {numbers}, took cell {best.number}")
    elif best.grade_id != name:
        submission.repairs.append(f"{name}: found in cell {best.number}, which was not marked")


def _find_code_answers(submission: Submission) -> None:
    for cell in filter(markup.is_answer, submission.released["cells"]):
        name = markup.grade_id(cell)
        marked = [text for text in submission.cells if text.grade_id == name]
        for text in marked:
            if not text.is_code:
                text.is_code = True
                submission.repairs.append(f"{name}: cell {text.number} made a code cell again")
        _choose(submission, cell, [t for t in submission.cells if t in marked or t.defines(name)])


def resembles(given: str, found: str) -> bool:
    """Whether `found` is the text of the given cell, perhaps with a few changes."""
    alike = SequenceMatcher(None, given.split(), found.split()[:2000], autojunk=False)
    return alike.quick_ratio() > 0.8 and alike.ratio() > 0.8


def _find_given_cells(submission: Submission) -> None:
    given = [c for c in submission.released["cells"] if not markup.is_answer(c)]
    given = [cell for cell in given if not markup.is_written(cell)]
    by_id = {cell["id"]: cell for cell in given}
    by_words = {tuple(markup.source(cell).split()): cell for cell in given}
    others = [text for text in submission.cells if text not in submission.answers.values()]
    for text in others:
        if cell := by_id.get(text.id) or by_words.get(tuple(text.source.split())):
            submission.given[text] = cell
    missing = [cell for cell in given if cell not in submission.given.values()]
    for cell in missing:  # edited, in an editor that also drops ids
        for text in others:
            if text not in submission.given and resembles(markup.source(cell), text.source):
                submission.given[text] = cell
                break
        else:
            if markup.is_test(cell):
                submission.repairs.append(f"{markup.exercise_of(cell)}: test cell put back")


def _find_written_answers(submission: Submission) -> None:
    released = submission.released["cells"]
    for question, cell in zip(released, released[1:]):
        if markup.is_written(cell):
            marks = markup.grade_id(cell), cell["id"]
            candidates = [t for t in submission.cells if t.grade_id == marks[0] or t.id == marks[1]]
            below = [
                text
                for above, text in zip(submission.cells, submission.cells[1:])
                if submission.given.get(above) is question
                and not (text.is_code or text in submission.given)
            ]
            _choose(submission, cell, candidates or below)
