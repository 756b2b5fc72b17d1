"""Floating-point formats: their bits, their range, and what they do to a number."""

import math

import ipywidgets
import torch
from matplotlib.axes import Axes

from shardlab.parallel.formats import FORMATS, Format, round_to
from shardlab.show import style
from shardlab.show.style import Picture, drawing
from shardlab.show.widgets import explorer

FIELDS = dict(zip(["sign", "exponent", "mantissa"], style.PALETTE[1:]))


def draw_bits(axes: Axes, y: float, spec: Format) -> None:
    left = 0
    for color, bits in zip(FIELDS.values(), (1, spec.exponent, spec.mantissa)):
        cells = [(left + bit, 1) for bit in range(bits)]
        axes.broken_barh(cells, (y - 0.35, 0.7), fc=style.tint(color, 0.7), ec="white")
        left += bits


def format_plot(name: str = "FP16", power_of_ten: float = -5.0) -> Picture:
    """Plot the relative rounding error at every magnitude, and mark one example number."""
    spec, value = FORMATS[name], 10.0**power_of_ten
    rounded = round_to(torch.tensor(value, dtype=torch.float64), spec).item()
    sizes = torch.logspace(-10, 6, 4000, dtype=torch.float64)
    errors = (round_to(sizes, spec) / sizes - 1).abs()
    outcome = f"{value:.6g} becomes {rounded:.6g}"
    with drawing(8, 3.2) as figure:
        bits, axes = figure.subplots(2, 1, height_ratios=[1, 8])
        draw_bits(bits, 0, spec)
        title = f"{name}: 1 sign, {spec.exponent} exponent and {spec.mantissa} mantissa bits"
        bits.set(xlim=(0, 32), title=title)
        bits.axis("off")
        regions = {
            "rounds to zero": (1e-10, spec.smallest / 2, style.PALETTE[3]),
            "subnormal": (spec.smallest / 2, spec.smallest_normal, style.PALETTE[2]),
            "too large": (spec.largest, 1e6, style.ERROR),
        }
        for label, (low, high, color) in regions.items():
            if high > 1e-10 and low < 1e6:
                axes.axvspan(max(low, 1e-10), high, color=style.tint(color, 0.3), label=label)
        axes.loglog(sizes, errors, ".", color=style.PALETTE[0], markersize=1)
        error = abs(rounded / value - 1) if math.isfinite(rounded) else 1
        axes.plot(value, max(error, 1e-9), "o", color=style.INK, label=outcome, clip_on=False)
        axes.set(xlim=(1e-10, 1e6), xlabel="size of the number")
        axes.set(ylim=(1e-9, 3), ylabel="relative error")
        figure.legend(loc="outside lower center", ncols=4, fontsize=9)
    return Picture(figure, f"The error of rounding to {name} at each size; {outcome}.")


def format_explorer() -> ipywidgets.VBox:
    """Explore the rounding error of each floating-point format."""
    names = sorted((name for name in FORMATS if name != "FP64"), key=lambda name: name != "FP16")
    return explorer(format_plot, name=names, power_of_ten=(-5.0, -10, 6, 0.1))
