"""Explorers for the strategies that shard a layer. Only `plot_loads` draws measured data."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets
import numpy as np
from matplotlib.colors import ListedColormap

from shardlab.show import style
from shardlab.show.style import GUIDE, PALETTE, Picture, drawing, rank_color, tint
from shardlab.show.widgets import explorer, steps

_HIDDEN_SIZES = [12288, 768, 2048, 4096, 8192, 20480]
_PER_NODE, _NVLINK, _NIC = 8, 300, 25  # A100s in a node, and the GB/s of their two kinds of link


def ring_rate(ranks: int, nics: int) -> float:
    """Return the GB/s of a ring all-reduce on nodes with 8 A100s and `nics` network cards.

    Across nodes, NCCL runs several rings at once, so that every card carries part of the tensor.
    """
    return _NVLINK if ranks <= _PER_NODE else min(_NVLINK, nics * _NIC)


def tensor_cost(hidden_size: int = 12288, tflops: int = 220) -> Picture:
    """How a block's time in 16 bits divides into matmuls and all-reduces, on two kinds of node."""
    sizes = np.array([1, 2, 4, 8, 16, 32])
    labels = [str(size) for size in sizes]
    flops = 6 * 12 * hidden_size**2  # per token, forward and backward through 12h² weights
    compute = flops / sizes / (tflops * 1e12)  # seconds per token
    all_reduce = 2 * (sizes - 1) / sizes * 2 * hidden_size  # bytes per token, at 2 per number
    sent = 4 * all_reduce  # two going forward, and two going back
    nodes, on_two_nodes = {8: "8 NICs per node", 1: "1 NIC per node"}, []
    with drawing(8, 3.5) as figure:
        panels = figure.subplots(1, 2, sharey=True)
        for axes, (nics, name) in zip(panels, nodes.items()):
            rates = np.array([ring_rate(size, nics) for size in sizes])
            total = compute + sent / (rates * 1e9)
            percent = 100 * compute / total
            matmuls = axes.bar(labels, percent, color=style.COMPUTE)
            reduces = axes.bar(labels, 100 - percent, bottom=percent, color=style.COMMUNICATION)
            axes.bar_label(reduces, [f"{compute[0] / time:.1f}×" for time in total])
            axes.set(xlabel=f"tensor-parallel ranks ({_PER_NODE} fill a node)", ylim=(0, 110))
            axes.set_title(f"{name}: {rates[-1]:.0f} GB/s across nodes", fontsize=10)
            on_two_nodes.append(f"{100 - percent[sizes == 2 * _PER_NODE].item():.0f}% with {name}")
        panels[0].set_ylabel("% of a block's time")
        figure.suptitle("By formula. Above each bar: the speed-up over one GPU.", fontsize=10)
        names = ["matmuls", "4 all-reduces"]
        figure.legend([matmuls, reduces], names, loc="outside lower center", ncols=2)
    alt = f"On two nodes, the all-reduces' share of a block's time is {' and '.join(on_two_nodes)}."
    return Picture(figure, alt)


def tensor_cost_explorer() -> ipywidgets.VBox:
    """Explore the time of a block's matmuls against that of its all-reduces."""
    return explorer(tensor_cost, hidden_size=_HIDDEN_SIZES, tflops=(220, 20, 800, 20))


def activation_memory(
    ranks: int = 8, sequence: int = 2048, hidden_size: int = 12288, stored_scores: bool = True
) -> Picture:
    """What a block saves for one sequence by Korthikanti et al.'s count, with heads of 128."""
    unit = sequence * hidden_size / 1e6
    scores = 5 * sequence / 128 if stored_scores else 0  # 5as/h, where h/a is 128
    parts = {
        "outside the regions": (PALETTE[1], np.array([10, 10, 10 / ranks])),
        "inside the regions": (PALETTE[0], 24 / np.array([1, ranks, ranks])),
        "attention scores": (PALETTE[2], scores / np.array([1, ranks, ranks])),
    }
    with drawing(7.5, 2.6) as figure:
        axes, left = figure.subplots(), np.zeros(3)
        for name, (color, sizes) in parts.items():
            rows = ["one device", f"TP on {ranks} ranks", "TP + SP"]
            bars = axes.barh(rows, sizes * unit, left=left, color=color, label=name)
            left = left + sizes * unit
        axes.bar_label(bars, [f" {total:,.0f}" for total in left])
        axes.invert_yaxis()
        axes.set(xlabel="MB per rank, for one block and one sequence", xlim=(0, 1.12 * left[0]))
        figure.legend(loc="outside upper center", ncols=3)
    return Picture(figure, "Saved activations on one device, with TP, and with TP and SP.")


def activation_memory_explorer() -> ipywidgets.VBox:
    """Explore the activations that a block saves under tensor and sequence parallelism."""
    return explorer(
        activation_memory,
        ranks=[8, 1, 2, 4, 16],
        sequence=(2048, 512, 16384, 512),
        hidden_size=_HIDDEN_SIZES,
        stored_scores=True,
    )


