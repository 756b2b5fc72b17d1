"""What the Newton–Schulz iteration does to a singular value."""

import ipywidgets
import numpy as np

from shardlab.show.style import GUIDE, PALETTE, Picture, drawing, tint
from shardlab.show.widgets import explorer, steps

_NEAR_ONE = 0.68  # once a value has been near 1, it never falls below this


def newton_schulz_map(rounds: int = 5) -> Picture:
    before = after = np.geomspace(1e-5, 1, 4000)
    with drawing(8, 3) as figure:
        axes = figure.subplots()
        for _ in range(rounds):
            axes.plot(before, after, color=tint(PALETTE[0], 0.25), linewidth=0.8)
            after = 3.4445 * after - 4.7750 * after**3 + 2.0315 * after**5
        axes.plot(before, after, color=PALETTE[0])
        axes.axhline(1, color=GUIDE, linestyle=":")
        axes.set(xscale="log", xlim=(1e-5, 1), ylim=(0, 1.3), ylabel="the value afterward")
        axes.set_xlabel("a singular value, after the matrix is divided by its norm")
        axes.set_title(f"After iteration {rounds} (the pale lines are the earlier iterations)")
    least = before[np.argmax(after > _NEAR_ONE)]
    alt = f"After iteration {rounds}, singular values from {least:.1g} up are near 1."
    return Picture(figure, alt)


def newton_schulz_explorer() -> ipywidgets.VBox:
    """Explore what each Newton–Schulz iteration does to a singular value."""
    return explorer(newton_schulz_map, rounds=steps("iterations", range(1, 10), 5))
