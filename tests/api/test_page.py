"""docs/names.md lists what the lessons import, and where names have moved."""

import ast
import inspect
import json
import re
from pkgutil import resolve_name

import pytest
from tests.api.snapshot import PACKAGES

from tests.support import ROOT

NOTEBOOKS = sorted([*ROOT.glob("solutions/*.ipynb"), *ROOT.glob("lessons/*.ipynb")])


def table(heading):
    """The cells of each row, without their backquotes."""
    section = (ROOT / "docs" / "names.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
    return [[cell.strip(" `") for cell in row] for row in rows[2:]]


def listed():
    names, module = set(), None
    for first, name, _ in table("What the lessons import"):
        module = first or module  # a module is named in its first row only
        names.add(f"{module}.{name}")
    return names


def used_by(path):
    """The names that a notebook imports from our packages, or takes from a module of theirs."""
    cells = [c for c in json.loads(path.read_text())["cells"] if c["cell_type"] == "code"]
    source = "\n".join("".join(cell["source"]) for cell in cells)
    nodes = list(ast.walk(ast.parse(re.sub(r"(?m)^( *)[%!].*", r"\1pass", source))))  # no magics
    imported = []  # the notebook's name for each, and its full name
    for node in nodes:
        if isinstance(node, ast.Import):
            imported += [(each.asname or each.name, each.name) for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            imported += [(n.asname or n.name, f"{node.module}.{n.name}") for n in node.names]
    ours = [(local, full) for local, full in imported if full.startswith(PACKAGES)]
    modules = {local: full for local, full in ours if inspect.ismodule(resolve_name(full))}
    used = {full for _, full in ours if full not in PACKAGES}
    for node in nodes:
        if isinstance(node, ast.Attribute) and (owner := ast.unparse(node.value)) in modules:
            used.add(f"{modules[owner]}.{node.attr}")
    return used


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_name_that_a_lesson_imports_is_listed(path):
    used = used_by(path)
    assert "shardgrade.check" in used
    assert used - listed() == set()


def test_every_listed_name_imports():
    for name in listed():
        resolve_name(name)


@pytest.mark.parametrize(("old", "new"), table("Names that have moved"))
def test_a_name_that_moved_is_the_same_object_in_both_places(old, new):
    assert resolve_name(old) is resolve_name(new)
