"""`make api`: write docs/api.md from the docstrings of the names that docs/api.toml lists."""

import ast
import inspect
import sys
import textwrap
import tomllib
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

PAGE = Path(__file__).with_suffix(".md")
SECTIONS: dict[str, dict[str, list[str]]] = tomllib.loads(PAGE.with_suffix(".toml").read_text())
INTRODUCTION = """\
# API reference

<!-- `make api` writes this page from the docstrings. -->

The names on this page keep working from release to release, as do the [commands](commands.md) and
the exercises' names and signatures. What the manual and the lessons do not show may change.
"""


def public_names() -> set[str]:
    modules = (module for section in SECTIONS.values() for module in section.items())
    return {f"{module}.{name}" for module, names in modules for name in names}


def _signature(function: ast.FunctionDef) -> str:
    """Its arguments as the source has them, without `self` and without annotations."""
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return ast.unparse(function.args).removeprefix("self").removeprefix("cls").removeprefix(", ")


def _definition(value: type) -> ast.stmt:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _field_argument(node: ast.AnnAssign) -> str:
    """A dataclass's field as an argument of its constructor, or "" if it is not one."""
    name, default = ast.unparse(node.target), node.value and ast.unparse(node.value)
    if isinstance(node.value, ast.Call) and ast.unparse(node.value.func) == "field":
        options = {option.arg: ast.unparse(option.value) for option in node.value.keywords}
        if options.get("init") == "False":
            return ""
        factory = options.get("default_factory")
        default = f"{factory}()" if factory else options.get("default")
    return f"{name}={default}" if default else name


def _comment(source: str, node: ast.stmt) -> str:
    return source.splitlines()[node.lineno - 1].partition("  # ")[2]


def _class_arguments(kind: type) -> str:
    """Those of its `__init__`, or the fields of a dataclass."""
    for base in (base for base in kind.__mro__ if base.__module__.startswith("shard")):
        body = _definition(base).body
        for node in body:
            if isinstance(node, ast.FunctionDef) and node.name == "__init__":
                return _signature(node)
        if fields := [node for node in body if isinstance(node, ast.AnnAssign)]:
            return ", ".join(filter(None, map(_field_argument, fields)))
    return ""


def _members(kind: type) -> Iterator[str]:
    """A list item for each field with a comment, and each public method with a docstring."""
    for node in _definition(kind).body:
        if isinstance(node, ast.AnnAssign) and (comment := _comment(inspect.getsource(kind), node)):
            yield f"- `{ast.unparse(node.target)}`: {comment}"
        if isinstance(node, ast.FunctionDef) and not node.name.startswith(("_", "require_")):
            is_property = any("property" in ast.unparse(each) for each in node.decorator_list)
            call = node.name if is_property else f"{node.name}({_signature(node)})"
            if docstring := ast.get_docstring(node):
                yield f"- `{call}`: {textwrap.indent(docstring, '  ').lstrip()}"


def _constant_docstring(module: str, name: str) -> str | None:
    """The string after its assignment, or the comment beside it. This follows imports."""
    spec = find_spec(module)
    assert spec and spec.origin
    source = Path(spec.origin).read_text()
    body = ast.parse(source).body
    for node, following in pairwise([*body, ast.Pass()]):
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return _constant_docstring(node.module or "", name)
        if isinstance(node, (ast.Assign, ast.AnnAssign)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            is_named = name in map(ast.unparse, targets)
            if is_named and isinstance(following, ast.Expr):
                return inspect.cleandoc(ast.literal_eval(following.value))
            if is_named:
                return _comment(source, node)
    return None


def _entry(module: str, name: str) -> tuple[str, str | None, list[str]]:
    """The heading, the docstring and the members of one name."""
    value = inspect.unwrap(getattr(import_module(module), name))
    if inspect.isclass(value):
        docstring = ast.get_docstring(_definition(value))
        return f"{name}({_class_arguments(value)})", docstring, list(_members(value))
    if inspect.isfunction(value):
        return f"{name}({_signature(_definition(value))})", inspect.getdoc(value), []
    return name, _constant_docstring(module, name), []


def render() -> str:
    parts, undocumented = [INTRODUCTION.rstrip()], []
    for title, modules in SECTIONS.items():
        parts.append(f"## {title}")
        for module, names in modules.items():
            parts.append(f"### `{module}`")
            for name in names:
                heading, docstring, members = _entry(module, name)
                parts += [f"**`{heading}`**", docstring or "", "\n".join(members)]
                undocumented += [] if docstring else [f"{module}.{name}"]
    if undocumented:
        sys.exit(f"These public names need a docstring: {', '.join(undocumented)}")
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
