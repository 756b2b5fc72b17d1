"""Memory under each of ZeRO's stages: by the formula, and as ranks measured it."""

from collections.abc import Mapping

import ipywidgets

from shardlab.parallel.zero import state_bytes
from shardlab.show import style
from shardlab.show.style import Picture, drawing
from shardlab.show.trace import first_sample, format_amount, memory_unit
from shardlab.show.widgets import explorer, powers_of_two
from shardlab.trace import Trace

PARTS = {"weights": style.WEIGHTS, "gradients": style.GRADIENTS, "optimizer state": style.OPTIMIZER}
STAGE_NAMES = ("data parallel", "stage 1", "stage 2", "stage 3")  # Each ZeRO stage's label.
_BYTES_PER_PARAMETER = {"2 + 2 + 12": (2, 2, 12), "2 + 4 + 12": (2, 4, 12), "4 + 4 + 8": (4, 4, 8)}


def stage_plot(billions: float = 7.5, ranks: int = 64, bytes_each: str = "2 + 2 + 12") -> Picture:
    weights, gradients, optimizer = _BYTES_PER_PARAMETER[bytes_each]
    alone = [(weights, 0, 0), (0, gradients, 0), (0, 0, optimizer)]
    with drawing(8, 2.7) as figure:
        axes, totals = figure.subplots(), [0.0] * 4
        for (part, color), part_bytes in zip(PARTS.items(), alone):
            sizes = [state_bytes(billions, ranks, stage, part_bytes) for stage in range(4)]
            bars = axes.barh(STAGE_NAMES, sizes, left=totals, color=color, label=part)
            totals = [total + size for total, size in zip(totals, sizes)]
        axes.bar_label(bars, [f"{total:,.1f} GB" for total in totals], padding=4)
        axes.axvline(80, color=style.GUIDE, linestyle=":", label="an 80 GB GPU")
        axes.set(xlabel="model state on each rank (GB), by the formula")
        axes.set(xlim=(0, 1.15 * max(totals[0], 80)), ylim=(3.6, -0.6))
        axes.set_title(f"{billions:g} billion parameters on {ranks:,} ranks")
        figure.legend(loc="outside right center")
    each = ", ".join(f"{name} {total:.1f} GB" for name, total in zip(STAGE_NAMES, totals))
    return Picture(figure, f"Model state on each rank: {each}.")


def zero_explorer() -> ipywidgets.VBox:
    """Explore the memory for model state under each ZeRO stage."""
    ranks = powers_of_two("ranks", 64, 1, 4096)
    sizes = list(_BYTES_PER_PARAMETER)
    return explorer(stage_plot, billions=(7.5, 0.5, 100, 0.5), ranks=ranks, bytes_each=sizes)


def memory_panels(traces: Mapping[str, Trace]) -> Picture:
    """Plot each rank's live tensors in several runs, on one scale, with rank 0's spans marked."""
    unit, name = memory_unit(max(1e6, *(max(trace.peak_memory) for trace in traces.values())))
    peaks = {
        title: f"{format_amount(t, max(t.peak_memory) / unit)} {name}"
        for title, t in traces.items()
    }
    with drawing(max(8, 2.2 * len(traces) + 1), 3) as figure:
        panels = figure.subplots(1, len(traces), sharey=True, squeeze=False)[0]
        for axes, (title, trace) in zip(panels, traces.items()):
            first = first_sample(trace)
            for span in trace.spans[0]:
                if color := style.PASS_COLORS.get(span.name):
                    start, end = (1e3 * (time - first) for time in (span.start, span.end))
                    axes.axvspan(start, end, color=style.tint(color, 0.2), label=span.name)
            for rank in trace.roles:
                points = trace.memory[rank]
                times, live = [1e3 * (t - first) for t, _ in points], [n / unit for _, n in points]
                color = style.INK if rank == 0 else style.rank_color(rank + 1)
                axes.step(times, live, where="post", lw=0.9, color=color, label=f"rank {rank}")
            axes.set_title(f"{title}\npeak {peaks[title]}")
            axes.set_xlabel("emulated time (ms)" if trace.emulated else "time (ms)")
        kinds = ["emulated" if trace.emulated else "measured" for trace in traces.values()]
        how = " or ".join(dict.fromkeys(kinds))
        panels[0].set(ylabel=f"live tensors ({name}), {how}", ylim=(0, None))
        handles, labels = panels[0].get_legend_handles_labels()
        keys = dict(zip(labels, handles))  # each label once
        figure.legend(keys.values(), keys, loc="outside lower center", ncols=6)
    each = ", ".join(f"{title} {peak}" for title, peak in peaks.items())
    return Picture(figure, f"Each rank's memory through a step, {how}. The peaks are: {each}.")
