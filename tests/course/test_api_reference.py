"""The API reference is current, and has every name that a lesson imports."""

import ast
import inspect
import json
import re
from pkgutil import resolve_name

import pytest

from docs import api
from tests.support import ROOT

PACKAGES = ("shardlab", "shardgrade")
NOTEBOOKS = sorted([*ROOT.glob("solutions/*.ipynb"), *ROOT.glob("lessons/*.ipynb")])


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
    used = {full for local, full in ours if local not in modules}
    for node in nodes:
        if isinstance(node, ast.Attribute) and (owner := ast.unparse(node.value)) in modules:
            used.add(f"{modules[owner]}.{node.attr}")
    return used


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_name_that_a_lesson_imports_is_listed(path):
    used = used_by(path)
    assert "shardgrade.check" in used
    assert used - api.public_names() == set()


def test_the_page_is_current():
    assert api.PAGE.read_text() == api.render(), "Run `make api`."
