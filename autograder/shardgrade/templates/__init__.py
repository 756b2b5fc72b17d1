"""The HTML of reports, feedback, exam papers and the class summary, as Jinja templates."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined


def _load(name: str) -> str:
    """Join the lines: some of this HTML goes in Markdown cells, where indentation marks code."""
    lines = Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()
    return "".join(line.strip() for line in lines)


@cache
def macros(name: str) -> Any:
    """Return the macros of a template as functions. They escape the text that they are given."""
    loader = FunctionLoader(_load)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters["g"] = "{:g}".format
    return environment.get_template(f"{name}.html").module
