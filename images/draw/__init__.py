"""The scripts that draw `images/`, one per lesson, and helpers that save a PNG or a GIF."""

import io
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

IMAGES = Path(__file__).parent.parent


def _render(figure: Figure) -> Image.Image:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    # A palette keeps the files small: they are embedded in every learner's notebook.
    return Image.open(buffer).convert("RGB").quantize(128, method=Image.Quantize.FASTOCTREE)


def save(figure: Figure, name: str) -> None:
    _render(figure).save(IMAGES / f"{name}.png", optimize=True)


def animate(frames: Iterable[Figure], name: str, seconds: float = 1.0) -> None:
    """Save a looping GIF that shows each frame for `seconds`, and the last frame for longer.

    The file starts with the last frame, so a viewer that cannot play it shows the finished picture.
    """
    *rest, last = (_render(frame) for frame in frames)
    durations = [3000] + [1000 * seconds] * len(rest)
    last.save(IMAGES / f"{name}.gif", save_all=True, append_images=rest, duration=durations, loop=0)
