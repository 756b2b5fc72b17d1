"""Timelines of simulated schedules, and the explorer that compares two of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.transforms import Affine2D

from shardlab.schedule import GENERATORS, Costs, Deadlock, Schedule, Simulation, generate, simulate
from shardlab.schedule.actions import Action, format_slot
from shardlab.schedule.generators import CHUNKED
from shardlab.show.style import ACTION_COLORS, ERROR, IDLE, INK, Picture, drawing, tint

if TYPE_CHECKING:
    import ipywidgets

WIDTH = 9.0  # inches
_AXES_FRACTION = 0.85  # of that width
# The size of the text in a box, in points.
_LARGEST, _COMFORTABLE = 9.0, 8.0
_HALF_ROW = 7.5  # for a box with two lines
_SMALL = 6.5  # below this, `side_by_side` adds a close-up
_SMALLEST = 5.0  # below this, the text is left out
_DIGIT_WIDTH = 0.636  # as a fraction of the text's size
_LABELS = {"p": "ranks p", "m": "microbatches m", "v": "chunks v", "close_up": "close-up at"}
_CLOSE_UP = "close-up from time"
_KINDS = {"F": "F forward", "B": "B backward", "I": "I input gradient", "W": "W weight gradient"}
_PAIRED = [name for name in GENERATORS if "overlap" in name or "dualpipe" in name]


class _Panel(NamedTuple):
    name: str
    result: Simulation
    scale: float = 1  # the size of one chunk's activations, relative to 1/p of the model
    close_up: tuple[float, float] | None = None  # an interval to draw again, magnified


def timeline(schedule: Schedule, costs: Costs | None = None, title: str | None = None) -> Picture:
    """Draw the simulated step. A schedule that deadlocks is drawn up to the deadlock."""
    try:
        return compare({title or schedule.name: simulate(schedule, costs)})
    except Deadlock as deadlock:
        return _deadlock_picture(deadlock)


def compare(results: Mapping[str, Simulation] | Sequence[Simulation]) -> Picture:
    """Draw several simulations on one time axis, with each rank's peak microbatches in flight."""
    if isinstance(results, Mapping):
        return _stack([_Panel(name, result) for name, result in results.items()])
    return _stack([_Panel(result.schedule.name, result) for result in results])


def side_by_side(
    first: str = "gpipe",
    second: str = "1f1b",
    p: int = 4,
    m: int = 8,
    v: int = 2,
    F: float = 1,
    I: float = 1,
    W: float = 1,
    latency: float = 0,
    overlap: float = 0,
    close_up: float = 0,
) -> Picture:
    """Compare two generators on one model. Costs and memory are in units of 1/p of the model.

    `overlap` is the fraction of a pair's F that overlaps with its B. If the boxes are too narrow
    for their numbers, a close-up is added. `close_up` moves it from the start (0) to the end (1).
    """
    rank_costs = Costs(F=F, I=I, W=W, FB=(1 - overlap) * F + I + W, p2p=latency)
    panels = []
    for name in first, second:
        schedule = generate(name, p, m, v if name in CHUNKED else None)
        scale = p / schedule.stages
        panels.append(_Panel(name, simulate(schedule, rank_costs.scaled(scale)), scale))
    horizon = max(panel.result.makespan for panel in panels)
    panels = [one._replace(close_up=_close_up(one.result, horizon, close_up)) for one in panels]
    return _stack(panels)


