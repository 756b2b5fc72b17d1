from matplotlib.patches import Patch

from images.draw import save
from images.draw.shapes import arrow, box, canvas, write_text
from shardlab.parallel.formats import FORMATS
from shardlab.show import style
from shardlab.show.formats import FIELDS, draw_bits, format_plot
from shardlab.show.style import drawing, tint


def block():
    steps = [
        ("norm", "x", 1),
        ("q, k, v", "normed", 1),
        ("attention", "q, k, v", 3),
        ("out", "heads' output", 1),
        ("norm", "x", 1),
        ("up", "normed", 1),
        ("GELU", "up's output", 4),
        ("down", "GELU's output", 4),
    ]
    with drawing(9, 2.9) as figure:
        axes = canvas(figure, 28, 9)
        for number, (layer, saved, widths) in enumerate(steps):
            x = 3.4 + 3.1 * number
            box(axes, x, 1, 2.3, 1.3, style.NEUTRAL, layer)
            if number:
                arrow(axes, (x - 0.8, 1.65), (x, 1.65))
            for row in range(widths):
                box(axes, x, 3.9 + 1.1 * row, 2.3, 1.1, tint(style.ACTIVATIONS), "$h$")
            write_text(axes, x + 1.15, 3.35, saved, size=9)
        write_text(axes, 1.4, 1.65, "layer")
        write_text(axes, 1.4, 4.2, "saves its\ninput")
        write_text(axes, 9.2, 0.4, "attention: $6h$ per token")
        write_text(axes, 21.6, 0.4, "MLP: $10h$ per token")
    return figure


def recompute():
    with drawing(9, 2.6) as figure:
        axes = canvas(figure, 34, 9.5)
        moments = ["after forward", "backward, last segment", "backward, middle segment"]
        for row, moment in enumerate(moments):
            y = 0.6 + 2.7 * row
            write_text(axes, 8.6, y + 0.9, moment, ha="right")
            for segment in range(3):
                x, alive = 9.2 + 8.3 * segment, 2 - max(0, row - 1)
                if segment <= alive:
                    box(axes, x, y, 0.6, 1.8, style.ACTIVATIONS)
                for number in range(3):
                    full = segment == alive and (row != 1 or number < 2)
                    color = tint(style.ACTIVATIONS) if full else "white"
                    box(axes, x + 0.6 + 2.4 * number, y, 2.4, 1.8, color, str(3 * segment + number))
        legend = [Patch(color=style.ACTIVATIONS, label="a segment's input")]
        legend.append(
            Patch(color=tint(style.ACTIVATIONS), label="a block's activations, in memory")
        )
        figure.legend(handles=legend, loc="lower right", ncols=2)
    return figure


def formats():
    with drawing(9.5, 3.6) as figure:
        bits, ranges = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
        for row, of in enumerate(FORMATS.values()):
            draw_bits(bits, row, of)
            low, high = max(of.smallest, 1e-50), min(of.largest, 1e50)
            ranges.plot(
                [low, high], [row, row], color=style.PALETTE[0], lw=7, solid_capstyle="butt"
            )
        bits.set_yticks(range(len(FORMATS)), FORMATS)
        bits.set(xlabel="bits", xlim=(0, 64), ylim=(9.6, -0.6), xticks=[0, 8, 16, 32, 64])
        ranges.set(xscale="log", xlim=(1e-48, 1e42), xlabel="smallest to largest positive value")
        ranges.text(1, 0, "10⁻³²⁴ to 10³⁰⁸", ha="center", va="center", size=8, backgroundcolor="w")
        bits.legend(handles=[Patch(color=tint(c, 0.7), label=name) for name, c in FIELDS.items()])
    return figure


def mixed_step():
    with drawing(9, 2.8) as figure:
        axes = canvas(figure, 32, 10)
        for x, text, color in [
            (4, "weights", style.WEIGHTS),
            (14.5, "loss × scale", style.ACTIVATIONS),
            (25, "gradients", style.GRADIENTS),
        ]:
            box(axes, x, 1, 6, 2, tint(color), text)
        for x, text, color in [
            (4, "master weights", style.OPTIMIZER),
            (14.5, "Adam", style.OPTIMIZER),
            (25, "gradients", style.GRADIENTS),
        ]:
            box(axes, x, 7, 6, 2, tint(color), text)
        for start, end, text, where in [
            ((10, 2), (14.5, 2), "forward", (12.2, 1.2)),
            ((20.5, 2), (25, 2), "backward", (22.7, 1.2)),
            ((28, 3), (28, 7), "convert to fp32, ÷ scale,\naccumulate, all-reduce", (23.9, 5)),
            ((25, 8), (20.5, 8), "if finite", (22.7, 7.2)),
            ((14.5, 8), (10, 8), "update", (12.2, 7.2)),
            ((7, 7), (7, 3), "round", (8.5, 5)),
        ]:
            arrow(axes, start, end)
            write_text(axes, *where, text, size=9)
        write_text(axes, 1.8, 2, "16 bits")
        write_text(axes, 1.8, 8, "32 bits")
    return figure


def main():
    save(block(), "03_block")
    save(recompute(), "03_recompute")
    save(formats(), "03_formats")
    save(format_plot().figure, "03_rounding")
    save(mixed_step(), "03_mixed_step")
