"""1F1B's three phases, the two sends that cross, and stills of the widgets."""

from matplotlib.patches import Rectangle

from images.draw import save
from shardlab.schedule import generate, simulate
from shardlab.show.schedule import draw_rows, side_by_side
from shardlab.show.stepper import snapshot_picture
from shardlab.show.style import BACKWARD, COMMUNICATION, ERROR, FORWARD, IDLE, INK, drawing, tint


def phases(p=4, m=8):
    result = simulate(generate("1f1b", p, m))
    warmups = [p - rank - 1 for rank in range(p)]
    # When each rank's steady state begins and ends.
    begins = [starts[warmup] for starts, warmup in zip(result.starts, warmups)]
    ends = [times[-1 - warmup] for times, warmup in zip(result.ends, warmups)]
    with drawing(9, 2.4) as figure:
        axes = figure.subplots()
        draw_rows(axes, result, result.makespan, letters=True)
        for border in begins, ends:
            times = [border[0], *(time for time in border for _ in range(2))]
            heights = [-1.1, *(rank + side for rank in range(p) for side in (-0.5, 0.5))]
            axes.plot(times, heights, color=INK, lw=2, clip_on=False, scaley=False)
        edges = [0, begins[0], ends[0], result.makespan]
        for name, left, right in zip(["warm-up", "steady state", "cool-down"], edges, edges[1:]):
            axes.text((left + right) / 2, -0.8, name, ha="center", va="center")
        axes.set_xlabel(
            "simulated time (F3 and B3 are the forward and backward passes of microbatch 3)"
        )
    return figure


def crossing():
    def box(axes, x, y, text, color, height=0.8):
        axes.add_patch(Rectangle((x, y - height / 2), 3, height, fc=color))
        axes.text(x + 1.5, y, text, ha="center", va="center")

    def arrow(axes, start, end, color):
        axes.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": color, "lw": 1.6})

    programs = (
        ["send activation 1", "receive gradient 0"],
        ["send gradient 0", "receive activation 1"],
    )
    with drawing(9, 2.1) as figure:
        apart, fused = figure.subplots(1, 2)
        for axes, title in (
            (apart, "Separate calls: both ranks block in send"),
            (fused, "Fused calls: one batch per rank"),
        ):
            axes.set(xlim=(-0.1, 7.7), ylim=(1.6, -1), title=title)
            axes.axis("off")
            for rank, (send, receive) in enumerate(programs):
                x = 4.6 * rank
                axes.text(x + 1.5, -0.6, f"rank {rank}", ha="center")
                if axes is apart:
                    box(axes, x, 0, send, tint(ERROR))
                    box(axes, x, 1, receive, IDLE)
                else:
                    box(axes, x, 0.5, f"{send}\n\n{receive}", tint(COMMUNICATION), height=1.8)
            arrow(axes, (3, 0.1), (4.6, 0.9), FORWARD)
            arrow(axes, (4.6, 0.1), (3, 0.9), BACKWARD)
    return figure


def main():
    save(phases(), "06_phases")
    save(crossing(), "06_crossing")
    save(snapshot_picture(3).figure, "06_stepper")
    save(side_by_side("gpipe", "1f1b").figure, "06_explorer")
