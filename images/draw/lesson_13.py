from images.draw import save
from images.draw.shapes import REPLICATED, arrow, box, canvas, held_by, write_text
from shardlab.show.slices import expert_load
from shardlab.show.style import GUIDE, INK, drawing


def router():
    probabilities = [0.05, 0.55, 0.10, 0.30]
    with drawing(7.5, 2.6) as figure:
        axes = canvas(figure, 24, 8.2)
        box(axes, 0.3, 3.3, 2.6, 1.4, REPLICATED, "token")
        box(axes, 4.3, 3.3, 2.8, 1.4, REPLICATED, "router")
        box(axes, 20.8, 3.3, 3, 1.4, REPLICATED, "output")
        arrow(axes, (2.9, 4), (4.3, 4))
        for expert, probability in enumerate(probabilities):
            y, chosen = 0.3 + 2 * expert, probability > 0.2
            color = held_by(expert // 2) if chosen else REPLICATED
            box(axes, 10.6, y, 6, 1.4, color, f"expert {expert}, on rank {expert // 2}", size=9)
            write_text(axes, 9.7, y + 0.7, f"{probability:.2f}", color=INK if chosen else GUIDE)
            if chosen:
                arrow(axes, (7.1, 4), (8.9, y + 0.7))
                write_text(axes, 17.9, y + 0.7, f"× {probability:.2f}")
                arrow(axes, (19.1, y + 0.7), (20.8, 4))
    return figure


def dispatch_and_combine():
    """Eight tokens with one choice each, from their ranks to their experts and home again."""
    start = [[("a", 2), ("b", 0), ("c", 3), ("d", 2)], [("e", 1), ("f", 3), ("g", 2), ("h", 0)]]
    ordered = [sorted(rows, key=lambda row: row[1]) for rows in start]
    arrived = [[row for rows in ordered for row in rows if row[1] // 2 == r] for r in range(2)]
    grouped = [sorted(rows, key=lambda row: row[1]) for rows in arrived]
    stages = [start, ordered, arrived, grouped, arrived, ordered, start]
    steps = ["sort by\nexpert", "all-to-all\n(dispatch)", "sort by\nexpert"]
    steps += ["run experts,\nunsort", "all-to-all\n(combine)", "unsort,\napply gates"]
    with drawing(9.5, 4.1) as figure:
        axes, before = canvas(figure, 34, 14.6), {}
        for stage, ranks in enumerate(stages):
            x, places = 3.2 + 4.7 * stage, {}
            for rank, rows in enumerate(ranks):
                for index, (token, expert) in enumerate(rows):
                    y = 2.2 + 5.4 * rank + index
                    text = f"{token}→{expert}" if stage < 4 else f"{token}′"
                    box(axes, x, y, 2.2, 1, held_by(expert // 2), text, size=9)
                    places[token] = y + 0.5
            for token, y in before.items():
                arrow(axes, (x - 2.5, y), (x, places[token]), color=GUIDE)
            if stage:
                write_text(axes, x - 1.25, 1, steps[stage - 1], size=9)
            before = places
        for rank in range(2):
            write_text(axes, 1.4, 4.2 + 5.4 * rank, f"rank {rank}", weight="bold")
        axes.axhline(6.9, color=GUIDE, linestyle=":", linewidth=1)
        note = "a→2: token a chose expert 2. Rank 0 holds experts 0 and 1, rank 1 holds 2 and 3."
        write_text(axes, 17, 13.7, note)
    return figure


def main():
    save(router(), "13_router")
    save(dispatch_and_combine(), "13_journey")
    save(expert_load().figure, "13_load")
