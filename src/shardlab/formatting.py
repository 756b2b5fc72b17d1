"""Formatting of numbers and tables for the command-line tools.

The tools must run where only torch is installed, so they do not use tabulate or humanize.
"""

from collections.abc import Iterable


def two_digits(number: float) -> str:
    """Round to two significant digits, the accuracy of a prediction: "0.052", "4.0" or "1,300"."""
    rounded = f"{number:.1e}"
    exponent = int(rounded.partition("e")[2])
    return f"{float(rounded):,.{max(0, 1 - exponent)}f}"


def format_duration(seconds: float) -> str:
    """Format a time with two significant digits, such as "1.3 s" or "52 ms"."""
    return f"{two_digits(seconds)} s" if seconds >= 0.995 else f"{two_digits(1e3 * seconds)} ms"


def format_bytes(nbytes: float) -> str:
    """Format a number of bytes with three significant digits, such as "1.34 GB"."""
    unit, name = (1e9, "GB") if nbytes >= 1e9 else (1e6, "MB") if nbytes >= 1e6 else (1e3, "kB")
    rounded = float(f"{nbytes / unit:.3g}")
    return f"{rounded:,.10g} {name}"


def format_table(rows: Iterable[Iterable[object]], gap: int = 3) -> str:
    """Format rows as right-aligned columns that are `gap` spaces apart. Pass the header first."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join((" " * gap).join(map(str.rjust, row, widths)) for row in cells)
