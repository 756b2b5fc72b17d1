from images.draw import save
from images.draw.shapes import arrow, box, canvas, write_text
from shardlab.show.routing import crossing_plot
from shardlab.show.style import (
    ACTIVATIONS,
    COMMUNICATION,
    COMPUTE,
    GUIDE,
    HOST,
    IDLE,
    NEUTRAL,
    WEIGHTS,
    drawing,
    tint,
)


def streams():
    computing, message = tint(COMPUTE, 0.6), tint(COMMUNICATION, 0.5)
    with drawing(9, 2.3) as figure:
        axes = canvas(figure, 30, 7.4)
        for y, lane in (1, "host"), (3.4, "compute stream"), (5.8, "NCCL's stream"):
            write_text(axes, 5, y, lane, ha="right")
        calls = "start", "A", "wait", "B"
        for index, name in enumerate(calls):
            box(axes, 5.5 + 1.7 * index, 0.4, 1.7, 1.2, tint(HOST, 0.6), name, size=9)
        write_text(axes, 12.8, 1, "free to launch the next layers", ha="left", size=9)
        box(axes, 8.9, 2.8, 8, 1.2, computing, "matmul A")
        box(axes, 16.9, 2.8, 4.1, 1.2, IDLE, "waiting", size=9)
        box(axes, 21, 2.8, 8, 1.2, computing, "matmul B")
        box(axes, 7.2, 5.2, 13.8, 1.2, message, "all-reduce")
        arrow(axes, (6.3, 1.6), (7.2, 5.2), GUIDE)
        arrow(axes, (8, 1.6), (8.9, 2.8), GUIDE)
        arrow(axes, (21, 5.2), (21, 4))
        write_text(axes, 28, 6.8, "time →", size=9)
    return figure


def ring_matmul():
    computing, message = tint(COMPUTE, 0.6), tint(COMMUNICATION, 0.5)
    order, matmul, hop, left = [1, 0, 3, 2], 4.6, 3.6, 4.5
    with drawing(9.5, 2.8) as figure:
        axes = canvas(figure, 35, 10)
        rows = (1.3, "All-gather, then matmul", hop), (6.2, "Collective matmul", matmul)
        for top, title, period in rows:
            write_text(axes, left, top - 0.7, f"{title} (rank 1 of 4)", weight="bold", ha="left")
            for lane, name in enumerate(("compute", "receive")):
                write_text(axes, left - 0.4, top + 1.5 * lane + 0.65, name, ha="right", size=9)
            for i, shard in enumerate(order[1:]):
                box(axes, left + period * i, top + 1.5, hop, 1.3, message, f"shard {shard}", size=9)
        box(axes, left, 1.3, 3 * hop, 1.3, IDLE, "idle", size=9)
        box(axes, left + 3 * hop, 1.3, 4 * matmul, 1.3, computing, "all 4 shards × weight", size=9)
        for i, shard in enumerate(order):
            x = left + matmul * i
            box(axes, x, 6.2, matmul, 1.3, computing, f"shard {shard} × weight", size=9)
            write_text(axes, x + matmul / 2, 9.6, f"round {i}", size=9, color=GUIDE)
        write_text(axes, 32.5, 9.6, "time →", size=9)
    return figure


def nodes():
    with drawing(9, 2.6) as figure:
        axes = canvas(figure, 28, 8)
        for left, is_once in (1.5, False), (16, True):
            title = "One copy per node" if is_once else "One copy per assignment"
            write_text(axes, left + 5.2, 0.4, title, weight="bold")
            for y, chosen in (2, {2}), (6, {0, 2, 3}):
                write_text(axes, left - 0.7, y + 0.6, f"node {y // 6}", rotation=90, size=9)
                for gpu in range(4):
                    name, color = ("expert", tint(WEIGHTS, 0.5)) if gpu in chosen else ("", NEUTRAL)
                    if (y, gpu) == (2, 0):
                        name, color = "token", tint(ACTIVATIONS, 0.5)
                    box(axes, left + 2.8 * gpu, y, 2, 1.2, color, name, size=9)
            arrow(axes, (left + 1, 2), (left + 6.6, 2), GUIDE, bend=-0.25)
            for gpu in (0,) if is_once else (0, 2, 3):
                arrow(axes, (left + 1, 3.2), (left + 1 + 2.8 * gpu, 6), COMMUNICATION)
            for gpu in (2, 3) if is_once else ():
                arrow(axes, (left + 1.4, 6), (left + 1 + 2.8 * gpu, 6), GUIDE, bend=-0.25)
        write_text(axes, 18.6, 4, "network", color=COMMUNICATION, size=9)
        write_text(axes, 25, 4.8, "NVLink", color=GUIDE, size=9)
    return figure


def pair():
    phases, colors = ["attention", "dispatch", "experts", "combine"], (COMPUTE, COMMUNICATION)
    with drawing(9.5, 2.5) as figure:
        axes = canvas(figure, 36, 9.4)
        for top, title, behind in (1.2, "One after the other", 4), (5.8, "Interleaved", 1):
            write_text(axes, 4.5, top - 0.6, title, weight="bold", ha="left")
            for lane, name in enumerate(("compute", "network")):
                write_text(axes, 4.1, top + 1.4 * lane + 0.6, name, ha="right", size=9)
            for microbatch in range(2):
                for index, name in enumerate(phases):
                    x, y = 4.5 + 3.9 * (index + behind * microbatch), top + 1.4 * (index % 2)
                    box(
                        axes,
                        x,
                        y,
                        3.9,
                        1.3,
                        tint(colors[index % 2], 0.5),
                        f"{name} {microbatch}",
                        size=8,
                    )
        write_text(axes, 31, 8.6, "0 and 1 are the microbatches.   time →", size=9)
    return figure


def main():
    save(streams(), "18_streams")
    save(ring_matmul(), "18_ring_matmul")
    save(nodes(), "18_nodes")
    save(crossing_plot().figure, "18_crossing")
    save(pair(), "18_pair")
