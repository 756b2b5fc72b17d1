"""Each collective's inputs and outputs, and animations of the tree, the ring and all-to-all."""

from collections.abc import Iterator

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from images.draw import animate, save
from images.draw.lesson_00 import arrow
from shardlab.show import style
from shardlab.show.network import all_reduce_plot
from shardlab.show.style import drawing, rank_color, tint

P = 4
Grid = list[list[set[int]]]  # for each rank and shard, the ranks whose values are summed in it


def cell(
    axes: Axes, x: float, y: float, terms: set[int], text: str = "", size: float = 0.9
) -> None:
    """A stripe for each rank whose numbers are in this shard."""
    for i, term in enumerate(sorted(terms)):
        width = size / len(terms)
        axes.add_patch(
            Rectangle((x + i * width, y), width, size, color=tint(rank_color(term), 0.6), lw=0)
        )
    edge = style.INK if terms else style.IDLE
    axes.add_patch(Rectangle((x, y), size, size, fill=False, edgecolor=edge, linewidth=0.6))
    axes.text(x + size / 2, y + size / 2, text, ha="center", va="center", size=9)


def overview() -> None:
    everyone = set(range(P))
    own = lambda r, i: {r}  # noqa: E731
    diagonal = lambda r, i: {r} if r == i else set()  # noqa: E731
    root = lambda r, i: {0} if r == 0 else set()  # noqa: E731
    cases = {
        "broadcast": (root, lambda r, i: {0}),
        "scatter": (root, lambda r, i: {0} if r == i else set()),
        "gather": (diagonal, lambda r, i: {i} if r == 0 else set()),
        "all-gather": (diagonal, lambda r, i: {i}),
        "reduce": (own, lambda r, i: everyone if r == 0 else set()),
        "reduce-scatter": (own, lambda r, i: everyone if r == i else set()),
        "all-reduce": (own, lambda r, i: everyone),
        "all-to-all": (own, lambda r, i: {i}),
    }
    with drawing(9.5, 2.9) as figure:
        for axes, (name, states) in zip(figure.subplots(2, 4).flat, cases.items()):
            for side, state in enumerate(states):
                for r in range(P):
                    for i in range(P):
                        shard = r if name == "all-to-all" and side else i
                        cell(
                            axes, 5.3 * side + i, r, state(r, i), "abcd"[shard] * bool(state(r, i))
                        )
            arrow(axes, (4.1, 1.95), (5.1, 1.95))
            axes.set(xlim=(-0.1, 11.4), ylim=(4, -0.1), title=name, aspect="equal", xticks=[])
            first = name in ("broadcast", "reduce")
            axes.set_yticks([r + 0.45 for r in range(P)], [f"rank {r}" * first for r in range(P)])
            axes.tick_params(length=0, labelsize=9)
            axes.spines[:].set_visible(False)
    save(figure, "01_collectives")


def frame(grid: Grid, labels: list[list[str]], moves: list[tuple], title: str) -> Figure:
    """`moves` are pairs of a source and a target, each a (rank, shard)."""
    with drawing(6.5, 3.4) as figure:
        axes = figure.subplots()
        for r in range(P):
            for i in range(P):
                cell(axes, 1.3 * i, 1.3 * r, grid[r][i], labels[r][i])
        for (r, i), (s, j) in moves:
            bend = 0.25 if abs(s - r) > 1 and i == j else 0
            look = {"arrowstyle": "-|>", "color": style.INK, "shrinkA": 9, "shrinkB": 9}
            look["connectionstyle"] = f"arc3,rad={bend}"
            ends = (1.3 * j + 0.45, 1.3 * s + 0.45), (1.3 * i + 0.45, 1.3 * r + 0.45)
            axes.annotate("", *ends, arrowprops=look)
        axes.set(xlim=(-0.2, 5.2), ylim=(5, -0.2), title=title)
        axes.set_xticks([1.3 * i + 0.45 for i in range(P)], [f"chunk {i}" for i in range(P)])
        axes.set_yticks([1.3 * r + 0.45 for r in range(P)], [f"rank {r}" for r in range(P)])
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    return figure


def ring(gather: bool) -> Iterator[Figure]:
    name = "All-gather" if gather else "Reduce-scatter"
    grid = [[{r} for _ in range(P)] for r in range(P)]
    if gather:
        grid = [[set(range(P)) if r == i else set() for i in range(P)] for r in range(P)]
    for step in range(P):
        sent = [(r, (r - step - (not gather)) % P) for r in range(P)] * (step < P - 1)
        labels = [["+".join(map(str, sorted(terms))) for terms in row] for row in grid]
        title = f"{name}, round {step + 1} of {P - 1}" if sent else f"{name}: done"
        yield frame(grid, labels, [((r, i), ((r + 1) % P, i)) for r, i in sent], title)
        for r, i in sent:
            grid[(r + 1) % P][i] = grid[(r + 1) % P][i] | grid[r][i]


def transpose() -> Iterator[Figure]:
    for done in range(P):
        # Shard i of rank r goes to rank i, which it reaches in round (i - r) mod p.
        there = [[(i - r) % P <= done for i in range(P)] for r in range(P)]
        with drawing(8, 2.9) as figure:
            title = (
                f"All-to-all, round {done} of {P - 1}: rank r sends to r + {done}"
                if done
                else "All-to-all"
            )
            figure.suptitle(title, x=0.02, ha="left", size=11)
            for axes, side in zip(figure.subplots(1, 2), ("not yet sent", "received")):
                for r in range(P):
                    for i in range(P):
                        a, b = (i, r) if side == "received" else (r, i)
                        shown = there[a][b] == (side == "received")
                        cell(axes, i, r, {a} if shown else set(), f"{a} → {b}" * shown)
                axes.set(xlim=(-0.1, 4), ylim=(4, -0.1), xlabel=side, xticks=[])
                axes.set_yticks([r + 0.45 for r in range(P)], [f"rank {r}" for r in range(P)])
                axes.tick_params(length=0)
                axes.spines[:].set_visible(False)
        yield figure


def tree() -> Iterator[Figure]:
    for done in range(4):
        with drawing(7, 2.8) as figure:
            axes = figure.subplots()
            for step in range(done + 1):
                for rank in range(8):
                    cell(axes, rank - 0.25, step - 0.25, {0} if rank < 2**step else set(), size=0.5)
                for rank in range(2**step // 2):
                    arrow(axes, (rank, step - 0.75), (rank + 2**step // 2, step - 0.25))
            axes.set(xlim=(-0.5, 7.5), ylim=(3.4, -0.4))
            axes.set_title(f"Tree broadcast: {2**done} of 8 ranks have the tensor")
            axes.set_xticks(range(8), [f"rank {rank}" for rank in range(8)])
            axes.set_yticks(range(4), ["start", "round 1", "round 2", "round 3"])
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
        yield figure


def main() -> None:
    overview()
    animate(tree(), "01_tree", 1.2)
    animate(ring(gather=False), "01_reduce_scatter", 2.5)
    animate(ring(gather=True), "01_all_gather", 2)
    animate(transpose(), "01_all_to_all", 2)
    save(all_reduce_plot(64, 5, 50).figure, "01_ring_or_tree")
