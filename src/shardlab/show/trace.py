"""Pictures of a run, real or emulated."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from shardlab.errors import InputError
from shardlab.formatting import two_digits
from shardlab.show import emulated, style
from shardlab.show.spans import innermost, span_color
from shardlab.show.style import Picture, drawing
from shardlab.trace import Call, Span, Trace

MAX_DRAWN = 600  # calls or spans of one rank


def _is_stuck(call: Call) -> bool:
    return call.waited is not None and call.end is None


@dataclass(frozen=True)
class _Lanes:
    """Axes with a lane for each rank, `length` milliseconds long from the time `first`."""

    axes: Axes
    ranks: int
    first: float
    length: float

    def ms(self, time: float | None) -> float:
        """Convert a time to milliseconds on the axis. None, for "never", is the right edge."""
        return self.length if time is None else 1e3 * (time - self.first)

    def bar(self, rank: int, start: float, end: float | None, label: str, **look: Any) -> None:
        left, right = self.ms(start), self.ms(end)
        self.axes.barh(rank, right - left, left=left, **look)
        if (right - left) / self.length > 0.0095 * len(label):  # it fits
            middle = (left + right) / 2
            self.axes.text(middle, rank, label, ha="center", va="center", size=8, zorder=5)

    def span(self, rank: int, span: Span, color: str, calls: list[Call]) -> None:
        waits_inside = any(span.start < (call.waited or 0) < span.end for call in calls)
        look = {"height": 0.56, "color": style.tint(color, 0.5), "edgecolor": "white"}
        self.bar(rank, span.start, span.end, "" if waits_inside else span.name, **look)

    def wait(self, call: Call) -> None:
        if call.waited is None:
            return
        label, color = call.kind, style.IDLE
        if _is_stuck(call):
            color = style.tint(style.ERROR, 0.6)
            if call.is_message:
                peer = "any rank" if call.peer is None else call.peer
                label = f"send to {peer}" if call.kind == "send" else f"recv from {peer}"
        look = {"height": 0.34, "color": color, "edgecolor": style.GUIDE, "linewidth": 0.4}
        self.bar(call.rank, call.waited, call.end, label, **look)

    def communication(self, call: Call) -> None:
        """A line under a collective, or an arrow for a message: red if it was never answered."""
        axes, start, partner = self.axes, self.ms(call.start), call.partner
        if not call.is_message:
            end, y = self.ms(call.end), call.rank + 0.36
            axes.plot([start, end], [y, y], "|-", color=style.COMMUNICATION, lw=1, ms=4)
        elif _is_stuck(call) and partner is None and call.peer is not None:
            x = self.length * (0.8 + 0.18 * call.rank / self.ranks)
            _arrow(axes, (x, call.rank), (x, call.peer), style.ERROR)
        elif call.kind == "send" and partner and partner.end:
            # The receiver knows only that the data was there when its wait ended.
            arrived = self.ms(max(call.start, partner.end))
            _arrow(axes, (start, call.rank), (arrived, partner.rank), style.COMMUNICATION)


def timeline(trace: Trace | None, title: str = "") -> Picture:
    """Draw a lane for each rank: what it computed, when it waited, and an arrow for each message.

    For `RankError.trace`, a wait that never ended is red. An emulated trace has a lane for each
    role, and shows when its links were busy instead of arrows.
    """
    if trace and trace.emulated:
        return emulated.timeline(trace, title)
    if trace is None or not any(trace.calls + trace.spans):
        raise InputError("This trace is empty: no rank communicated, or the referee was off.")
    ranks = len(trace.calls)
    spans = [innermost(row) for row in trace.spans]
    is_truncated = max(*map(len, trace.calls), *map(len, spans)) > MAX_DRAWN
    calls, spans = [row[:MAX_DRAWN] for row in trace.calls], [row[:MAX_DRAWN] for row in spans]
    everything: list[Call | Span] = [*chain(*calls), *chain(*spans)]
    first = min(item.start for item in everything)
    last = max(item.end or getattr(item, "waited", None) or item.start for item in everything)
    stuck = {call.rank for call in chain(*calls) if _is_stuck(call)}
    length = 1e3 * (last - first) * (1.6 if stuck else 1) or 1.0  # with room for endless waits

    seen: list[str] = []
    with drawing(9, 1.3 + min(0.5 * ranks, 8)) as figure:
        axes = figure.subplots()
        lanes = _Lanes(axes, ranks, first, length)
        for rank, row in enumerate(spans):
            for span in row:
                lanes.span(rank, span, span_color(span.name, seen)[1], calls[rank])
        for call in chain(*calls):
            lanes.wait(call)
            lanes.communication(call)
        axes.set_yticks(range(ranks), [f"rank {rank}" for rank in range(ranks)])
        axes.set(xlim=(-0.01 * length, 1.01 * length), ylim=(ranks - 0.4, -0.5))
        note = f"; only each rank's first {MAX_DRAWN} calls and spans are drawn"
        axes.set(xlabel=f"measured time (ms){note if is_truncated else ''}", title=title)
        handles: list[Any] = [Patch(facecolor=style.IDLE, edgecolor=style.GUIDE, label="waiting")]
        if stuck:
            handles.append(Patch(color=style.tint(style.ERROR, 0.6), label="waiting forever"))
        if any(not call.is_message for call in chain(*calls)):
            label = "collective in flight"
            handles += axes.plot([], [], "|-", color=style.COMMUNICATION, lw=1, label=label)
        figure.legend(handles=handles, loc="outside upper right", ncols=3, fontsize=9)
    who = "1 rank waits" if len(stuck) == 1 else f"{len(stuck)} ranks wait"
    ending = f"; {who} forever" if stuck else ""
    sent = sum(trace.messages_sent)
    return Picture(figure, f"Timeline of {ranks} ranks that send {sent} messages{ending}")


def _arrow(axes: Axes, tail: tuple[float, int], head: tuple[float, int], color: str) -> None:
    inset = 0.17 if head[1] > tail[1] else -0.17
    look = {"arrowstyle": "-|>", "color": color, "lw": 0.8, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", (head[0], head[1] - inset), (tail[0], tail[1] + inset), arrowprops=look)


def first_sample(trace: Trace) -> float:
    """When any rank's memory first changed, which is where a plot of it starts."""
    if not any(trace.memory):
        raise InputError("This trace has no memory: no tensor was made, or the referee was off.")
    return min(points[0][0] for points in trace.memory if points)


