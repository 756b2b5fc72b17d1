"""The manual's links lead somewhere, its commands run, and its tables are the lessons'."""

import json
import re
import shlex
import subprocess
import zipfile

import nbformat
import pytest

from docs import cheat_sheet, site
from shardgrade import markup
from shardgrade.grading import released_lessons
from shardlab.notebook import lessons
from tests.answers import solved
from tests.support import ROOT
from tests.system import ENVIRONMENT, needs

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These serve until they are stopped, or need other machines. tests/system runs them.
ELSEWHERE = r"shardlab lab$|--nnodes"


def commands(page):
    for block in re.findall(r"```(?:sh|console)\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.replace("\\\n", " ").splitlines():
            line = line.removeprefix("$ ")
            if re.match("(shardlab|shardgrade|cd) ", line) and not re.search(ELSEWHERE, line):
                yield shlex.split(line, comments=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_syllabus_has_each_lessons_points():
    table = (ROOT / "docs" / "syllabus.md").read_text()
    for name, notebook in released_lessons().items():
        automatic, written = (
            sum(cell["metadata"]["nbgrader"]["points"] for cell in filter(kind, notebook["cells"]))
            for kind in (markup.is_test, markup.is_written)
        )
        assert re.search(rf"`{name}`.*\| {automatic:g} \+ {written:g} \|", table), name


def numbers(text):
    """The lessons in such as "00, 02 to 04"."""
    spans = re.findall(r"\b(\d\d)\b(?: to (\d\d))?", text)
    return [n for first, last in spans for n in range(int(first), int(last or first) + 1)]


def table_rows(first_cell):
    lines = (ROOT / "docs" / "syllabus.md").read_text().splitlines()
    return [line.split("|")[1:-1] for line in lines if re.match(rf"\| {first_cell}", line)]


def test_the_syllabus_has_what_each_lesson_needs_and_its_time():
    for row, notebook in zip(table_rows(r"`\d\d_"), released_lessons().values(), strict=True):
        text = "\n".join(map(markup.source, notebook["cells"]))
        sentences = re.search(r"\*\*You need\*\*(.*)", text)[1].split(". ")
        needed = " ".join(one for one in sentences if not re.search("not need|need none", one))
        assert set(numbers(row[2])) == set(numbers(needed)), row[0]
        amount, unit = re.search(r"Time\*\*, as an estimate: about ([\d.]+) (\w+)", text).groups()
        assert float(row[3]) == float(amount) / (60 if unit == "minutes" else 1), row[0]


def test_every_path_and_calendar_takes_a_lesson_after_those_that_it_needs():
    needs = [set(numbers(row[2])) for row in table_rows(r"`\d\d_")]
    weeks = table_rows(r"\d+ \| \d\d")
    calendars = [numbers(" ".join(week[column] for week in weeks)) for column in (1, 2)]
    pages = ROOT / "docs" / "start.md", lessons.shipped()["00_ranks"]
    paths = [re.findall(r"- \*\*(?:Pipelines|Memory):(.*)", page.read_text()) for page in pages]
    assert list(map(len, paths)) == [2, 2]
    for order in [*calendars, *map(numbers, paths[0] + paths[1])]:
        for place, lesson in enumerate(order):
            assert needs[lesson] <= set(order[:place]), (order, lesson)
    assert [order[order.index(3) + 1] for order in calendars] == [14, 14]


def test_the_printed_cheat_sheet_is_current_and_has_two_pages():
    pdf = cheat_sheet.PDF.read_bytes()
    assert cheat_sheet.title().encode() in pdf, "Run `make cheat-sheet`."
    assert len(re.findall(rb"/Type /Page\b", pdf)) == 2


def test_the_api_pages_example_runs():
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.DOTALL)
    exec(example[1], namespace := {"__name__": "__main__"})
    assert namespace["run"].warnings == []


def test_the_site_shows_a_lessons_outputs_and_none_of_its_answers():
    executed = nbformat.read(ROOT / "solutions" / "00_ranks.ipynb", 4)
    for cell in executed.cells:
        if cell.cell_type == "code":
            cell.outputs = [nbformat.v4.new_output("stream", text="what it printed")]
    page = json.dumps(site.for_reading(executed, nbformat.read(lessons.shipped()["00_ranks"], 4)))
    assert "what it printed" in page and "your code here" in page
    assert "SOLUTION" not in page and "Rubric" not in page


def test_every_link_of_the_site_opens_a_page(tmp_path, monkeypatch):
    monkeypatch.setattr(site, "EXECUTED", ROOT / "lessons")
    assert site.build(tmp_path, list(lessons.shipped())) == 0
    for page in tmp_path.rglob("*.html"):
        html = page.read_text()
        assert 'class="xref myst"' not in html, page.name
        assert all(file.endswith(".pdf") for file in re.findall(r'_downloads/[^"]+', html))
        for link in re.findall(r'<a [^>]*href="(?!https?:)([^"#]+)', html):
            assert (page.parent / link).is_file(), (page.name, link)
    lesson = (tmp_path / "lessons" / "00_ranks.html").read_text().partition("<article")[2]
    for link in "start.html", "glossary.html", "01_collectives.html", "trace/matching.py.html":
        assert link in lesson.partition("</article")[0]


@pytest.mark.slow
@needs("bwrap")
@pytest.mark.parametrize("page", [p for p in PAGES if any(commands(p))], ids=lambda page: page.name)
def test_the_commands_of_a_page_run_in_order(page, tmp_path):
    lessons.copy_missing(tmp_path / "work")
    (tmp_path / "notes.txt").write_text((ROOT / "docs" / "glossary.md").read_text())
    (tmp_path / "roster.csv").write_text("id,name\nada,Ada Lovelace\n")
    with zipfile.ZipFile(tmp_path / "submissions.zip", "w") as archive:
        archive.writestr("lovelaceada_1_2_00_ranks.ipynb", json.dumps(solved("00_ranks")))
    folder, steps = tmp_path, 0
    for words in commands(page):
        if words[0] == "cd":
            folder /= words[1]
            continue
        if words[1] == "train":  # as written, but shorter; a resumed run goes further
            words += ["--steps", str(steps := steps + 1)]
        done = subprocess.run(words, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
        assert done.returncode == 0, f"{words}: {done.stderr}"


@pytest.mark.slow
@pytest.mark.parametrize("page", ["data_parallel", "pipeline", "schemes"])
def test_the_scripts_on_a_page_run(page, tmp_path):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    scripts = re.findall(r"run `(torchrun .*? (\S+))`\.\n\n```python\n(.*?)```", text, re.DOTALL)
    assert len(scripts) == text.count("```python")
    for command, name, script in scripts:
        (tmp_path / name).write_text(script)
        words = ["torchrun", "--standalone", *command.split()[1:]]
        done = subprocess.run(words, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_every_lesson_has_oral_questions():
    table = (ROOT / "docs" / "instructors.md").read_text().partition("### Oral questions")[2]
    rows = dict(re.findall(r"(?m)^\| (\d\d) \| (.*) \|$", table))
    assert list(rows) == [name[:2] for name in lessons.shipped()]
    assert all(row.count("?") >= 2 for row in rows.values())
