"""GPT-2 split into four stages, and the idle devices of one batch's trip through them."""

import torch
from matplotlib.patches import Rectangle

from images.draw import animate, save
from shardlab.model import GPT, Config
from shardlab.parallel.partition import cut
from shardlab.schedule import generate, simulate
from shardlab.show.schedule import draw_rows
from shardlab.show.style import BACKWARD, FORWARD, GUIDE, IDLE, INK, NEUTRAL, WEIGHTS, drawing, tint


def arrow(axes, start, end, color, **style):
    axes.annotate(
        "", end, start, arrowprops={"arrowstyle": "-|>", "color": color, "lw": 1.8, **style}
    )


def stages():
    with torch.device("meta"):
        model = GPT(Config(50257, 1024, 12, 768, 12, tied=False))
    with drawing(9, 2.9) as figure:
        axes = figure.subplots()
        axes.set(xlim=(-0.3, 20.5), ylim=(-1.5, 4.3))
        axes.axis("off")
        left = 0.0
        for rank, stage in enumerate(cut(model, [4, 3, 3, 4])):
            names = [f"block {name}" for name, _ in stage.blocks.named_children()]
            names = ["embedding"] * (rank == 0) + names + ["head"] * (rank == 3)
            width = len(names) + 0.3
            axes.add_patch(Rectangle((left, 0), width, 2.8, fc=NEUTRAL, ec=GUIDE))
            for i, name in enumerate(names):
                color = tint(WEIGHTS, 0.25 if "block" in name else 0.6)
                axes.add_patch(Rectangle((left + 0.22 + i, 0.2), 0.86, 2.4, fc=color))
                axes.text(left + 0.65 + i, 1.4, name, rotation=90, ha="center", va="center")
            size = sum(param.numel() for param in stage.parameters())
            label = f"stage {rank}, on rank {rank}\n{size / 1e6:.1f} M parameters"
            axes.text(left + width / 2, -0.2, label, ha="center", va="top")
            left += width
            if rank < 3:
                arrow(axes, (left, 1.9), (left + 1.65, 1.9), FORWARD)
                arrow(axes, (left + 1.65, 0.9), (left, 0.9), BACKWARD)
                axes.text(left + 0.82, 2.1, "activation", ha="center", size=8)
                axes.text(left + 0.82, 0.45, "gradient", ha="center", size=8)
                left += 1.65
        axes.plot([0.65, 0.65, left - 0.65, left - 0.65], [2.6, 3.4, 3.4, 2.6], "--", color=WEIGHTS)
        axes.text(left / 2, 3.55, "GPT-2 uses one matrix for both", ha="center")
    return figure


def idle(time):
    result = simulate(generate("naive", 4, 1))
    with drawing(8, 3.4) as figure:
        devices, rows = figure.subplots(2, 1, height_ratios=[1, 1.5])
        devices.set(xlim=(0, 4), ylim=(0, 1), title="One rank works while three are idle")
        devices.axis("off")
        for rank in range(4):
            spans = zip(["forward", "backward"], result.starts[rank], result.ends[rank])
            doing = next((name for name, start, end in spans if start < time <= end), "idle")
            color = {"forward": tint(FORWARD), "backward": tint(BACKWARD), "idle": IDLE}[doing]
            devices.add_patch(Rectangle((rank + 0.08, 0.1), 0.84, 0.8, fc=color, ec=GUIDE))
            ink = GUIDE if doing == "idle" else INK
            devices.text(rank + 0.5, 0.5, f"rank {rank}\n{doing}", ha="center", va="center", c=ink)
        draw_rows(rows, result, result.makespan, until=time)
        rows.set_xlabel("simulated time (a forward pass takes 1, and a backward pass takes 2)")
    return figure


def main():
    save(stages(), "04_stages")
    animate(map(idle, range(1, 13)), "04_idle", seconds=0.6)
