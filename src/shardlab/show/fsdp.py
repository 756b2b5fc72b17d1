"""When FSDP's communication overlaps with its compute, by formula."""

import ipywidgets
import numpy as np

from shardlab.show.style import GUIDE, Picture, drawing
from shardlab.show.widgets import explorer, powers_of_two, steps

_NVLINK = 400e9  # bytes per second inside a node


def overlap_plot(network: float = 50, tflops: int = 600, microbatches: int = 4) -> Picture:
    """`network` is in GB/s per node. All times are for one parameter of 2 bytes."""
    tokens, m = np.geomspace(128, 65536, 200), microbatches
    forward = 2 * tokens / (tflops * 1e12)
    across, inside = 2 / (network * 1e9), 2 / _NVLINK  # one all-gather or reduce-scatter
    first_and_last = np.maximum(forward, across) + np.maximum(2 * forward, across)
    seconds = {
        "FSDP": 3 * m * np.maximum(forward, across),
        "FSDP, keeping weights and gradients": first_and_last + 3 * (m - 1) * forward,
        "HSDP, with its all-reduce exposed": 3 * m * np.maximum(forward, inside) + 2 * across,
    }
    needed = 1e3 * tflops / network
    with drawing(8, 3.3) as figure:
        axes = figure.subplots()
        for (name, step), line in zip(seconds.items(), ("-", "--", "-.")):
            axes.plot(tokens, 100 * 3 * m * forward / step, line, label=name)
        axes.axvline(needed, color=GUIDE, linestyle=":", label=f"R/β = {needed:,.0f} tokens")
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks := 2 ** np.arange(7, 17), [f"{tick:,}" for tick in ticks])
        axes.set(xlim=(tokens[0], tokens[-1]), xlabel="tokens per microbatch on one rank")
        axes.set(ylim=(0, 104), ylabel="% of the step spent computing")
        axes.set_title(f"By formula, with m = {m} and a network of {network:g} GB/s per node")
        figure.legend(loc="outside lower center", ncols=2)
    return Picture(figure, f"FSDP overlaps fully above {needed:,.0f} tokens per microbatch.")


def hiding_explorer() -> ipywidgets.VBox:
    """Explore how much of a step is spent computing under FSDP and HSDP."""
    return explorer(
        overlap_plot,
        network=steps("network, GB/s", [12.5, 25, 50, 100, 200, 400], 50),
        tflops=(600, 100, 1500, 100),
        microbatches=powers_of_two("microbatches", 4, 1, 32),
    )
