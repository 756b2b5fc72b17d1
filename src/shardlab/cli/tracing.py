"""`--trace FILE`, for the commands that can record a run."""

import argparse
import os
import sys
from pathlib import Path

from shardlab.errors import InputError
from shardlab.trace import Trace, referee


def add(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--trace", metavar="FILE", type=Path, help="write every call and wait, for ui.perfetto.dev"
    )


def check(path: Path) -> None:
    """Raise `InputError` now if the trace could not be written after the run."""
    if path.is_dir() or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise InputError(
            f"--trace cannot write {path}: name a file in a folder that you can write."
        )
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if b'"traceEvents"' not in file.read(20):
                raise InputError(
                    f"--trace would overwrite {path}, which is not a trace: name another."
                )


def write(trace: Trace | None, path: Path | None, is_cut: bool = False) -> None:
    if trace and path:
        trace.to_perfetto(path)
        part = f"first {referee.MAX_RECORDS:,} calls and spans are" if is_cut else "trace is"
        print(f"The {part} in {path}: open it at ui.perfetto.dev.", file=sys.stderr)
