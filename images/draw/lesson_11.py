from images.draw import save
from images.draw.shapes import REPLICATED, arrow, box, canvas, held_by, write_text
from shardlab.show.slices import activation_memory
from shardlab.show.style import drawing


def _tensor(axes, x, y, split):
    """Draw a (tokens, features) activation, replicated or sharded over three ranks."""
    if split == "full":
        box(axes, x, y, 3, 3, REPLICATED, "on all\n3 ranks", size=9)
    for rank in range(3):
        if split == "tokens":
            box(axes, x, y + rank, 3, 1, held_by(rank), str(rank), size=9)
        elif split == "features":
            box(axes, x + rank, y, 1, 3, held_by(rank), str(rank), size=9)
        elif split == "partial sums":
            box(axes, x + 0.3 * (2 - rank), y + 0.3 * rank, 2.4, 2.4, held_by(2 - rank))


def layouts():
    rows = {
        "TP": [("full", "norm"), ("full", "$f$"), ("full", "column-\nparallel")],
        "TP + SP": [
            ("tokens", "norm"),
            ("tokens", "$g$\nall-\ngather"),
            ("full", "column-\nparallel"),
        ],
    }
    endings = [("$g$\nall-\nreduce", "full"), ("$\\bar{g}$\nreduce-\nscatter", "tokens")]
    with drawing(9.5, 3.1) as figure:
        axes = canvas(figure, 38, 12)
        for y, (name, steps), (leave, last) in zip((1.5, 6.5), rows.items(), endings):
            write_text(axes, 2, y + 1.5, name, weight="bold")
            steps = [*steps, ("features", "row-\nparallel"), ("partial sums", leave), (last, "")]
            for index, (split, step) in enumerate(steps):
                x = 4.8 + 6 * index
                _tensor(axes, x, y, split)
                if step:
                    first, _, rest = (step, "", "") if "parallel" in step else step.partition("\n")
                    arrow(axes, (x + 3.15, y + 1.5), (x + 5.85, y + 1.5))
                    write_text(axes, x + 4.5, y + 1.2, first, size=9, va="bottom")
                    write_text(axes, x + 4.5, y + 2.6, rest, size=8)
        write_text(
            axes,
            21,
            11,
            "Rows are tokens, columns are features, and digits are ranks. Stacked squares are "
            "partial sums.",
        )
    return figure


def main():
    save(layouts(), "11_layouts")
    save(activation_memory().figure, "11_memory")
