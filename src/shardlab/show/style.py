"""The style of every figure: one color for each meaning, on a white background in any theme."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from cycler import cycler
from jinja2 import Environment
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure

# Each color has one meaning in every figure.
FORWARD = ACTIVATIONS = "#0072B2"  # blue: the forward pass, and the tensors that it makes
BACKWARD = GRADIENTS = "#E69F00"  # orange: the backward pass, and gradients
INPUT_GRADIENT = "#CC79A7"  # pink: the first half of a split backward pass
WEIGHT_GRADIENT = "#A6761D"  # brown: its second half
COMPUTE = "#56B4E9"  # light blue: work that is not marked as forward or backward
COMMUNICATION = "#7B52AB"  # purple
WEIGHTS = "#2CA02C"  # green: weights
OPTIMIZER = "#B8D12E"  # lime: the optimizer's state, and its step
HOST = "#F0E442"  # yellow: the CPU that drives a GPU
ERROR = "#E41A1C"  # red: a hang, a failure, a wrong value or a limit that is exceeded
IDLE = "#E6E6E6"  # grey: waiting. Nothing else is filled with grey
INK = "#222222"  # text and outlines
NEUTRAL = "#FFFFFF"  # a box with none of these meanings, such as a tensor that every rank has
GUIDE = "#555555"  # dark grey: reference lines and secondary text; never a fill
# For telling apart ranks, or other things that a legend names: Paul Tol's muted scheme.
PALETTE = ("#44AA99", "#882255", "#999933", "#332288", "#DDCC77", "#CC6677", "#117733", "#AA4499")

ACTION_COLORS = {"F": FORWARD, "B": BACKWARD, "I": INPUT_GRADIENT, "W": WEIGHT_GRADIENT}
PASS_COLORS = {"forward": FORWARD, "backward": BACKWARD, "optimizer": OPTIMIZER}  # by a span's name

_STYLE: Any = {
    "figure.dpi": 110,
    "figure.facecolor": "white",
    "axes.facecolor": "white",
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "font.size": 10,
    "legend.frameon": False,
    "text.color": INK,
}

html_template = Environment(autoescape=True, trim_blocks=True).from_string
_IMAGE = html_template(
    '<img src="data:image/png;base64,{{ png }}" alt="{{ alt }}" style="max-width:100%">'
)


def rank_color(rank: int) -> str:
    return PALETTE[rank % len(PALETTE)]


def tint(color: str, strength: float = 0.35) -> str:
    """`color` mixed with white, as a background for dark text."""
    red, green, blue = (1 - strength * (1 - part) for part in to_rgb(color))
    return to_hex((red, green, blue))


@dataclass(frozen=True)
class Picture:
    """A matplotlib figure with its alt text. It is shown if it is the last value of a cell."""

    figure: Figure
    alt: str

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format="png", metadata={"Software": None})
        return buffer.getvalue()

    def save(self, path: str | Path) -> None:
        self.figure.savefig(path)

    def _repr_html_(self) -> str:
        return _IMAGE.render(png=base64.b64encode(self.png()).decode(), alt=self.alt)

    def __repr__(self) -> str:
        return f"<Picture: {self.alt}>"


@contextmanager
def drawing(width: float = 8, height: float = 3) -> Iterator[Figure]:
    """Yield a figure in the course's style, with this size in inches. It does not use pyplot."""
    with matplotlib.rc_context(_STYLE):
        yield Figure(figsize=(width, height), layout="constrained")
