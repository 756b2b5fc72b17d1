"""Counting the arithmetic in a training step, to compare a real step with an emulated one.

The emulator has no values, so it cannot show that a step is right. It can show that the step does
the operations that any right step of that model and batch has to do.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from shardlab.model import Config
from shardlab.torch_private import DispatchMode, operator_arguments, operator_name

MATMUL, GELU, NORM, SOFTMAX, ADAM = "matmul", "GELU", "LayerNorm", "softmax", "Adam"
_BY_ELEMENTS = {
    "gelu_backward": GELU,  # recomputation repeats the forward pass, but not the backward pass
    "native_layer_norm_backward": NORM,
    "exp": SOFTMAX,
    "_log_softmax": SOFTMAX,
    "logsumexp": SOFTMAX,
    # Adam takes one square root for each parameter, however it is written.
    **dict.fromkeys(("sqrt", "rsqrt", "_fused_adam", "_fused_adamw"), ADAM),
}


class Requirement(NamedTuple):
    amount: float  # on all the ranks together
    what: str
    hint: str


def _attention_flops(name: str, named: Mapping[str, Any]) -> float:
    """Return attention's minimum FLOPs: half of the scores if causal, and no recomputation."""
    query, key = named["query"], named["key"]
    forward = 4 * query.numel() * key.size(-2) / (2 if named.get("is_causal") else 1)
    return 2 * forward if name.endswith("backward") else forward


class CountWork(DispatchMode):
    """Counts work by kind: FLOPs for matmuls, and elements for the other kinds."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = operator_name(func).removeprefix("_foreach_").removesuffix("_")
        if func.namespace != "aten":
            return result
        if name == "pow" and isinstance(args[1], float) and abs(args[1]) == 0.5:
            name = "sqrt"
        if name.startswith("_scaled_dot_product"):
            names = (argument.name for argument in operator_arguments(func))
            named = dict(zip(names, args)) | (kwargs or {})
            self.counts[MATMUL] += int(_attention_flops(name, named))
        elif formula := flop_registry.get(getattr(torch.ops.aten, name, None)):
            self.counts[MATMUL] += formula(*args, **(kwargs or {}), out_val=result)
        elif name in _BY_ELEMENTS:
            tensors = [args[0]] if isinstance(args[0], torch.Tensor) else args[0]
            self.counts[_BY_ELEMENTS[name]] += sum(tensor.numel() for tensor in tensors)
        return result


def required(config: Config, rows: int) -> dict[str, Requirement]:
    """Return the work that one step of a GPT on `rows` full sequences must do."""
    tokens, hidden, layers = rows * config.positions, config.width, config.layers
    per_token = (12 * layers * hidden + config.vocab + layers * config.positions) * hidden
    everything = "Every token of the batch must go through every layer, forward and backward."
    every_weight = "Every step must update every weight."
    return {
        MATMUL: Requirement(6 * per_token * tokens, "matmul FLOPs", everything),
        GELU: Requirement(4 * hidden * layers * tokens, "GELU elements", everything),
        NORM: Requirement((2 * layers + 1) * hidden * tokens, "LayerNorm elements", everything),
        SOFTMAX: Requirement(config.vocab * tokens, "softmax elements", everything),
        ADAM: Requirement(config.parameters, "Adam updates", every_weight),
    }
