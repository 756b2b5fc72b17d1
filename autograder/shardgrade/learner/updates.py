"""Writing a lesson's newer release, with the learner's work in it, beside their old copy."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shardgrade import markup
from shardgrade.classroom.files import write_atomically
from shardgrade.learner import points
from shardgrade.learner.folder import Folder, LessonCopy, write_beside
from shardgrade.submission import SavedCell
from shardlab.notebook import lessons
from shardlab.notebook.statements import valid_statements


def update(folder: Folder, copy: LessonCopy, inline_figures: bool = False) -> Path:
    work = copy.work
    for exercise in work.exercises:  # the new file has no outputs to read them from
        if (score := points.last_score(folder.root, copy, exercise)) is not None:
            points.note(folder.root, exercise, score)
    if folder.released_in:
        fresh = work.released
        _update_other_files(folder.released_in / work.lesson, copy.path.parent)
    else:
        fresh = lessons.for_a_learner(work.lesson, inline_figures)
    answers = {name: text for name, text in work.answers.items() if work.answered(name)}
    cells = list(_cells_to_carry(copy))
    notebook = replace(work, released=fresh, cells=cells, answers=answers).rebuilt()
    content = lessons.with_current_imports(lessons.as_file(notebook))
    return write_beside(copy.path.with_name(f"{work.lesson}.ipynb"), content)


def _update_other_files(release: Path, target: Path) -> None:
    """Copy the release's other files, such as `exercises.py`. A file that differs is backed up."""
    for source in release.rglob("*"):
        if source.is_file() and source.suffix != ".ipynb":
            path, content = target / source.relative_to(release), source.read_bytes()
            if path.exists() and path.read_bytes() != content:
                write_beside(path, path.read_bytes())
            write_atomically(path, content, 0o644)


def _cells_to_carry(copy: LessonCopy) -> Iterator[SavedCell]:
    """Yield the learner's cells, and any code in the old given cells that an answer may need."""
    work = copy.work
    removed = {*lessons.given_cells(copy.notebook)} - {c.get("id") for c in work.released["cells"]}
    retired = {*lessons.retired_cells(work.released), *removed}
    blank = [text for name, text in work.answers.items() if not work.answered(name)]
    code = (markup.source(cell) for cell in work.released["cells"] if cell["cell_type"] == "code")
    known = {name for source in code for s in valid_statements(source) for name in s.binds}
    for text in work.cells:
        if text in blank or (text.id in retired and text not in work.answers.values()):
            continue
        yield text
        if text.is_code and text in work.given:
            is_setup = markup.is_setup(work.given[text])
            added = [
                statement.text
                for statement in valid_statements(text.source)
                if (is_setup or statement.is_definition) and statement.binds - known
            ]
            if added:
                source = "\n".join(["# From the cell above, as your old copy had it.", *added])
                yield replace(text, source=source)
