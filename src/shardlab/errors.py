"""The exception for mistakes that the user can fix, and helpers for error messages."""

from typing import TypeVar

E = TypeVar("E", bound=BaseException)
PLACEHOLDER = "your code here"  # unwritten code raises NotImplementedError with this text
CANNOT_WRITE = "Make room on that disk, or make the folder writable, and run this again."


class InputError(ValueError):
    """Bad input. The text is one line that names the cause and the fix; commands print only it."""


def in_one_line(error: E, line: str = "KeyboardInterrupt: you stopped this cell.") -> E:
    """Make a notebook show `line` in place of the error's traceback, and return the error."""
    vars(error)["_render_traceback_"] = lambda: [line]
    return error
