"""How many copies of a token cross the network on their way to its experts, by formula."""

import ipywidgets
import numpy as np

from shardlab.show.style import Picture, drawing
from shardlab.show.widgets import explorer


def crossing_plot(top_k: int = 8, limit: int = 4) -> Picture:
    """Plot the copies against the nodes, if experts are chosen uniformly and independently."""
    nodes = np.arange(1, 17)
    away = (nodes - 1) / nodes  # the chance that a node is not the token's own
    visited = nodes * (1 - away**top_k)
    copies = {
        "one copy per assignment": top_k * away,
        "one copy per node": visited * away,
        f"one copy per node, at most {limit} nodes": np.minimum(visited, limit) * away,
    }
    with drawing(8, 3.1) as figure:
        axes = figure.subplots()
        for (name, counts), look in zip(copies.items(), ("o-", "s--", "^-.")):
            axes.plot(nodes, counts, look, label=name, markersize=4)
        axes.set(xlabel="nodes that hold the experts", ylabel="copies that cross the network")
        axes.set(xticks=nodes, ylim=(0, 16), title=f"By formula, for a token with {top_k} experts")
        axes.legend(loc="upper left")
    on_eight = ", ".join(f"{counts[7]:.1f} with {name}" for name, counts in copies.items())
    return Picture(figure, f"The copies of a token that cross between 8 nodes: {on_eight}.")


def crossing_explorer() -> ipywidgets.VBox:
    """Explore how many copies of a token cross the network on the way to its experts."""
    return explorer(crossing_plot, top_k=(8, 1, 16), limit=(4, 1, 8))
