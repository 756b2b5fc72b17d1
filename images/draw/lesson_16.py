from images.draw import save
from images.draw.shapes import arrow, box, canvas, held_by, write_text
from shardlab.show.packing import document_work
from shardlab.show.style import drawing


def heads():
    with drawing(9, 2.3) as figure:
        axes = canvas(figure, 25, 6)
        write_text(axes, 1.7, 2.1, "query heads")
        write_text(axes, 1.7, 4.6, "KV heads")
        for left, ranks, title in (4, 2, "2 ranks: sharded"), (15, 4, "4 ranks: replicated"):
            write_text(axes, left + 4.6, 0.4, title, weight="bold")
            each = 8 // ranks
            for rank in range(ranks):
                start = left + rank * (each + 0.5)
                middle = start + each / 2
                write_text(axes, middle, 1.2, f"rank {rank}", size=9)
                box(axes, middle - 0.5, 4.1, 1, 1, held_by(rank), str(rank * 2 // ranks))
                for index in range(each):
                    box(axes, start + index, 1.6, 1, 1, held_by(rank), str(rank * each + index))
                    arrow(axes, (start + index + 0.5, 2.6), (middle, 4.1))
        for middle in 17.25, 22.25:
            write_text(axes, middle, 4.6, "=", size=14)
    return figure


def fused():
    names = [f"chunk {c}\n({'gate' if c < 3 else 'up'})" for c in range(6)]
    with drawing(8, 2.6) as figure:
        axes = canvas(figure, 22, 7)
        write_text(axes, 2, 1.6, "consecutive\nrows")
        write_text(axes, 2, 5.4, "tensor\nparallelism")

        def left(slot):
            return 5 + 2.5 * slot + 0.8 * (slot // 2)

        for block, name in enumerate(names):
            slot = 2 * (block % 3) + block // 3
            box(axes, left(block), 1, 2.5, 1.2, held_by(block % 3), name, size=8)
            box(axes, left(slot), 4.8, 2.5, 1.2, held_by(block % 3), name, size=8)
            arrow(axes, (left(block) + 1.25, 2.2), (left(slot) + 1.25, 4.8))
        for rank in range(3):
            for y in 0.5, 6.5:
                write_text(axes, left(2 * rank + 1), y, f"rank {rank}", size=9)
    return figure


def main():
    save(heads(), "16_heads")
    save(fused(), "16_fused")
    save(document_work().figure, "16_documents")