def memory_unit(peak: float) -> tuple[float, str]:
    return (1e9, "GB") if peak >= 1e9 else (1e6, "MB") if peak >= 1e6 else (1e3, "kB")


def format_amount(trace: Trace, number: float) -> str:
    """Format a number. An emulated number gets only two digits, because it is a prediction."""
    return two_digits(number) if trace.emulated else f"{number:,.1f}"


def memory_plot(trace: Trace, title: str = "") -> Picture:
    """Plot the bytes of each rank's live tensors over time."""
    first = first_sample(trace)
    unit, name = memory_unit(max(trace.peak_memory))
    xlabel, what = "measured time (ms)", "Live tensor memory"
    if trace.emulated:
        xlabel = f"emulated time (ms) on {trace.emulated.cluster}"
        what = "Emulated live tensor memory"
    with drawing(8, 3) as figure:
        axes = figure.subplots()
        for number, rank in enumerate(trace.roles):
            points, color = trace.memory[rank], style.rank_color(number)
            times, live = [1e3 * (t - first) for t, _ in points], [n / unit for _, n in points]
            peak = format_amount(trace, trace.peak_memory[rank] / unit)
            label = f"rank {rank}, peak {peak} {name}"
            axes.step(times, live, where="post", color=color, lw=1.2, label=label)
        axes.set(xlabel=xlabel, ylabel=f"live tensors ({name})", ylim=(0, None), title=title)
        figure.legend(loc="outside right upper", fontsize=9)
    highest = format_amount(trace, max(trace.peak_memory) / unit)
    return Picture(figure, f"{what} of each rank over time; the highest peak is {highest} {name}")
