"""Split what the ranks print into lines, label each line with its rank, and limit the amount."""

import re
from collections import defaultdict
from collections.abc import Callable

MAX_LINES = 5_000  # of one run, all ranks together
MAX_LINE_BYTES = 2_000
_WARNING = re.compile(r"(?:(?:\[rank\d+\]:)?\[W\d+ [\d:.]+ |(?=\w*Warning(?: at .*?)?: ))(.*)")

OnOutput = Callable[[int, str], None]


def warning_in(line: str) -> str | None:
    """Return the text of a Python or C++ warning, without its rank and time. Else None."""
    found = _WARNING.match(line)
    return found and found[1]


def print_labelled(rank: int, line: str) -> None:
    print(f"[rank {rank}] {line}", flush=True)


class Output:
    def __init__(self, on_output: OnOutput | None) -> None:
        self._show = on_output or print_labelled
        # A caller that passes `on_output` applies its own limit.
        self._lines_left = float("inf") if on_output else MAX_LINES
        self._partial: dict[int, bytes] = defaultdict(bytes)
        self._warned: set[str] = set()  # every rank gives the same warnings

    def feed(self, rank: int, data: bytes) -> None:
        if self._lines_left < 0:
            return
        *lines, rest = (self._partial[rank] + data).split(b"\n")
        self._partial[rank] = _after_last_redraw(rest)[: MAX_LINE_BYTES + 1]
        for line in lines:
            self._emit(rank, line)

    def flush(self) -> None:
        for rank, rest in self._partial.items():
            if rest:
                self._emit(rank, rest)
        self._partial.clear()

    def _emit(self, rank: int, line: bytes) -> None:
        line = _after_last_redraw(line).rstrip(b"\r")
        ellipsis = " …" if len(line) > MAX_LINE_BYTES else ""
        text = line[:MAX_LINE_BYTES].decode(errors="replace") + ellipsis
        if warning := warning_in(text):
            if warning in self._warned:
                return
            self._warned.add(warning)
        if self._lines_left > 0:
            self._show(rank, text)
        elif self._lines_left == 0:
            self._show(rank, f"The ranks have printed {MAX_LINES:,} lines. The rest is not shown.")
        self._lines_left -= 1


def _after_last_redraw(line: bytes) -> bytes:
    """A progress bar redraws itself after a carriage return: keep its last state."""
    return line[line.rfind(b"\r", 0, -1) + 1 :]
