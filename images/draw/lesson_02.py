from images.draw import save
from images.draw.shapes import REPLICATED, arrow, box, canvas, held_by, write_text
from shardlab.show.buckets import draw_buckets
from shardlab.show.style import drawing


def replicas():
    with drawing(9, 3) as figure:
        axes = canvas(figure, 30, 10)
        headings = {4: "global batch", 10.5: "forward, backward", 16.5: "local gradient"}
        for x, heading in (headings | {22.3: "the mean", 27.6: "same update"}).items():
            write_text(axes, x, 0.7, heading)
        for rank in range(3):
            y = 1.7 + 2.7 * rank
            write_text(axes, 1, y + 1, f"rank {rank}")
            box(axes, 2.5, y - 0.35, 3, 2.7, held_by(rank), f"examples\n{2 * rank}, {2 * rank + 1}")
            box(axes, 8.5, y, 4, 2, REPLICATED, r"weights $\theta$")
            box(axes, 15.5, y, 2, 2, held_by(rank), rf"$\nabla_{rank}$")
            for part in range(3):
                box(axes, 21.3, y + 2 * part / 3, 2, 2 / 3, held_by(part))
                arrow(axes, (17.6, y + 1), (21.2, 1.7 + 2.7 * part + (2 * rank + 1) / 3))
            box(axes, 25.6, y, 4, 2, REPLICATED, r"$\theta - \eta\, \nabla$")
            for start, end in (5.6, 8.4), (12.6, 15.4), (23.4, 25.5):
                arrow(axes, (start, y + 1), (end, y + 1))
        write_text(axes, 19.4, 9.6, "all-reduce")
    return figure


def buckets():
    with drawing(8, 4) as figure:
        for axes, count in zip(figure.subplots(3, 1, sharex=True), (1, 8, 200)):
            draw_buckets(axes, count, transfer_ms=60, latency_ms=1)
        axes.set(xlabel="simulated time (ms): t = 60 ms, and α = 1 ms per all-reduce")
        axes.set_xlim(left=0)
    return figure


def main():
    save(replicas(), "02_replicas")
    save(buckets(), "02_buckets")
