"""Find the user's own lines in a stack, skipping the frames of libraries and of our tools."""

import linecache
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from types import FrameType

from shardlab.trace.record import Line

CELL_NAMES: dict[str, str] = {}  # the file name that a cell was compiled under -> "cell 7"
OWN_FOLDERS: list[str] = []  # the user's code, even if it is in site-packages
UNKNOWN = Line("", "")
MAX_CALLERS = 4  # the outermost are kept, since the user's entry point is among them

_RANKS = Path(__file__).parent.with_name("ranks")
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<frozen", "<eval_with")
_TOOLS = ("trace", "ranks", "emulator", "notebook.magic", "torch_private")
_HIDDEN_MODULES = (*(f"shardlab.{name}" for name in _TOOLS), "shardgrade", "torch.")
_TEXTBOOK_MODULES = tuple(
    f"shardlab.{package}"
    for package in ("model", "data", "parallel", "train", "planner", "emulator.training")
)


@cache
def _is_shown(module: str, file: str) -> bool:
    if file in CELL_NAMES or module.startswith(_TEXTBOOK_MODULES):
        return True
    is_launcher = Path(file).parent == _RANKS  # by file: a spawned rank's module is `__main__`
    if is_launcher or module.startswith(_HIDDEN_MODULES):
        return False
    return file.startswith(tuple(OWN_FOLDERS)) or not (
        file.startswith(_LIBRARIES) or is_installed(file)
    )


def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def is_shown(frame: FrameType) -> bool:
    return _is_shown(module_of(frame), frame.f_code.co_filename)


def shown(frames: Iterable[tuple[FrameType, int]]) -> Iterable[Line]:
    for frame, number in frames:
        file = frame.f_code.co_filename
        if is_shown(frame):
            name = CELL_NAMES.get(file) or os.path.basename(file)  # faster than Path.name
            number = number or frame.f_code.co_firstlineno  # some jumps belong to no line
            yield Line(f"{name}, line {number}", linecache.getline(file, number).strip()[:200])


def current(frame: FrameType | None) -> Line:
    """Return the innermost line of the user's code or the textbook, from `frame` outwards."""
    return next(iter(shown(traceback.walk_stack(frame))), UNKNOWN)


def stack(frame: FrameType | None) -> list[Line]:
    """Return the `current` line, followed by the user's lines that called it."""
    return stack_of(traceback.walk_stack(frame))


def stack_of(frames: Iterator[tuple[FrameType, int]]) -> list[Line]:
    found = [*islice(shown(frames), 1)]
    users = (pair for pair in frames if not module_of(pair[0]).startswith(_TEXTBOOK_MODULES))
    callers = [line for line in dict.fromkeys(shown(users)) if line not in found]
    return found + callers[-MAX_CALLERS:]


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
