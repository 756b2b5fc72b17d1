"""Calling several layers on one input."""

from torch import Tensor, nn


def shared_input(x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Return `[layer(x) for layer in layers]`.

    Use it for layers that read the same input, such as q, k and v. Under tensor parallelism they
    then share one collective, where separate calls would need one each.
    """
    if forward_together := getattr(layers[0], "forward_together", None):
        return forward_together(x, layers)
    return [layer(x) for layer in layers]
