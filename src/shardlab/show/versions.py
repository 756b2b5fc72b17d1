"""The version of the weights that each action uses, in a pipeline that is never flushed."""

from collections.abc import Callable
from itertools import chain

from matplotlib.patches import Patch

from shardlab.errors import InputError
from shardlab.schedule import Action, Simulation, generate, simulate
from shardlab.show.schedule import WIDTH, draw_rows
from shardlab.show.style import PALETTE, Picture, drawing, tint


def _stashed_versions(
    result: Simulation, rank: int, versions: list[int], m: int, time: float
) -> list[int]:
    """The rank's newest version at that time, and the older ones that a backward still needs."""
    slots = zip(result.schedule.rows[rank], result.ends[rank])
    backwards = sum(slot[0].kind == "B" and end <= time for slot, end in slots)
    newest = backwards // m
    return sorted({newest, *(used for used in versions[backwards:] if used <= newest)})


def version_timeline(
    version: Callable[[int, int], int],
    ranks: int,
    microbatches: int,
    m: int = 1,
    until: float | None = None,
    title: str = "",
) -> Picture:
    """Draw 1F1B, colored by `version(microbatch, rank)`. A stage updates every m microbatches.

    With `until`, it stops at that time and lists the versions that each rank then holds.
    """
    result = simulate(generate("1f1b", ranks, microbatches))
    versions = [[version(i, rank) for i in range(microbatches)] for rank in range(ranks)]
    for used in chain(*versions):
        if not isinstance(used, int) or not 0 <= used <= microbatches:
            raise InputError(f"a version is a count of updates, such as 0 or 1, not {used!r:.40}")

    def color(used: int) -> str:
        return tint(PALETTE[used % len(PALETTE)], 0.55)

    def paint(action: Action) -> str:
        return color(versions[action.stage][action.microbatch])

    with drawing(WIDTH, 0.32 * ranks + 1.25) as figure:
        axes = figure.subplots()
        draw_rows(axes, result, result.makespan, until, paint, letters=True)
        axes.set_title(title)
        axes.set_xlabel("simulated time (F forward, B backward; numbers are microbatches)")
        shown = sorted(set(chain(*versions)))[: len(PALETTE)]
        keys = [Patch(fc=color(used), label=f"version {used}") for used in shown]
        figure.legend(handles=keys, loc="outside lower center", ncols=8, fontsize=8, handlelength=1)
        if until is not None:
            side = axes.get_yaxis_transform()
            for rank in range(ranks):
                held = " ".join(map(str, _stashed_versions(result, rank, versions[rank], m, until)))
                text = f"holds {held}".ljust(6 + 2 * ranks)
                axes.text(1.01, rank, text, va="center", size=9, family="monospace", transform=side)
    rows = "; ".join(f"rank {rank} sees {row}" for rank, row in enumerate(versions))
    return Picture(figure, f"1F1B colored by weight version. By microbatch, {rows}.")
