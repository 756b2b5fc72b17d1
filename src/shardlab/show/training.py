"""A run's loss curve."""

from collections.abc import Mapping, Sequence

from matplotlib.ticker import MaxNLocator

from shardlab.show.style import Picture, drawing


def loss_plot(
    curves: Mapping[str, Sequence[float]], evaluated: Mapping[int, float] | None = None
) -> Picture:
    """One line for each run, from step 1. Later lines are thinner, so that equal runs all show.

    `evaluated` is the loss on other text, by step.
    """
    with drawing(7, 3) as figure:
        axes = figure.subplots()
        for number, (label, losses) in enumerate(curves.items()):
            width = 1.2 + 1.2 * (len(curves) - 1 - number)
            marker = "o" if len(losses) == 1 else None
            steps = range(1, len(losses) + 1)
            axes.plot(steps, losses, label=label, linewidth=width, marker=marker)
        if evaluated:
            axes.plot(list(evaluated), list(evaluated.values()), "s--", label="evaluation")
        axes.set(xlabel="step", ylabel="loss (nats per token)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    drawn = {**curves, "evaluation": list((evaluated or {}).values())}
    ends = (f"{label} from {c[0]:.2f} to {c[-1]:.2f}" for label, c in drawn.items() if len(c))
    return Picture(figure, f"Loss against step: {'; '.join(ends)}.")
