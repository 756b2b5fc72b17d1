"""Eight layers on two ranks, and a still of the explorer."""

from images.draw import save
from images.draw.routes import draw_routes
from shardlab.show.schedule import side_by_side
from shardlab.show.style import drawing


def placement():
    with drawing(9, 1.7) as figure:
        for axes, v in zip(figure.subplots(1, 3), [1, 2, 4]):
            size = 4 // v
            labels = [
                f"{s * size}–{s * size + size - 1}" if size > 1 else str(s) for s in range(2 * v)
            ]
            boundaries = f"{2 * v - 1} stage {'boundaries' if v > 1 else 'boundary'}"
            draw_routes(axes, f"v = {v}: {boundaries}", [[0, 1] * v], labels)
    return figure


def main():
    save(placement(), "08_placement")
    save(side_by_side("interleaved", "looped-bfs", latency=0.25).figure, "08_explorer")
