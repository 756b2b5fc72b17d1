from matplotlib.patches import Patch

from images.draw import animate, save
from images.draw.shapes import box, canvas, held_by, write_text
from shardlab.show.style import BACKWARD, COMMUNICATION, FORWARD, drawing, tint
from shardlab.show.zero import PARTS, STAGE_NAMES, stage_plot

RANKS = 4


def stages():
    formulas = ["16", "4 + 12/N", "2 + 14/N", "16/N"]
    with drawing(9, 4.2) as figure:
        axes = canvas(figure, 36, 16.5)
        write_text(axes, 33, 0.5, "bytes per parameter")
        for stage, name in enumerate(STAGE_NAMES):
            top = 1.2 + 3.6 * stage
            write_text(axes, 4.8, top + 1.6, name + "\n(FSDP)" * (stage == 3), ha="right")
            write_text(axes, 33, top + 1.6, formulas[stage])
            for rank in range(RANKS):
                x, y = 5.5 + 6.2 * rank, top
                if stage == 0:
                    write_text(axes, x + 2.7, 0.5, f"rank {rank}")
                for part, (color, height) in enumerate(zip(PARTS.values(), (0.4, 0.4, 2.4))):
                    box(axes, x, y, 5.4, height, "white")
                    start, width = (1.35 * rank, 1.35) if part >= 3 - stage else (0, 5.4)
                    box(axes, x + start, y, width, height, tint(color, 0.7))
                    y += height
        legend = [Patch(color=tint(color, 0.7), label=part) for part, color in PARTS.items()]
        figure.legend(handles=legend, loc="lower center", ncols=3)
    return figure


def halves():
    columns = ["local gradients", "reduce-scatter", "Adam on a shard", "all-gather"]
    with drawing(9, 2.6) as figure:
        axes = canvas(figure, 36, 10)
        for column, title in enumerate(columns):
            x = 3.6 + 8.3 * column
            write_text(axes, x + 3.2, 0.7, ("→  " if column else "") + title)
            for rank in range(RANKS):
                if column == 0:
                    write_text(axes, 1.6, 2.4 + 2.1 * rank, f"rank {rank}")
                for shard in range(RANKS):
                    held = column in (0, 3) or shard == rank
                    text = [rf"$\nabla_{rank}$", r"$\nabla$", r"$\theta$", r"$\theta$"][
                        column
                    ] * held
                    color = held_by(shard if column else rank) if held else "white"
                    box(axes, x + 1.6 * shard, 1.6 + 2.1 * rank, 1.6, 1.6, color, text)
    return figure


def stage_3_frames():
    moments = [("between steps", None, None, 4)]
    moments += [(f"forward pass of layer {i}", i, i + 1, 4) for i in range(4)]
    moments += [(f"backward pass of layer {i}", i, i - 1, i) for i in reversed(range(4))]
    moments += [("Adam updates the shards", None, None, 0)]
    for title, now, ahead, done in moments:
        with drawing(8, 2.6) as figure:
            axes = canvas(figure, 32, 10)
            write_text(axes, 0, 0.6, f"Rank 1 of 4: {title}", ha="left", size=12)
            write_text(axes, 3.6, 4, "weights", ha="right")
            write_text(axes, 3.6, 7.4, "gradients", ha="right")
            for layer in range(4):
                x = 4.4 + 7 * layer
                state = {now: ": full", ahead: ": arriving"}.get(layer, "")
                write_text(axes, x + 3, 2.3, f"layer {layer}{state}")
                for shard in range(RANKS):
                    color = held_by(shard) if layer == now or shard == 1 else "white"
                    arriving = layer == ahead and shard != 1
                    box(
                        axes,
                        x + 1.5 * shard,
                        3,
                        1.5,
                        2,
                        tint(held_by(shard)) if arriving else color,
                    )
                    held = layer >= done and (layer == now or shard == 1)
                    box(axes, x + 1.5 * shard, 6.4, 1.5, 2, held_by(1) if held else "white")
                if layer == done == now:
                    write_text(axes, x + 3, 9.2, "then reduce-scatter", size=9)
        yield figure


def passes(m=3):
    ways = {"reshards": (False, False), "keeps weights": (True, False), "keeps both": (True, True)}
    colors = {
        "all-gather of the weights": tint(COMMUNICATION, 0.3),
        "reduce-scatter of the gradients": tint(COMMUNICATION, 0.65),
    }
    gather, reduce = colors.values()
    with drawing(9, 2.5) as figure:
        axes = canvas(figure, 42, 9.4)
        for microbatch in range(m):
            write_text(axes, 10.9 + 9.4 * microbatch, 0.6, f"microbatch {microbatch}")
        write_text(axes, 35, 0.6, "model transfers", ha="left")
        for row, (name, (weights, gradients)) in enumerate(ways.items()):
            y, made = 1.5 + 2.5 * row, 0
            for microbatch in range(m):
                x = 6.5 + 9.4 * microbatch
                box(axes, x + 1.2, y, 2.2, 1.8, tint(FORWARD), "F")
                box(axes, x + 4.6, y, 3, 1.8, tint(BACKWARD), "B")
                messages = [
                    (0, gather, "AG", microbatch == 0 or not weights),
                    (3.4, gather, "AG", not weights),
                    (7.6, reduce, "RS", microbatch == m - 1 or not gradients),
                ]
                for offset, color, text, sent in messages:
                    if sent:
                        box(axes, x + offset, y, 1.2, 1.8, color, text, size=8)
                        made += 1
            write_text(axes, 6, y + 0.9, name, ha="right")
            write_text(axes, 35, y + 0.9, f"{['3m = ', 'm + 1 = ', ''][row]}{made}", ha="left")
        names = [f"{short}: {name}" for short, name in zip(["AG", "RS"], colors)]
        keys = [Patch(color=color) for color in [*colors.values(), tint(FORWARD), tint(BACKWARD)]]
        figure.legend(keys, [*names, "F: forward", "B: backward"], loc="lower center", ncols=4)
    return figure


def main():
    save(stages(), "14_stages")
    save(halves(), "14_halves")
    save(passes(), "14_passes")
    save(stage_plot().figure, "14_memory")
    animate(stage_3_frames(), "14_stage_3", seconds=1.3)
