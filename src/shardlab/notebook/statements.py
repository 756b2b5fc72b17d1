"""The names that a statement of a notebook binds and reads, found without running it."""

import ast
import symtable
from collections.abc import Iterator

TEXT_PLACEHOLDER = "*Your answer here.*"
DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)


def _scopes(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield table
    for inner in table.get_children():
        yield from _scopes(inner)


def binds_and_reads(node: ast.stmt, file: str) -> tuple[frozenset[str], frozenset[str]]:
    """The notebook's names, that is: not those that are local to a function."""
    top = symtable.symtable(ast.unparse(node), file, "exec")
    binds = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    if not isinstance(node, DEFINITIONS):  # `Layer.forward = ...` and `table[0] = ...`
        stores = (n for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), ast.Store))
        binds |= {ast.unparse(store).split(".")[0].split("[")[0] for store in stores}
    symbols = (symbol for scope in _scopes(top) for symbol in scope.get_symbols())
    reads = {s.get_name() for s in symbols if s.is_referenced() and s.is_global()}
    return frozenset(binds), frozenset(reads)


def text_of(node: ast.stmt, source: str) -> str:
    """The statement's whole lines, with its decorators and comments."""
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
    return "\n".join(source.split("\n")[first - 1 : node.end_lineno])
