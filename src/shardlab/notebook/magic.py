"""`%%torchrun`: run a cell on every rank, under the real torchrun."""

import argparse
import ast
import inspect
import marshal
import shlex
from types import CodeType
from typing import Any

from IPython.core.error import UsageError

from shardlab.errors import InputError
from shardlab.notebook import stubs
from shardlab.ranks import torchrun
from shardlab.ranks.elastic import Flags
from shardlab.ranks.packing import PACKING_ERRORS, cell_name, instructions, pack, register_cell


def register(shell: Any) -> None:
    def magic(line: str, cell: str) -> None:
        """Run this cell on every rank. It sees the functions and values that the notebook defined.

        Takes torchrun's own flags, such as `--nproc-per-node 4`, and these:

        --no-referee      run without the referee, for timing
        --time-limit S    stop after S seconds, and show each rank's line
        --save-as NAME    keep the `Run`; its results are each rank's last expression
        --share-gpu       use NCCL with fewer GPUs than ranks; shows correctness, not speed
        --cpu             use gloo on the CPU, even where there are GPUs
        --emulate GPU:N   predict a step on a cluster such as h100:1024, with shapes and no values
        """
        try:
            _run(shell, line, cell)
        except InputError as error:
            raise UsageError(str(error)) from None

    shell.register_magic_function(magic, "cell", "torchrun")


def _parse(line: str) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--no-referee", action="store_true")
    parser.add_argument("--time-limit", type=float)
    parser.add_argument("--save-as")
    parser.add_argument("--share-gpu", action="store_true")
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--emulate")
    try:
        return parser.parse_known_args(shlex.split(line, comments=True))
    except (argparse.ArgumentError, ValueError) as error:
        raise InputError(f"%%torchrun: {error}") from None


def _run(shell: Any, line: str, cell: str) -> None:
    options, flags = _parse(line)
    if options.save_as:
        shell.user_ns[options.save_as] = None  # never leave an older run under that name
    # IPython has compiled the cell as one call of this magic; that frame knows the cell's number.
    name = next(filter(None, (cell_name(frame.filename) for frame in inspect.stack(0))), "the cell")
    source, file = "\n" + cell, f"<{name}>"  # line 1 is the %%torchrun line
    register_cell(file, name, source)
    parts = _compile(source, file)
    values = _notebook_values(shell.user_ns, parts)
    if stubs.report_unfinished(values):
        return
    arguments = (file, name, source), marshal.dumps(parts), values, bool(options.save_as)
    run = (_run_real if options.emulate is None else _run_emulated)(options, flags, arguments)
    if options.save_as:
        shell.user_ns[options.save_as] = run


def _run_real(options: argparse.Namespace, flags: list[str], arguments: tuple[Any, ...]) -> Any:
    run = torchrun(
        _execute,
        *arguments,
        flags=flags,
        referee=not options.no_referee,
        timeout=options.time_limit,
        backend="gloo" if options.cpu else None,
        share_gpu=options.share_gpu,
    )
    for warning in run.warnings:
        print(f"Warning: {warning}")
    return run


def _run_emulated(options: argparse.Namespace, flags: list[str], arguments: tuple[Any, ...]) -> Any:
    from shardlab.emulator import SCRIPT_STEPS, emulate, parse_cluster

    if options.cpu or options.share_gpu:
        raise InputError("--emulate starts no real rank: leave out --cpu and --share-gpu.")
    cluster = parse_cluster(options.emulate)
    if Flags.parse(flags).words:
        print(f"torchrun's flags are left out: the world is {cluster.label}.")
    job = {"cluster": cluster, "steps": SCRIPT_STEPS, "timeout": options.time_limit}
    run = emulate(_execute, *arguments, **job)
    print(run)
    return run


def _compile(source: str, file: str) -> tuple[CodeType, CodeType]:
    """Compile the cell into two parts: its statements, and its last expression."""
    try:
        tree = ast.parse(source, file)
        last = tree.body[-1] if tree.body else None
        value: ast.expr = ast.Constant(None)
        if isinstance(last, ast.Expr):
            value, tree.body = last.value, tree.body[:-1]
        expression = ast.fix_missing_locations(ast.Expression(value))
        return compile(tree, file, "exec"), compile(expression, file, "eval")
    except SyntaxError as error:
        code = (error.text or "").strip()
        raise InputError(f"line {error.lineno} is not Python: {error.msg}: {code}") from None


def _notebook_values(namespace: dict[str, Any], parts: tuple[CodeType, ...]) -> dict[str, Any]:
    steps = [step for code in parts for step in instructions(code)]
    read = {step.argval for step in steps if step.opname in ("LOAD_NAME", "LOAD_GLOBAL")}
    assigned = {step.argval for step in steps if step.opname in ("STORE_NAME", "STORE_GLOBAL")}
    values = {}
    for name in sorted(read & namespace.keys() - {"__name__", "exit", "quit", "open"}):
        try:
            pack(namespace[name])
        except PACKING_ERRORS as error:
            if name not in assigned:
                raise InputError(
                    f"The cell uses `{name}`, which cannot be sent to the ranks ({error}). "
                    "Make it inside the cell."
                ) from None
        else:
            values[name] = namespace[name]
    return values


def _execute(cell: tuple[str, str, str], parts: bytes, values: dict[str, Any], keep: bool) -> Any:
    """Run the cell on a rank, in the same namespace as the notebook's functions."""
    register_cell(*cell)
    statements, expression = marshal.loads(parts)
    namespaces = (getattr(value, "__globals__", {}) for value in values.values())
    of_notebook = (scope for scope in namespaces if scope.get("__name__") == "__main__")
    namespace = next(of_notebook, {})
    namespace.update(values, __name__="__main__", __file__=cell[0])
    exec(statements, namespace)
    result = eval(expression, namespace)
    return result if keep else None
