"""What holds for every lesson."""

import re

import nbformat
import pytest

from shardgrade import markup, submission
from shardgrade.build import without_answers
from shardgrade.catalogue import find
from shardgrade.grading import Grader, released_lessons
from shardlab.notebook import reference
from tests.support import ROOT, released

pytestmark = pytest.mark.parametrize(
    "lesson", sorted(path.stem for path in (ROOT / "solutions").glob("*.ipynb"))
)


def read(folder, lesson):
    return nbformat.read(ROOT / folder / f"{lesson}.ipynb", 4)


def test_the_lesson_is_what_the_build_gives(lesson):
    assert read("lessons", lesson) == without_answers(read("solutions", lesson))


def test_the_lesson_holds_no_answer_hidden_test_or_output(lesson):
    for given, solution in zip(read("lessons", lesson).cells, read("solutions", lesson).cells):
        assert not re.search("BEGIN (SOLUTION|HIDDEN|MARK)", given.source)
        assert not given.get("outputs") and not solution.get("outputs")
        if markup.is_answer(given):
            assert markup.STUB in given.source and markup.STUB not in solution.source
        if markup.is_written(given):
            assert given.source == markup.TEXT_STUB and "ubric" in solution.source


def test_the_lesson_has_the_course_shape(lesson):
    cells = read("lessons", lesson).cells
    names = [markup.grade_id(cell) for cell in cells if markup.is_exercise(cell)]
    tests = [cell.source for cell in cells if markup.is_test(cell)]
    assert 3 <= len(names) <= 5
    assert [re.sub(r"\s", "", test) for test in tests] == [f'check("{n}",{n})' for n in names]
    assert {find(name).lesson for name in names} == {lesson}
    assert sum(map(markup.is_written, cells)) == 1
    assert any(cell.source.startswith("%%torchrun") for cell in cells)


def test_every_figure_exists_and_has_alt_text(lesson):
    text = "\n".join(c.source for c in read("lessons", lesson).cells if c.cell_type == "markdown")
    figures = re.findall(r"!\[(.*?)\]\(\.\./images/(.*?)\)", text, re.DOTALL)
    assert figures
    for alt, name in figures:
        assert len(alt) > 15 and (ROOT / "images" / name).is_file(), name


def test_the_figures_of_the_first_release_are_still_there(lesson):
    names = re.findall(r"\.\./images/([\w.]+)", released(f"solutions/{lesson}.ipynb").decode())
    assert names and [name for name in names if not (ROOT / "images" / name).is_file()] == []


def test_the_lesson_links_to_its_neighbours_the_references_and_its_source(lesson):
    order = list(released_lessons())
    place = order.index(lesson)
    neighbours = order[max(place - 1, 0) : place] + order[place + 1 : place + 2]
    pages = ["../docs/start.md", "../docs/glossary.md", "../docs/formulas.md"]
    cells = read("lessons", lesson).cells
    for cell in cells[0], cells[-1]:
        assert reference.LINK.findall(cell.source) == pages + [f"{n}.ipynb" for n in neighbours]
    text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    files = re.findall(r"`((?:src|cluster|docs)/[\w./]+)`", text)
    assert files
    for file in files:
        assert text.count(f"`{file}`") == text.count(f"[`{file}`](../{file})")
        assert file in reference.files()


def test_what_is_folded_away_is_still_read_as_markdown(lesson):
    for cell in read("lessons", lesson).cells:
        assert not re.search(r"</summary>(?!\n\n)|(?<!\n\n)</details>", cell.source)


@pytest.mark.slow
def test_the_solution_passes_hidden_cases_from_its_saved_file(lesson):
    saved = submission.read(ROOT / "solutions" / f"{lesson}.ipynb", released_lessons())
    with Grader() as grader:
        for secret in range(3):
            graded = grader.grade(saved, secret)
            assert [str(r) for r in graded.reports.values() if not r.passed] == []
            assert graded.repairs == graded.flags == []


def test_the_lesson_keeps_the_exercises_signatures_and_points_that_were_released(lesson):
    def graded(notebook):
        cells = [c for c in notebook.cells if markup.grade_id(c) and not markup.is_warm_up(c)]
        signatures = r"(?m)^ *(?:def|class) [^:]*"
        return [
            (
                markup.grade_id(c),
                c.metadata.nbgrader.get("points"),
                re.findall(signatures, c.source),
            )
            for c in cells
        ]

    before = nbformat.reads(released(f"lessons/{lesson}.ipynb", "ae51f5b").decode(), 4)
    assert graded(read("lessons", lesson)) == graded(before)


def test_every_exercise_has_the_same_parts(lesson):
    cells = read("lessons", lesson).cells
    for text, cell in zip(cells, cells[1:]):
        if markup.is_answer(cell):
            graded = "What is checked" if markup.is_warm_up(cell) else "What is graded"
            parts = re.findall(
                r"(?m)^\*\*(Task|Inputs and outputs|Example|What is \w+)\.\*\*", text.source
            )
            assert parts == ["Task", "Inputs and outputs", "Example", graded], cell.id
            assert re.findall(r"<summary>Hint (\d)", text.source) == ["1", "2", "3"], cell.id


def test_the_lesson_has_a_figure_to_step_through_and_the_frameworks_names(lesson):
    cells = read("lessons", lesson).cells
    assert any("step_through(" in cell.source for cell in cells if cell.cell_type == "code")
    header = "| In this lesson | PyTorch | Megatron-LM | DeepSpeed |"
    assert any(header in cell.source and "## Summary" in cell.source for cell in cells)


def test_a_warm_up_has_a_check_and_no_points(lesson):
    cells = read("lessons", lesson).cells
    for cell, following in zip(cells, cells[1:]):
        if markup.is_warm_up(cell) and markup.is_answer(cell):
            name = markup.grade_id(cell)
            assert following.source == f'check("{name}", {name})' and not markup.is_test(following)
            assert (find(name).lesson, find(name).points) == (lesson, 0)
