"""A simulation of how the number of buckets affects the exposed part of DDP's all-reduce."""

import ipywidgets
from matplotlib.axes import Axes

from shardlab.show import style
from shardlab.show.style import Picture, drawing
from shardlab.show.widgets import explorer

BACKWARD_MS = 100


def all_reduce_times(
    buckets: int, transfer_ms: float, latency_ms: float
) -> list[tuple[float, float]]:
    """Return each all-reduce's start and end. Buckets fill evenly, and are sent one at a time."""
    times, link_free = [], 0.0
    for number in range(1, buckets + 1):
        start = max(link_free, BACKWARD_MS * number / buckets)
        link_free = start + latency_ms + transfer_ms / buckets
        times.append((start, link_free))
    return times


def draw_buckets(axes: Axes, buckets: int, transfer_ms: float, latency_ms: float) -> float:
    times = all_reduce_times(buckets, transfer_ms, latency_ms)
    end, gap = times[-1][1], 0.6 if buckets < 64 else 0
    filling = [(BACKWARD_MS * i / buckets, BACKWARD_MS / buckets) for i in range(buckets)]
    axes.broken_barh(filling, (0.6, 0.8), fc=style.BACKWARD, ec="white", lw=gap)
    sending = [(start, stop - start) for start, stop in times]
    axes.broken_barh(sending, (-0.4, 0.8), fc=style.COMMUNICATION, ec="white", lw=gap)
    axes.axvspan(BACKWARD_MS, end, color=style.IDLE, zorder=0)
    axes.set_yticks([1, 0], ["backward", "all-reduce"])
    axes.set_title(f"{buckets} bucket{'s' * (buckets > 1)}: {end - BACKWARD_MS:.1f} ms of waiting")
    return end


def bucket_plot(buckets: int = 8, transfer_ms: float = 60, latency_ms: float = 1.0) -> Picture:
    with drawing(9, 2.6) as figure:
        left, right = figure.subplots(1, 2, width_ratios=[2, 1])
        wait = draw_buckets(left, buckets, transfer_ms, latency_ms) - BACKWARD_MS
        left.set(xlabel="simulated time (ms)", xlim=(0, None))
        counts = range(1, 201)
        waits = [all_reduce_times(k, transfer_ms, latency_ms)[-1][1] - BACKWARD_MS for k in counts]
        right.plot(counts, waits, color=style.GUIDE)
        right.plot(buckets, wait, "o", color=style.COMMUNICATION)
        right.set(xlabel="buckets", ylabel="waiting (ms)", ylim=(0, None))
    return Picture(figure, f"With {buckets} buckets, {wait:.1f} ms of communication is exposed.")


def bucket_explorer() -> ipywidgets.VBox:
    """Explore the wait after the backward pass as a function of the number of buckets."""
    return explorer(
        bucket_plot, buckets=(8, 1, 200), transfer_ms=(60, 5, 200, 5), latency_ms=(1.0, 0, 3, 0.1)
    )