def schedule_explorer(*names: str, p: int = 4, m: int = 8) -> ipywidgets.VBox:
    """Explore `side_by_side` with sliders. The menus offer `names`, or all the generators."""
    from shardlab.show.widgets import explorer  # commands draw timelines without ipywidgets

    choices = list(names or dict.fromkeys(["1f1b", "zb1p", *GENERATORS]))
    controls: dict[str, object] = {"first": choices, "second": choices[1:] + choices[:1]}
    controls |= {"p": (p, 1, 8), "m": (m, 1, 32)}
    if set(choices) & set(CHUNKED):
        controls["v"] = (2, 1, 4)
    controls |= dict.fromkeys("FIW", (1.0, 0.25, 4.0, 0.25))
    controls["latency"] = (0.0, 0.0, 2.0, 0.05)
    if set(choices) & set(_PAIRED):
        controls["overlap"] = (0.0, 0.0, 1.0, 0.1)
    box = explorer(side_by_side, **controls, close_up=(0.0, 0.0, 1.0, 0.005))
    for name in _LABELS.keys() & box.controls.keys():
        box.controls[name].description = _LABELS[name]
    menus = box.controls["first"], box.controls["second"]

    def disable_unused(_change: object = None) -> None:
        for name, users in ("v", CHUNKED), ("overlap", _PAIRED):
            if name in box.controls:
                box.controls[name].disabled = not any(menu.value in users for menu in menus)
        box.controls["close_up"].disabled = _CLOSE_UP not in box.view.value

    for widget in *menus, box.view:
        widget.observe(disable_unused, names="value")
    disable_unused()
    return box


def draw_rows(
    axes: Axes,
    result: Simulation,
    horizon: float,
    until: float | None = None,
    paint: Callable[[Action], str] | None = None,
    *,
    since: float = 0,
    letters: bool = False,
    numbers: bool = True,
) -> None:
    """A box for each action before `until`, colored by `paint`, or else by kind and chunk.

    The axes run from `since` to `horizon`. A box holds its microbatch's number where that is
    legible, and with `letters` its kind too.
    """
    schedule, horizon = result.schedule, horizon or 1
    figure = axes.figure
    across = 72 * figure.bbox.width / figure.dpi * axes.get_position().width
    points = across / (horizon - since)  # in a unit of time
    digits = len(str(schedule.microbatches - 1))  # of the longest, so equal boxes look alike
    one_line = _text_size(min(_durations(result), default=0) * points, digits + 1) >= _COMFORTABLE
    stop = horizon if until is None else min(until, horizon)
    boxes, colors, edges, labels, centers = [], [], [], [], []
    for rank, stages in enumerate(schedule.placement):
        shades = {stage: 0.4 + 0.45 * i / max(1, len(stages) - 1) for i, stage in enumerate(stages)}
        for slot, start, end in zip(schedule.rows[rank], result.starts[rank], result.ends[rank]):
            if start > horizon or (until is not None and start >= until):
                break
            if end < since:
                continue
            start, end, height = max(start, since), min(end, stop), 0.86 / len(slot)
            width = (end - start) * points
            for half, action in enumerate(slot):
                stage, kind, microbatch = action
                top = rank - 0.43 + half * height
                boxes.append([(start, top), (end, top), (end, top + height), (start, top + height)])
                colors.append(paint(action) if paint else _shade(kind, shades[stage]))
                edges.append(0.6 if width >= 3 else 0)  # a white edge would hide a thin box
                size = _text_size(width, digits + (letters and one_line))
                if numbers and size >= _SMALLEST:
                    label = f"{kind}{microbatch}" if letters and one_line else str(microbatch)
                    if letters and not one_line and len(slot) == 1 and width >= _HALF_ROW:
                        label = f"{kind}\n{microbatch}"
                    if "\n" in label or len(slot) == 2:
                        size = min(size, _HALF_ROW)
                    labels.append(_glyphs(label, round(2 * size) / 2))
                    centers.append(((start + end) / 2, top + height / 2))
    corners: Any = np.array(boxes).reshape(-1, 4, 2)  # one array takes matplotlib's fast path
    look: Any = {"lw": edges} if any(edges) else {"lw": 0, "snap": False}
    axes.add_collection(PolyCollection(corners, fc=colors, ec="w", **look))
    if labels:  # as one collection: a Text for each box would take seconds
        text = PathCollection(labels, offsets=centers, offset_transform=axes.transData, fc=INK)
        text.set(transform=Affine2D().scale(1 / 72) + figure.dpi_scale_trans, linewidth=0)
        axes.add_collection(text, autolim=False)
    axes.set(xlim=(since, horizon), ylim=(schedule.ranks - 0.5, -0.5), facecolor=IDLE, yticks=[])
    axes.spines["left"].set_visible(False)
    for rank in _labelled(schedule.ranks):
        axes.text(-0.008, rank, f"rank {rank}", ha="right", va="center", size=9,
                  transform=axes.get_yaxis_transform())  # fmt: skip