def plot_causal_work(shards: Sequence[Sequence[int]]) -> Picture:
    """Plot the causal mask, colored by rank, and the number of scores that each rank computes.

    `shards[r]` lists the positions that rank r holds.
    """
    length, ranks = max(max(shard) for shard in shards) + 1, range(len(shards))
    owner = np.full((length, length), np.nan)
    for rank, shard in enumerate(shards):
        for position in shard:
            owner[position, : position + 1] = rank
    work = [sum(position + 1 for position in shard) for shard in shards]
    colors = [rank_color(rank) for rank in ranks]
    with drawing(7.5, 3.2) as figure:
        mask, bars = figure.subplots(1, 2, width_ratios=(1, 1.3))
        mask.imshow(owner, cmap=ListedColormap(colors), vmin=-0.5, vmax=len(shards) - 0.5)
        mask.set(xlabel="key position", ylabel="query position", title="Who computes each score")
        bars.bar_label(bars.bar([str(rank) for rank in ranks], work, color=colors))
        bars.set(xlabel="rank", ylabel="scores")
        bars.set_title(f"The busiest rank has {max(work) / np.mean(work):.2f}× the mean")
        bars.margins(y=0.1)
    return Picture(figure, f"The causal mask colored by rank. The ranks compute {work} scores.")


def causal_work(ranks: int = 4, zigzag: bool = False) -> Picture:
    chunks = np.arange(8 * ranks).reshape(2 * ranks, -1)
    paired = np.hstack([chunks[:ranks], chunks[ranks:][::-1]])  # the first with the last, and so on
    return plot_causal_work((paired if zigzag else chunks.reshape(ranks, -1)).tolist())


def causal_work_explorer(layout: Callable[[int, int], Any] | None = None) -> ipywidgets.VBox:
    """Compare consecutive shards with zigzag shards, or with those of `layout(length, ranks)`."""
    if layout is None:
        return explorer(causal_work, ranks=(4, 2, 8), zigzag=False)

    def draw(ranks: int, your_layout: bool) -> Picture:
        if not your_layout:
            return causal_work(ranks)
        return plot_causal_work(np.asarray(layout(8 * ranks, ranks)).tolist())

    return explorer(draw, ranks=(4, 2, 8), your_layout=False)


def plot_loads(loads: Sequence[float], placement: Sequence[Sequence[int]]) -> Picture:
    """Each rank's assignments, stacked by expert. `placement[r]` lists the experts on rank r."""
    totals = [sum(loads[expert] for expert in experts) for experts in placement]
    with drawing(7.5, 0.9 + 0.45 * len(placement)) as figure:
        axes = figure.subplots()
        for rank, experts in enumerate(placement):
            sizes = np.array([loads[expert] for expert in experts])
            color, left = tint(rank_color(rank), 0.55), sizes.cumsum() - sizes
            bars = axes.barh(f"rank {rank}", sizes, left=left, color=color, edgecolor="white")
            names = [str(e) if loads[e] > max(totals) / 40 else "" for e in experts]
            axes.bar_label(bars, names, label_type="center")
        axes.axvline(sum(totals) / len(totals), color=GUIDE, linestyle="--", linewidth=1)
        axes.invert_yaxis()
        axes.set_xlabel("assignments (numbers are experts; the dashed line is the mean)")
        axes.set_title(f"The busiest rank has {max(totals) / np.mean(totals):.2f}× the mean")
    return Picture(figure, f"The experts' loads, stacked by rank, add up to {totals}.")


def expert_load(skew: float = 0.8, capacity: float = 1.25) -> Picture:
    """16 experts share 4,096 assignments by Zipf's law, with that exponent."""
    weights = np.arange(1.0, 17) ** -skew
    loads, limit = 4096 * weights / weights.sum(), math.ceil(capacity * 4096 / 16)
    kept = loads.clip(max=limit)
    excess = loads - kept
    with drawing(7.5, 3) as figure:
        axes = figure.subplots()
        axes.bar(range(16), kept, color=style.ACTIVATIONS, label="kept")
        axes.bar(range(16), excess, bottom=kept, color=style.ERROR, hatch="//", label="dropped")
        axes.axhline(limit, color=GUIDE, linestyle="--", linewidth=1, label="capacity")
        axes.set(xlabel="expert, busiest first", ylabel="assignments", xticks=range(16))
        dropped, empty = max(0, 1 - kept.sum() / 4096), 1 - kept.sum() / (16 * limit)
        axes.set_title(
            f"{dropped:.0%} of assignments are dropped; {empty:.0%} of the capacity is unused"
        )
        axes.legend()
    alt = f"Assignments per expert against the capacity: {dropped:.0%} are dropped."
    return Picture(figure, alt)


def expert_load_explorer() -> ipywidgets.VBox:
    """Explore how many token-expert assignments a capacity factor drops."""
    factor = steps("capacity factor", [quarters / 4 for quarters in range(4, 25)], 1.25)
    return explorer(expert_load, skew=(0.8, 0.0, 2.0, 0.1), capacity=factor)
