from images.draw import save
from images.draw.shapes import arrow, box, canvas, write_text
from shardlab.show.goodput import goodput_plot
from shardlab.show.style import (
    COMMUNICATION,
    COMPUTE,
    ERROR,
    HOST,
    IDLE,
    INK,
    NEUTRAL,
    drawing,
    tint,
)


def waits():
    with drawing(6.5, 2.3) as figure:
        axes = canvas(figure, 19, 6.6)
        for rank in range(6):
            x, y = 1 + 6.5 * (rank % 3), 0.4 + 4 * (rank // 3)
            color, state = (tint(ERROR, 0.5), "in its loader") if rank == 4 else (IDLE, "waiting")
            box(axes, x, y, 4, 1.8, color, f"rank {rank}\n{state}", size=9)
            if rank < 3:
                arrow(axes, (x + 2, 2.2), (x + 2, 4.4))
                write_text(axes, x + 2.3, 3.3, "in a column", ha="left", size=8)
        for start, end in (5, 7.5), (14, 11.5):
            arrow(axes, (start, 5.3), (end, 5.3))
            write_text(axes, (start + end) / 2, 4.8, "in a row", size=8)
    return figure


def exposed():
    lanes = {
        "compute stream": (COMPUTE, [(0, 5), (5.4, 9), (15, 20)]),
        "NCCL, one group": (COMMUNICATION, [(1, 4), (7, 13), (18, 23)]),
        "NCCL, another": (COMMUNICATION, [(11, 15)]),
        "exposed": (IDLE, [(9, 15), (20, 23)]),
    }
    with drawing(8, 1.9) as figure:
        axes = canvas(figure, 30, 7)
        for lane, (name, (color, stretches)) in enumerate(lanes.items()):
            y = 0.3 + 1.5 * lane + 0.5 * (name == "exposed")
            write_text(axes, 5.6, y + 0.55, name, ha="right", size=9)
            for start, end in stretches:
                box(axes, 6 + start, y, end - start, 1.1, tint(color, 1 if color == IDLE else 0.5))
        write_text(axes, 7.2, 5.9, "time →", size=9)
    return figure


def safe_save():
    with drawing(9, 2.3) as figure:
        axes = canvas(figure, 29, 7.5)
        for rank, length in enumerate((8, 10)):
            y = 0.5 + 2 * rank
            write_text(axes, 2.6, y + 0.8, f"rank {rank}", ha="right")
            box(axes, 3, y, length, 1.6, tint(HOST, 0.5), "write into unfinished/", size=9)
        box(axes, 13, 0.5, 3, 3.6, tint(COMMUNICATION), "barrier", size=9)
        box(axes, 16, 0.5, 4, 1.6, HOST, "rename", size=9)
        box(axes, 20, 0.5, 8, 1.6, tint(HOST, 0.5), "remove the old one", size=9)
        box(axes, 16, 2.5, 12, 1.6, tint(COMPUTE, 0.5), "the next training step", size=9)
        axes.plot([18, 18], [4.1, 5.4], color=INK, linestyle=":")
        box(axes, 3, 5.4, 15, 1.6, NEUTRAL, "killed here: resume from the old step", size=9)
        box(axes, 18, 5.4, 10, 1.6, NEUTRAL, "killed here: resume from the new step", size=9)
    return figure


def main():
    save(waits(), "19_waits")
    save(exposed(), "19_exposed")
    save(safe_save(), "19_save")
    save(goodput_plot().figure, "19_goodput")
