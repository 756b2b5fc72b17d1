"""Which of a trace's spans are drawn, and in what color."""

import re
from collections.abc import Sequence

from shardlab.show import style
from shardlab.trace import Span


def innermost(spans: Sequence[Span]) -> list[Span]:
    """Return the spans that contain no other span. `spans` is in the order in which they ended."""
    return [s for before, s in zip([None, *spans], spans) if not before or before.start < s.start]


def span_color(name: str, seen: list[str]) -> tuple[str, str]:
    """Return a span's kind and color, and add a new kind to `seen`.

    Names that differ only in their numbers are of the same kind.
    """
    if action := re.fullmatch(r"\d*([FBIW])\d*", name):
        return action[1], style.ACTION_COLORS[action[1]]
    kind = re.sub(r"[\d\s]+", " ", name).strip()
    if kind not in seen:
        seen.append(kind)
    return kind, style.PASS_COLORS.get(kind) or style.COMPUTE
