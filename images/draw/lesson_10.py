import numpy as np

from images.draw import save
from images.draw.shapes import REPLICATED, arrow, box, canvas, grid, held_by, write_text
from shardlab.show.slices import tensor_cost
from shardlab.show.style import COMMUNICATION, drawing, tint


def column_then_row():
    x = np.array([[1, 2], [3, -1]])
    a = np.array([[1, 0, -1, 2], [1, -1, 1, 0]])
    b = np.array([[1, 0], [2, 1], [0, 1], [1, -1]])
    with drawing(9, 3.5) as figure:
        axes = canvas(figure, 29, 10.6)
        for rank in range(2):
            y, color, own = 1.6 + 4.6 * rank, held_by(rank), slice(2 * rank, 2 * rank + 2)
            hidden = (x @ a[:, own]).clip(min=0)
            write_text(axes, 1.2, y + 1, f"rank {rank}", weight="bold")
            grid(axes, 3, y, x, REPLICATED, "X")
            write_text(axes, 5.6, y + 1, "×")
            grid(axes, 6.2, y, a[:, own], color, "A₁: 2 of 4 columns")
            arrow(axes, (8.5, y + 1), (11.2, y + 1))
            write_text(axes, 9.8, y + 1.6, "ReLU")
            grid(axes, 11.5, y, hidden, color, "H shard")
            write_text(axes, 14.1, y + 1, "×")
            grid(axes, 14.7, y, b[own], color, "A₂: 2 of 4 rows")
            write_text(axes, 18, y + 1, "=")
            grid(axes, 19.2, y, hidden @ b[own], color, "partial sum")
            arrow(axes, (21.4, y + 1), (22.8, 4.9))
            arrow(axes, (24.2, 4.9), (25.8, y + 1))
            grid(axes, 26, y, (x @ a).clip(min=0) @ b, REPLICATED, "Y")
        box(axes, 22.8, 4.2, 1.4, 1.4, tint(COMMUNICATION, 0.4), "+")
        write_text(axes, 23.5, 8.6, "all-reduce")
        write_text(
            axes, 14.5, 10, "White: replicated on both ranks. Colored: held by one rank only."
        )
    return figure


def block():
    with drawing(9.5, 3) as figure:
        axes = canvas(figure, 40, 12)
        regions = [
            ("attention", "q, k, v\ncolumns", "own\nheads", "out\nrows"),
            ("MLP", "up\ncolumns", "GELU", "down\nrows"),
        ]
        for start, (title, *steps) in zip((0.4, 20.4), regions):
            box(axes, start, 4.5, 2.4, 2.4, REPLICATED, "norm", size=9)
            box(axes, start + 2.8, 2.2, 1.1, 7, tint(COMMUNICATION, 0.4), "f", style="italic")
            for rank in range(2):
                for index, step in enumerate(steps):
                    x, y = start + 4.3 + 3.6 * index, 2.2 + 3.8 * rank
                    box(axes, x, y, 3.4, 3.2, held_by(rank), step, size=9)
            box(axes, start + 15.3, 2.2, 1.1, 7, tint(COMMUNICATION, 0.4), "g", style="italic")
            box(axes, start + 16.8, 4.5, 2.4, 2.4, REPLICATED, "+ bias\n+ x", size=8)
            write_text(axes, start + 9.6, 1.2, f"{title}: rank 0 above, rank 1 below")
            write_text(axes, start + 3.35, 10.6, "all-reduce\nin backward", size=9)
            write_text(axes, start + 15.85, 10.6, "all-reduce\nin forward", size=9)
    return figure


def vocabulary():
    logits, targets = [[2, 0, 1, 5, 3], [4, 1, 0, 2, 2], [0, 3, 1, 1, 6]], [3, 0, 1]
    with drawing(9, 2.3) as figure:
        axes = canvas(figure, 27, 6.4)
        grid(axes, 0.6, 2, [[t] for t in targets], REPLICATED, "target")
        grid(axes, 3, 2, logits, lambda i, j: held_by(j // 3), "logits, 5 columns")
        arrow(axes, (8.4, 3.5), (10, 3.5))
        halves = [[row[:3], row[3:]] for row in logits]
        tables = {
            "its own largest logit\n(max gives z_max)": [
                [max(half) for half in row] for row in halves
            ],
            "Σ exp(logit − z_max)\n(sum)": [
                [f"{np.exp(np.array(half) - max(full)).sum():.2f}" for half in row]
                for row, full in zip(halves, logits)
            ],
            "target's logit − z_max\n(sum)": [
                [(row[t] - max(row)) * (t // 3 == rank) for rank in range(2)]
                for row, t in zip(logits, targets)
            ],
        }
        for x, (name, values) in zip((11.4, 17.2, 23), tables.items()):
            grid(axes, x - 0.1, 1.9, values, lambda i, j: held_by(j), cell=1.1)
            write_text(axes, x + 1, 1, name)
        write_text(
            axes,
            18.2,
            5.8,
            "Each rank contributes three numbers per token. Left: rank 0. Right: rank 1.",
        )
    return figure


def main():
    save(column_then_row(), "10_column_then_row")
    save(block(), "10_block")
    save(vocabulary(), "10_vocabulary")
    save(tensor_cost().figure, "10_cost")
