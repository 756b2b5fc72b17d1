from images.draw import animate, save
from images.draw.shapes import REPLICATED, arrow, box, canvas, grid, held_by, write_text
from shardlab.show.slices import causal_work
from shardlab.show.style import COMMUNICATION, drawing

PLACES = [(1, 2), (8.5, 2), (8.5, 7.5), (1, 7.5)]
LINKS = [((5.6, 3.4), (8.4, 3.4)), ((10.7, 4.9), (10.7, 7.4))]
LINKS += [((8.4, 8.9), (5.6, 8.9)), ((3.2, 7.4), (3.2, 4.9))]


def ring(hop):
    with drawing(8.5, 3.9) as figure:
        axes = canvas(figure, 26, 11.6)
        doing = "while it passes that shard on" if hop < 3 else "which is the last one"
        write_text(axes, 13, 0.4, f"Round {hop}: each rank attends to one KV shard, {doing}")
        for rank, ((x, y), link) in enumerate(zip(PLACES, LINKS)):
            source = (rank - hop) % 4
            box(axes, x, y, 4.5, 2.8)
            write_text(axes, x + 2.25, y + 0.55, f"rank {rank}", weight="bold")
            box(axes, x + 0.3, y + 1.2, 1.4, 1.3, held_by(rank), f"q{rank}")
            box(axes, x + 1.9, y + 1.2, 2.3, 1.3, held_by(source), f"k{source}, v{source}")
            if hop < 3:
                arrow(axes, *link, color=COMMUNICATION)
            write_text(axes, 16.2, 3.5 + 2 * rank, f"q{rank}")
            write_text(axes, 18 + 2 * rank, 1.9, f"k{rank}")
            for key in range(4):
                when = (rank - key) % 4
                color = held_by(key) if when == hop else REPLICATED
                text = "now" if when == hop else "done" if when < hop else ""
                box(axes, 17 + 2 * key, 2.5 + 2 * rank, 2, 2, color, text, size=9)
        write_text(axes, 21, 11.1, "the score matrix")
    return figure


def zigzag():
    """The answer to an exercise, so the lesson leaves it out. Older copies of it link to this."""
    with drawing(8, 1.7) as figure:
        axes = canvas(figure, 22, 4.4)
        owners = {"contiguous": [0, 0, 1, 1, 2, 2, 3, 3], "zigzag": [0, 1, 2, 3, 3, 2, 1, 0]}
        for y, (name, ranks) in zip((1.2, 2.9), owners.items()):
            write_text(axes, 3.4, y + 0.6, name, ha="right")
            for chunk, rank in enumerate(ranks):
                box(axes, 4 + 2.2 * chunk, y, 2.2, 1.2, held_by(rank), f"rank {rank}", size=9)
        for chunk in range(8):
            write_text(axes, 5.1 + 2.2 * chunk, 0.6, f"chunk {chunk}", size=9)
    return figure


def ulysses():
    with drawing(8.5, 2.4) as figure:
        axes = canvas(figure, 24, 6.6)
        stages = [("some tokens, all heads", 0), ("all tokens, some heads", 1)]
        for x, (name, axis) in zip((1.5, 10, 18.5), [*stages, stages[0]]):
            owners = [[(i, j)[axis] for j in range(4)] for i in range(4)]
            grid(axes, x, 1.4, owners, lambda i, j, owners=owners: held_by(owners[i][j]), name)
        for x, what in ((6, "q, k, v"), (14.5, "output")):
            arrow(axes, (x, 3.4), (x + 3.5, 3.4), color=COMMUNICATION)
            write_text(axes, x + 1.75, 2.8, "all-to-all")
            write_text(axes, x + 1.75, 4, what)
        write_text(axes, 12, 6.1, "Rows are tokens, columns are heads, and digits are ranks.")
    return figure


def main():
    animate((ring(hop) for hop in range(4)), "12_ring", seconds=2)
    save(zigzag(), "12_zigzag")
    save(ulysses(), "12_ulysses")
    save(causal_work().figure, "12_work")
