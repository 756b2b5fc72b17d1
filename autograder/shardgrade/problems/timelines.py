"""Timelines for multiple-choice problems, as SVG images in Markdown.

The course's usual timelines have a title, a legend and counts, which would reveal the answer. Here
every box has a label, so it can be printed in black and white, and the alt text lists every box.
"""

import base64
import random
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

from shardgrade.problems.problem import MultipleChoice, choice
from shardlab.schedule import Costs, Schedule, simulate
from shardlab.show.style import ACTION_COLORS, COMPUTE, IDLE, INK, tint

_LEFT, _WIDTH, _ROW, _AXIS = 62, 880, 34, 40  # in pixels
_NARROW = 20  # a box below this width has a smaller label
_MAX_TICKS = 20


class Bar(NamedTuple):
    start: float
    end: float
    label: str  # of one line or two
    color: str = IDLE


Lanes = Mapping[str, Sequence[Bar]]


def by_rank(rows: Sequence[Sequence[Bar]]) -> Lanes:
    return {f"rank {rank}": row for rank, row in enumerate(rows)}


def of_schedule(schedule: Schedule, costs: Costs, with_stages: bool = False) -> Lanes:
    timed, rows = simulate(schedule, costs), []
    for slots, starts, ends in zip(schedule.rows, timed.starts, timed.ends):
        row = []
        for slot, start, end in zip(slots, starts, ends):
            label = "+".join(f"{action.kind}{action.microbatch}" for action in slot)
            if with_stages:
                label += "\n" + "+".join(f"s{action.stage}" for action in slot)
            row.append(Bar(start, end, label, COMPUTE if slot[1:] else ACTION_COLORS[slot[0].kind]))
        rows.append(row)
    return by_rank(rows)


def _text(x: float, y: float, text: str, anchor: str = "middle", size: int = 11) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} font-size="{size}">{escape(text)}</text>'


def _svg(lanes: Lanes, axis: str) -> str:
    end = max(bar.end for bars in lanes.values() for bar in bars)
    scale, bottom = (_WIDTH - _LEFT - 12) / end, _ROW * len(lanes) + 6
    parts = [f'<rect width="{_WIDTH}" height="{bottom + _AXIS}" fill="white"/>']
    step = next(step for step in (1, 2, 5, 10, 20, 50, 100) if end <= _MAX_TICKS * step)
    for time in range(0, int(end) + 1, step):
        x = _LEFT + scale * time
        parts.append(f'<path d="M{x:.1f} 4V{bottom + 3}" stroke="{IDLE}"/>')
        parts.append(_text(x, bottom + 15, str(time)))
    parts.append(_text((_LEFT + _WIDTH) / 2, bottom + 32, axis))
    for row, (name, bars) in enumerate(lanes.items()):
        top = 6 + _ROW * row
        parts.append(_text(_LEFT - 6, top + 19, name, "end"))
        for bar in bars:
            x, width = _LEFT + scale * bar.start, scale * (bar.end - bar.start)
            parts.append(
                f'<rect x="{x:.1f}" y="{top}" width="{width:.1f}" height="{_ROW - 4}" '
                f'fill="{tint(bar.color, 0.45)}" stroke="{INK}" stroke-width="0.6"/>'
            )
            lines = bar.label.split("\n")
            for number, line in enumerate(lines):
                y = top + 25 - 6 * len(lines) + 12 * number
                parts.append(_text(x + width / 2, y, line, size=9 if width < _NARROW else 11))
    size = f'width="{_WIDTH}" height="{bottom + _AXIS}" viewBox="0 0 {_WIDTH} {bottom + _AXIS}"'
    font = f'font-family="Arial,Helvetica,sans-serif" fill="{INK}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(parts)}</svg>'


def figure(lanes: Lanes, axis: str = "time, in ms") -> str:
    def in_words(bar: Bar) -> str:
        return f"{' '.join(bar.label.split())} from {bar.start:g} to {bar.end:g}"

    alt = " ".join(
        f"Lane {name}: {', '.join(map(in_words, bars))}." for name, bars in lanes.items()
    )
    data = base64.b64encode(_svg(lanes, axis).encode()).decode()
    return f"![A simulated timeline. {alt}](data:image/svg+xml;base64,{data})"


def reading(
    rng: random.Random,
    question: str,
    options: Mapping[str, tuple[Lanes, str]],
    axis: str = "time, in ms",
) -> MultipleChoice | None:
    """Ask which option a timeline shows. Each option has a timeline, and how to recognize it."""
    if len({repr(lanes) for lanes, _ in options.values()}) < len(options):
        return None
    right = rng.choice(list(options))
    advice_by_option = {option: advice for option, (_, advice) in options.items()}
    with_figure = f"{question}\n\n{figure(options[right][0], axis)}"
    return choice(rng, with_figure, options=advice_by_option, right=right)
