"""The line of links that the build puts at the top and at the end of each lesson."""

import re
from typing import Any

import nbformat

from shardlab.notebook import lessons, reference

TOP, END = "links-top", "links-end"  # the ids of those two cells
_PAGES = {
    "Start page": reference.START_PAGE_SOURCE,
    "Glossary": "docs/glossary.md",
    "Cheat sheet": "docs/formulas.md",
}


def add_links(notebooks: dict[str, Any]) -> None:
    """Add or replace the links in each notebook. `notebooks` must be in the order of the course."""
    pages = [f"[{text}](../{page})" for text, page in _PAGES.items()]
    links = [f"[{lessons.title(notebook)}]({name}.ipynb)" for name, notebook in notebooks.items()]
    for place, notebook in enumerate(notebooks.values()):
        previous = [f"Previous: {links[place - 1]}"] if place else []
        following = [f"Next: {link}" for link in links[place + 1 : place + 2]]
        line = " | ".join([*pages, *previous, *following])
        body = [cell for cell in notebook.cells if cell.id not in (TOP, END)]
        top = nbformat.v4.new_markdown_cell(line, id=TOP)
        end = nbformat.v4.new_markdown_cell(f"---\n\n{line}", id=END)
        notebook.cells = [top, *body, end]


def without_links(markdown: str) -> str:
    """Replace links to the course's files with their text, for pages such as feedback."""
    address = rf"(?:{reference.FOLDER}/[\w./#-]+|{re.escape(reference.START_PAGE)})"
    return re.sub(rf"\[([^][]+)\]\({address}\)", r"\1", markdown)
