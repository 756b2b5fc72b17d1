from images.draw import save
from images.draw.shapes import REPLICATED, arrow, box, canvas, grid, held_by, write_text
from shardlab.show.plans import best_plans
from shardlab.show.style import drawing


def mesh():
    partners = {4: "tp", 7: "cp", 1: "dp", 13: "pp"}
    with drawing(9, 3.2) as figure:
        axes = canvas(figure, 30, 10.4)
        for pp in range(2):
            left = 2.4 + 14 * pp
            box(axes, left, 1.2, 13, 7.6, "white")
            write_text(axes, left + 6.5, 0.5, f"node {pp}: pp = {pp}", weight="bold")
            for dp in range(2):
                write_text(axes, left + 3.4 + 6.2 * dp, 1.9, f"dp = {dp}")
                for cp, tp in [(0, 0), (0, 1), (1, 0), (1, 1)]:
                    rank, x = 8 * pp + 4 * dp + 2 * cp + tp, left + 0.8 + 6.2 * dp + 2.6 * tp
                    color, text = held_by(4) if rank == 5 else REPLICATED, str(rank)
                    if rank in partners:
                        color = held_by(list(partners).index(rank))
                        text += f"\n{partners[rank]} peer"
                    box(axes, x, 2.6 + 2.5 * cp, 2.6, 2.5, color, text)
                    if cp:
                        write_text(axes, x + 1.3, 8.2, f"tp = {tp}", size=9)
        for cp in range(2):
            write_text(axes, 1.1, 3.85 + 2.5 * cp, f"cp = {cp}")
        write_text(
            axes,
            15.9,
            9.7,
            "rank = 8 pp + 4 dp + 2 cp + tp. The colors mark rank 5, and its peer on each axis.",
        )
    return figure


def boxes():
    values = [[6 * row + column for column in range(6)] for row in range(6)]
    with drawing(7.5, 2.9) as figure:
        axes = canvas(figure, 21, 8)
        grid(axes, 0.5, 1.4, values, lambda i, j: held_by(j // 3), "saved by 2 ranks")
        arrow(axes, (7, 4.4), (9.6, 4.4))
        for rank in range(3):
            rows, name = values[2 * rank : 2 * rank + 2], "loaded by 3 ranks" * (rank == 0)
            grid(axes, 10, 1.1 + 2.3 * rank, rows, lambda i, j: held_by(j // 3), name)
            write_text(axes, 16.4, 2.1 + 2.3 * rank, f"offset ({2 * rank}, 0)", ha="left")
    return figure


def main():
    save(mesh(), "15_mesh")
    save(boxes(), "15_boxes")
    save(best_plans().figure, "15_plans")
