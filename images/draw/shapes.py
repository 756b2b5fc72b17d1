"""Boxes, grids and arrows, for figures that show which rank holds which shard."""

from matplotlib.patches import Rectangle

from shardlab.show.style import INK, NEUTRAL, rank_color, tint

REPLICATED = NEUTRAL  # the color of a replicated tensor


def held_by(rank):
    return tint(rank_color(rank), 0.5)


def canvas(figure, width, height):
    """Bare axes with square units, in which y runs down."""
    axes = figure.subplots()
    axes.set(xlim=(0, width), ylim=(height, 0), aspect="equal")
    axes.axis("off")
    return axes


def write_text(axes, x, y, text, **style):
    axes.text(x, y, text, **{"ha": "center", "va": "center", **style})


def box(axes, x, y, width, height, color=REPLICATED, text="", **style):
    axes.add_patch(Rectangle((x, y), width, height, facecolor=color, edgecolor=INK, linewidth=0.6))
    write_text(axes, x + width / 2, y + height / 2, text, **style)


def grid(axes, x, y, values, color, name="", cell=1.0):
    """A matrix of small numbers. `color` is one color, or a function of row and column."""
    for i, row in enumerate(values):
        for j, value in enumerate(row):
            fill = color(i, j) if callable(color) else color
            box(axes, x + j * cell, y + i * cell, cell, cell, fill, str(value), size=9)
    write_text(axes, x + len(values[0]) * cell / 2, y - 0.55, name)


def arrow(axes, start, end, color=INK, bend=0.0):
    style = {"arrowstyle": "-|>", "color": color, "connectionstyle": f"arc3,rad={bend}"}
    axes.annotate("", end, start, arrowprops={**style, "shrinkA": 1, "shrinkB": 1})
