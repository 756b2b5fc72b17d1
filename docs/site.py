"""`make site`: the manual and the executed course, without its answers, as a static site in site/.

The solutions are what is executed, so that every demonstration has its output. Their answers are
then replaced by the lessons' stubs. Name lessons, as in `make site ONLY="00 01"`, to execute only
those and reuse the others' last run.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from sphinx.cmd.build import build_main
from traitlets.config import Config

from shardgrade import markup
from shardlab.notebook import lessons, reference

ROOT = lessons.ROOT
EXECUTED = ROOT / ".site" / "executed"
CONFIGURATION = """
project = html_title = "shardlab"
extensions = ["myst_nb"]
html_theme = "furo"
html_show_copyright = False
nb_execution_mode = "off"
nb_merge_streams = True
myst_enable_extensions = ["dollarmath"]
myst_dmath_double_inline = True
myst_heading_anchors = 3
suppress_warnings = ["misc.highlighting_failure", "myst.header"]
"""


def execute(lesson: str) -> None:
    notebook = nbformat.read(ROOT / "solutions" / f"{lesson}.ipynb", 4)
    with tempfile.TemporaryDirectory() as folder:
        sockets = Config(KernelManager={"transport": "ipc", "ip": f"{folder}/kernel"})
        resources = {"metadata": {"path": folder}}
        NotebookClient(notebook, timeout=900, resources=resources, config=sockets).execute()
    EXECUTED.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, EXECUTED / f"{lesson}.ipynb")


def is_check(cell: Any) -> bool:
    return markup.is_test(cell) or (markup.is_warm_up(cell) and not markup.is_answer(cell))


def for_reading(executed: Any, lesson: Any) -> Any:
    """The lesson, with the outputs of the solution's run, except for its checks and widgets."""
    for cell, ran in zip(lesson.cells, executed.cells, strict=True):
        if cell.cell_type == "code" and not (markup.is_test(cell) or markup.is_answer(cell)):
            cell.outputs = [
                out for out in ran.outputs if "jupyter.widget" not in str([*out.get("data", ())])
            ]
        cell.source = cell.source.replace(
            "<details><summary>A picture", "<details open><summary>A picture"
        )
    lesson.cells = [cell for cell in lesson.cells if not is_check(cell)]
    lesson.metadata.language_info.pygments_lexer = "ipython3"
    return lesson


def with_pages_for_files(markdown: str, page: Path, source: Path) -> str:
    """Point each link to a source file at a page that shows it, since a browser downloads it."""

    def shown(link: re.Match[str]) -> str:
        target = (page.parent / link[0]).resolve()
        name = target.relative_to(source).as_posix()
        if name not in reference.files() or target.suffix in (".md", ".pdf", ".png"):
            return link[0]
        language = "python" if target.suffix == ".py" else "text"
        code = reference.files()[name].read_text()
        target.parent.mkdir(parents=True, exist_ok=True)
        text = f"---\norphan: true\n---\n# `{name}`\n\n`````{language}\n{code}`````\n"
        Path(f"{target}.md").write_text(text)
        return f"{link[0]}.md"

    return reference.LINK.sub(shown, markdown)


def build(target: Path, names: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder).resolve()
        for name in "docs", "images":
            shutil.copytree(ROOT / name, source / name)
        for name in "CHANGELOG.md", "CONTRIBUTING.md":
            shutil.copy(ROOT / name, source)
        (source / "lessons").mkdir()
        for name in names:
            pair = (
                nbformat.read(where / f"{name}.ipynb", 4) for where in (EXECUTED, ROOT / "lessons")
            )
            lesson, page = for_reading(*pair), source / "lessons" / f"{name}.ipynb"
            for cell in (cell for cell in lesson.cells if cell.cell_type == "markdown"):
                cell.source = with_pages_for_files(cell.source, page, source)
            nbformat.write(lesson, page)
        contents = "".join(
            f"\n```{{toctree}}\n:hidden:\n:glob:\n:caption: {caption}\n\n{pages}\n```\n"
            for caption, pages in (
                ("Lessons", "lessons/*"),
                ("Manual", "docs/*\nCONTRIBUTING\nCHANGELOG"),
            )
        )
        (source / "index.md").write_text((ROOT / "README.md").read_text() + contents)
        for page in [*source.glob("*.md"), *source.glob("docs/*.md")]:
            text = page.read_text().replace("../README.md", "../index.md")
            page.write_text(with_pages_for_files(text, page, source))
        (source / "conf.py").write_text(CONFIGURATION)
        return build_main(["-q", "-d", str(source / ".doctrees"), str(source), str(target)])


def main(only: list[str]) -> int:
    for lesson in lessons.shipped():
        if not only or lesson[:2] in only or not (EXECUTED / f"{lesson}.ipynb").exists():
            print(f"executing {lesson}", flush=True)
            execute(lesson)
    print("Building site/index.html")
    return build(ROOT / "site", list(lessons.shipped()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
