"""How a document mask changes each rank's number of attention scores under zigzag sharding."""

import ipywidgets
import numpy as np
from matplotlib.colors import ListedColormap

from shardlab.show.style import GUIDE, NEUTRAL, Picture, drawing, rank_color
from shardlab.show.widgets import explorer, powers_of_two

_TOKENS = 256


def document_work(documents: int = 4, ranks: int = 4, seed: int = 0) -> Picture:
    """Plot the mask and each rank's work. `seed` chooses the document boundaries."""
    tokens = np.arange(_TOKENS)
    starts = np.sort(np.random.default_rng(seed).choice(tokens[1:], documents - 1, replace=False))
    document = np.searchsorted(starts, tokens, side="right")
    visible = np.tril(document[:, None] == document)
    chunk = tokens * 2 * ranks // _TOKENS
    holder = np.minimum(chunk, 2 * ranks - 1 - chunk)
    causal = _TOKENS * (_TOKENS + 1) / 2 / ranks  # a rank's scores if the sequence is one document
    work = 100 * np.bincount(holder, visible.sum(1)) / causal
    colors = [rank_color(rank) for rank in range(ranks)]
    busiest = f"the busiest rank has {work.max() / work.mean():.2f}× the mean"
    with drawing(8, 3.4) as figure:
        mask, bars = figure.subplots(1, 2)
        shades = ListedColormap([NEUTRAL, *colors])
        mask.imshow(visible * (holder[:, None] + 1), shades, vmax=ranks, interpolation="nearest")
        mask.set(xlabel="key index", ylabel="query index")
        mask.set_title("Visible scores, by the query's rank")
        bars.bar([str(rank) for rank in range(ranks)], work, color=colors)
        bars.axhline(work.mean(), color=GUIDE, linestyle="--", linewidth=1)
        bars.set(xlabel="rank", ylabel="scores, as % of one long document", ylim=(0, 105))
        bars.set_title(busiest.capitalize())
    alt = f"With {documents} documents on {ranks} ranks, {work.mean():.0f}% of the scores are left"
    return Picture(figure, f"{alt}, and {busiest}.")


def document_work_explorer() -> ipywidgets.VBox:
    """Explore each rank's attention scores under a document mask."""
    ranks = powers_of_two("ranks", 4, 2, 8)
    return explorer(document_work, documents=(4, 1, 16), ranks=ranks, seed=(0, 0, 9))