def _labelled(ranks: int) -> range:
    """The ranks that get a label: at most 16, evenly spaced."""
    return range(0, ranks, math.ceil(ranks / 16))


def _durations(result: Simulation) -> set[float]:
    """How long the actions take, leaving out those that are free."""
    rows = map(zip, result.starts, result.ends)
    return {end - start for row in rows for start, end in row if end > start}


def _text_size(width: float, characters: int) -> float:
    """The largest text that fits a box of this width, both in points."""
    return min(_LARGEST, (width - 1) / (_DIGIT_WIDTH * characters))


def _close_up(result: Simulation, horizon: float, position: float) -> tuple[float, float] | None:
    """Return an interval that is short enough to be legible, or None if the full step is."""
    durations, across = _durations(result), 72 * WIDTH * _AXES_FRACTION
    digits = len(str(result.schedule.microbatches - 1))
    if not durations or _text_size(min(durations) * across / horizon, digits) >= _SMALL:
        return None
    box = 1.5 + _DIGIT_WIDTH * _COMFORTABLE * digits  # points, for the shortest action
    # Where the costs are very unequal, showing several long actions comes before numbering all.
    length = min(result.makespan, max(min(durations) * across / box, 8 * max(durations)))
    if length >= horizon:
        return None
    start = position * (result.makespan - length)
    return start, start + length


def _stack(panels: Sequence[_Panel]) -> Picture:
    heights = []
    for panel in panels:
        ranks = panel.result.schedule.ranks
        heights += [0.16 * ranks, 0.3 * ranks] if panel.close_up else [0.3 * ranks]
    heights = [min(4.8, height) for height in heights]
    gap = 0.6 if len(heights) > len(panels) else 0.42  # close-ups have their own time axes
    horizon, alts = max(panel.result.makespan for panel in panels), []
    schedules = [panel.result.schedule for panel in panels]
    letters = "I" in _kinds(schedules)  # F, I and W may be equally wide
    with drawing(WIDTH, sum(heights) + gap * (len(heights) - 1) + 0.92) as figure:
        stacked = iter(_add_axes(figure, heights, gap))
        for panel in panels:
            name, result, scale, close_up = panel
            axes = next(stacked)
            if close_up:
                draw_rows(axes, result, horizon, paint=_by_kind, numbers=False)
            else:
                draw_rows(axes, result, horizon, letters=letters)
            peaks = [peak * scale for peak in result.peak_in_flight]
            summary = f"{name}: makespan {result.makespan:.4g}, bubble {result.bubble:.3f}"
            axes.set_title(summary, parse_math=False, y=1)
            alts.append(f"{summary}, at most {max(peaks):.3g} in flight")
            side: Any = {"transform": axes.get_yaxis_transform(), "size": 9, "va": "center"}
            for rank in _labelled(len(peaks)):
                axes.text(1.04, rank, f"{peaks[rank]:.3g}", ha="center", **side)
            axes.text(1.04, 1.02, "in flight", ha="center", size=9, transform=axes.transAxes)
            if close_up:
                start, end = close_up
                axes.axvspan(start, end, fill=False, ec=INK, lw=1.5, clip_on=False)
                detail, title = next(stacked), f"{_CLOSE_UP} {start:.4g} to {end:.4g}"
                draw_rows(detail, result, end, since=start, letters=letters)
                detail.set_title(f"{title}, framed above", size=9, y=1)
                alts[-1] += f", with a {title}"
            elif panel is not panels[-1] and len(heights) == len(panels):
                axes.set_xticks([])
        chunks = any(len(stages) > 1 for schedule in schedules for stages in schedule.placement)
        _footer(figure, schedules, chunks)
    return Picture(figure, "Simulated timeline, a row for each rank. " + "; ".join(alts))


