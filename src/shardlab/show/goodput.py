"""Goodput as a function of the time between checkpoints, by formula."""

import ipywidgets
import numpy as np

from shardlab.show.style import Picture, drawing
from shardlab.show.widgets import explorer, powers_of_two, steps

GPU_HOURS = 50_000  # between interruptions of any cause: Llama 3 had 419 in 54 days on 16,384


def goodput_plot(gpus: int = 16384, save: int = 60, restart: int = 600) -> Picture:
    """`save` and `restart` are in seconds."""
    seconds, peaks = np.geomspace(10, 6 * 3600, 400), []
    with drawing(8, 3.1) as figure:
        axes = figure.subplots()
        for count, line in (gpus, "-"), (gpus // 8, "--"):
            between_failures = 3600 * GPU_HOURS / count
            elapsed = (between_failures + restart) * np.expm1((seconds + save) / between_failures)
            percent = 100 * seconds / elapsed
            best = seconds[percent.argmax()] / 60
            peaks.append(f"{count:,} GPUs: {percent.max():.0f}% at {best:.0f} min")
            (curve,) = axes.plot(seconds / 60, percent, line, label=peaks[-1])
            axes.plot(best, percent.max(), "o", color=curve.get_color())
        axes.set_xscale("log")
        axes.set_xticks(ticks := [1, 3, 10, 30, 100, 300], map(str, ticks))
        axes.set(xlabel="minutes of training between saves", ylabel="goodput (%)", ylim=(0, 102))
        axes.set_title(f"By formula, with a save of {save} s and a restart of {restart} s")
        figure.legend(loc="outside lower center", ncols=2)
    return Picture(figure, f"The best goodput is, for {', and for '.join(peaks)}.")


def goodput_explorer() -> ipywidgets.VBox:
    """Explore goodput as a function of the time between checkpoints."""
    return explorer(
        goodput_plot,
        gpus=powers_of_two("GPUs", 16384, 1024, 262144),
        save=steps("save, s", [2, 5, 15, 30, 60, 120, 300], 60),
        restart=steps("restart, s", [30, 60, 150, 300, 600, 1200], 600),
    )
