"""What an all-reduce costs, by the latency and bandwidth model of lesson 01."""

import math

import ipywidgets
import numpy

from shardlab.show.style import GUIDE, Picture, drawing
from shardlab.show.widgets import explorer, powers_of_two, steps


def all_reduce_plot(ranks: int, latency_us: float, gb_per_second: float) -> Picture:
    """Plot the predicted time against size, for a ring and for a tree that sends full tensors."""
    latency, bandwidth = latency_us * 1e-6, gb_per_second * 1e9
    depth = math.ceil(math.log2(ranks))
    size = numpy.logspace(2, 10, 200)
    ring = 2 * (ranks - 1) * (latency + size / ranks / bandwidth)
    tree = 2 * depth * (latency + size / bandwidth)
    verdict = "the ring is never slower"
    with drawing(8, 3.2) as figure:
        axes = figure.subplots()
        axes.loglog(size, 1e3 * ring, label=f"ring: {2 * (ranks - 1)} rounds")
        axes.loglog(size, 1e3 * tree, "--", label=f"tree: {2 * depth} rounds")
        if ranks - 1 > depth:
            crossing = latency * bandwidth * (ranks - 1 - depth) / (depth - (ranks - 1) / ranks)
            axes.axvline(crossing, color=GUIDE, linewidth=0.8)
            verdict = f"the ring is faster above {crossing / 1e6:,.2f} MB"
        axes.set(xlabel="size of the tensor (bytes)", ylabel="predicted time (ms)")
        axes.set(xlim=(size[0], size[-1]), ylim=(1e-3, 1e5))
        axes.set_title(f"All-reduce on {ranks} ranks: {verdict}")
        axes.legend(loc="upper left")
    return Picture(figure, f"Predicted all-reduce time against size on {ranks} ranks: {verdict}")


def all_reduce_explorer() -> ipywidgets.VBox:
    """Explore the time of a ring all-reduce against that of a tree all-reduce."""
    return explorer(
        all_reduce_plot,
        ranks=powers_of_two("ranks", 64, 2, 4096),
        latency_us=steps("latency, µs", [1, 2, 5, 10, 20, 50, 100, 200], 5),
        gb_per_second=steps("GB/s", [1, 3, 12.5, 25, 50, 150, 450], 50),
    )