def _deadlock_picture(deadlock: Deadlock) -> Picture:
    result = deadlock.so_far
    done, height = max(result.makespan, 1), min(4.8, 0.45 * result.schedule.ranks)
    with drawing(WIDTH, height + 0.92) as figure:
        (axes,) = _add_axes(figure, [height])
        draw_rows(axes, result, 2.2 * done)
        axes.set_title(f"{result.schedule.name}: deadlock", parse_math=False)
        for rank, slot, needs, holder in deadlock.cycle:
            blocked = format_slot(slot).removesuffix("OVERLAP_F_B")
            text = f"{blocked} needs {needs} from rank {holder}"
            axes.text(1.35 * done, rank, text, va="center", color=ERROR)
            arrow = {"arrowstyle": "-|>", "color": ERROR, "connectionstyle": "arc3,rad=0.5"}
            ends = (1.18 * done, holder + 0.3 * (holder == rank)), (1.18 * done, rank)
            axes.annotate("", *ends, arrowprops=arrow)
        _footer(figure, [result.schedule], chunks=False)
    return Picture(figure, f"Timeline up to a {deadlock}")


def _add_axes(figure: Figure, heights: list[float], gap: float = 0.42) -> list[Axes]:
    """Add axes of these heights in inches. A layout engine would draw everything twice."""
    figure.set_layout_engine(None)
    total, stacked = figure.get_figheight(), []
    top = total + gap - 0.34
    for height in heights:
        top -= gap + height
        stacked.append(figure.add_axes((0.075, top / total, _AXES_FRACTION, height / total)))
    return stacked


def _kinds(schedules: Sequence[Schedule]) -> set[str]:
    return {a.kind for each in schedules for r in range(each.ranks) for a in each.actions(r)}


def _footer(figure: Figure, schedules: Sequence[Schedule], chunks: bool) -> None:
    kinds = _kinds(schedules)
    handles = [Patch(fc=_shade(k, 0.4), label=label) for k, label in _KINDS.items() if k in kinds]
    figure.legend(handles=handles, loc="lower left", ncols=4, fontsize=8, borderaxespad=0.2,
                  handlelength=1, columnspacing=1)  # fmt: skip
    shading = "darker is a later chunk; " if chunks else ""
    note = f"numbers are microbatches; {shading}simulated time →"
    figure.text(0.99, 0.09 / figure.get_figheight(), note, ha="right", size=8)


def _by_kind(action: Action) -> str:
    """Full color, for boxes that are too thin for a tint to show."""
    return ACTION_COLORS[action.kind]


@cache
def _shade(kind: str, strength: float) -> str:
    return tint(ACTION_COLORS[kind], strength * (0.8 if kind == "F" else 1))  # blue is darkest


@cache
def _glyphs(text: str, size: float) -> Path:
    """The outline of one or two lines of `text` in points, centered on the origin."""
    lines, paths = text.split("\n"), []
    for number, line in enumerate(lines):
        path = TextPath((0, 0), line, size=size)
        corners = np.asarray(path.vertices)
        drawn = corners[np.asarray(path.codes) != Path.CLOSEPOLY, 0]
        lower = size * (0.365 + number - (len(lines) - 1) / 2)
        paths.append(Path(corners - ((drawn.min() + drawn.max()) / 2, lower), path.codes))
    return Path.make_compound_path(*paths)
