from images.draw import save
from images.draw.shapes import arrow, box, canvas, write_text
from shardlab.show.style import COMMUNICATION, NEUTRAL, drawing


def milestones():
    steps = [
        ("1 TensorStage", "tp", "parallel_attention\nvocab_cross_entropy"),
        (
            "2 MeshTrainer",
            "adds pp and dp",
            "mesh_groups\none_f_one_b_step\nsum_tied_gradient",
        ),
        ("3 ZeroTrainer", "adds a sharded Adam", "ShardedAdam"),
        ("4 ResumableTrainer", "adds checkpoints", "load_box"),
    ]
    with drawing(9, 2.9) as figure:
        axes = canvas(figure, 36, 11.4)
        for index, (name, adds, uses) in enumerate(steps):
            x = 0.3 + 9.1 * index
            box(axes, x, 4.2, 8, 2.8, NEUTRAL, f"{name}\n{adds}", size=9)
            write_text(axes, x + 4, 7.6, f"from your\n{uses}", va="top", size=8)
            if index:
                arrow(axes, (x - 1.1, 5.6), (x, 5.6))
        box(axes, 18.5, 0.2, 8, 2.8, NEUTRAL, "5 race_entry\na layout, and speed", size=9)
        arrow(axes, (22.5, 4.2), (22.5, 3))
    return figure


def mesh():
    def both_ways(axes, start, end, color):
        arrow(axes, start, end, color)
        arrow(axes, end, start, color)

    with drawing(8, 3.5) as figure:
        axes = canvas(figure, 32, 14)
        for dp in 0, 1:
            top = 2.8 + 6.6 * dp
            write_text(axes, 3.6, top + 2, f"replica {dp}", ha="right")
            for tp in 0, 1:
                y = top + 2.6 * tp
                for pp in 0, 1:
                    box(
                        axes,
                        5 + 12 * pp,
                        y,
                        5,
                        1.4,
                        NEUTRAL,
                        f"rank {4 * pp + 2 * dp + tp}",
                        size=9,
                    )
                both_ways(axes, (10, y + 0.7), (17, y + 0.7), COMMUNICATION)
            for pp in 0, 1:
                both_ways(
                    axes, (7.5 + 12 * pp, top + 1.4), (7.5 + 12 * pp, top + 2.6), COMMUNICATION
                )
        for tp in 0, 1:
            upper, lower = (22, 3.5 + 2.6 * tp), (22, 10.1 + 2.6 * tp)
            arrow(axes, upper, lower, COMMUNICATION, bend=-0.4)
            arrow(axes, lower, upper, COMMUNICATION, bend=0.4)
        write_text(axes, 7.5, 1.4, "stage 0\nembedding and blocks", size=9)
        write_text(axes, 19.5, 1.4, "stage 1\nblocks and head", size=9)
        write_text(axes, 13.5, 4.8, "pp: activations\nand gradients", size=8)
        write_text(axes, 8, 4.8, "tp", ha="left", size=8)
        write_text(axes, 24, 8, "dp: weight gradients\n(shown for stage 1)", ha="left", size=8)
    return figure


def main():
    save(milestones(), "21_milestones")
    save(mesh(), "21_mesh")
