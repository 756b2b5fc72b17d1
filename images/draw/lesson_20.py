from itertools import pairwise

from images.draw import save
from images.draw.shapes import arrow, box, canvas, held_by, write_text
from shardlab.show.spectra import newton_schulz_map
from shardlab.show.style import GUIDE, INK, drawing, rank_color


def owners():
    with drawing(8, 1.9) as figure:
        axes = canvas(figure, 26, 5.6)
        for left, title in (0.5, "By rows, for Adam"), (14.5, "By matrices, for Muon"):
            write_text(axes, left + 5.5, 0.4, title, weight="bold")
            for matrix in range(3):
                x = left + 4 * matrix
                write_text(axes, x + 1.5, 4.9, f"matrix {matrix}", size=9)
                if "rows" in title:
                    for rank in range(3):
                        box(axes, x, 1.2 + rank, 3, 1, held_by(rank), f"rank {rank}", size=9)
                else:
                    box(axes, x, 1.2, 3, 3, held_by(matrix), f"rank {matrix}", size=9)
    return figure


def islands():
    paths = (
        [(2, 4), (3.6, 2.9), (5.4, 2.8), (6.8, 1.6), (8.6, 1.4)],
        [(2, 4), (3.3, 5.2), (5.1, 5.3), (6.4, 6.6), (8.2, 6.6)],
    )
    with drawing(8, 2.6) as figure:
        axes = canvas(figure, 24, 8)
        for island, path in enumerate(paths):
            for shift in 0, 11:
                for start, end in pairwise(path):
                    steps = [(x + shift, y) for x, y in (start, end)]
                    arrow(axes, *steps, rank_color(island))
            write_text(axes, 6, 0.7 + 6.7 * island, f"island {island}: local steps", size=9)
        axes.plot([8.6, 8.2], [1.4, 6.6], color=GUIDE, linestyle=":")
        axes.plot([2, 8.4, 13], [4, 4, 4], "o", color=INK, markersize=4)
        arrow(axes, (2, 4), (13, 4))
        write_text(axes, 0.9, 4, "start", size=9)
        write_text(axes, 7.4, 4.5, "mean", size=9)
        write_text(axes, 10.8, 3.4, "outer step", size=9)
        write_text(axes, 15.4, 4, "next start", size=9)
    return figure


def main():
    save(newton_schulz_map().figure, "20_rounds")
    save(owners(), "20_owners")
    save(islands(), "20_islands")
