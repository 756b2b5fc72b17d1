"""Partitioning a model into pipeline stages.

A model's layers are `embed`, each of `blocks`, and `head`, in that order. A *balance* is the number
of layers in each stage. For GPT-2's 12 blocks, [4, 3, 3, 4] gives each stage three blocks.
"""

import time
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardlab.errors import InputError
from shardlab.model import GPT, token_loss
from shardlab.parallel.engine.layer_context import call_with_context
from shardlab.parallel.split_backward import SplitBackward
from shardlab.schedule import Costs


class Stage(nn.Module):
    """The layers of `model` from `start` to `stop`. Their parameters keep their names.

    With `recompute`, each block keeps only its input and runs again during backward.
    """

    def __init__(self, model: Any, start: int, stop: int, recompute: bool = False) -> None:
        super().__init__()
        self.config, self.recompute = getattr(model, "config", None), recompute
        blocks = [(str(i), block) for i, block in enumerate(model.blocks) if start <= i + 1 < stop]
        self.embed = model.embed if start == 0 else None
        self.blocks = nn.Sequential(OrderedDict(blocks))
        self.head = model.head if stop == len(model.blocks) + 2 else None
        shared = set(model.embed.parameters()) & set(model.head.parameters())
        self._tied_name = next((name for name, p in self.named_parameters() if p in shared), None)

    @property
    def tied(self) -> Tensor | None:
        """This stage's copy of the weight that the embedding and the head share."""
        return self.get_parameter(self._tied_name) if self._tied_name else None

    def forward(self, x: Tensor, positions: Tensor | None = None, **context: Tensor) -> Tensor:
        """Each layer gets those of `positions` and `context` that its `forward` accepts."""
        run = partial(call_with_context, positions=positions, **context)
        if self.embed is not None:
            x = run(self.embed, x)
        for block in self.blocks:
            x = checkpoint(run, block, x, use_reentrant=False) if self.recompute else run(block, x)
        return x if self.head is None else run(self.head, x)


def cut(model: Any, balance: Sequence[int], recompute: bool = False) -> list[nn.Module]:
    """Split a model into stages with `balance` layers each. The stages share its parameters.

    The model may be on `meta`. With `recompute`, each block saves only its input for backward.
    """
    _check_sequential(model)
    check_balance(balance, len(model.blocks))
    return [Stage(model, start, stop, recompute) for start, stop in _bounds(balance)]


def _check_sequential(model: Any) -> None:
    kind = type(model).__name__
    if not all(hasattr(model, name) for name in ("embed", "blocks", "head")):
        raise InputError(
            f"cut needs `embed`, `blocks` and `head`, and {kind} lacks one: name its layers so, "
            "or give Pipeline stages of your own"
        )
    layers = [model.embed, *model.blocks, model.head]
    users = defaultdict(list)
    for index, layer in enumerate(layers):
        for param in layer.parameters():
            users[param].append(index)
    shared = []
    for name, param in model.named_parameters():
        if not users[param]:
            raise InputError(f"no stage would hold {name}: move it into embed, a block or head")
        if len(users[param]) > 1:
            shared.append(name)
            if users[param] != [0, len(layers) - 1] or len(shared) > 1:
                raise InputError(
                    f"{name} is in several layers, and a pipeline can share only one weight, "
                    "between embed and head: give each layer its own"
                )
    if isinstance(model, GPT) and type(model).forward is not GPT.forward:
        warnings.warn(f"stages run embed, blocks and head, not {kind}.forward", stacklevel=3)


def check_balance(balance: Sequence[int], blocks: int, stages: int | None = None) -> None:
    stages = stages or max(1, len(balance))
    if len(balance) != stages or sum(balance) != blocks + 2 or min(balance) < 1:
        raise InputError(
            f"the balance {','.join(map(str, balance))} must share {blocks + 2} layers (the "
            f"embedding, {blocks} blocks and the head) among {stages} stages, at least one each: "
            f"try {','.join(map(str, even_balance(blocks, stages)))}"
        )


def even_balance(blocks: int, stages: int) -> list[int]:
    """A balance with equal numbers of blocks. Extra blocks go to the middle stages first."""
    if not 1 <= stages <= blocks + 2:
        raise InputError(
            f"{blocks} blocks, an embedding and a head cannot make {stages} stages: use "
            f"{blocks + 2} or fewer"
        )
    each, extra = divmod(blocks, stages)
    balance = [each] * stages
    for stage in [*range(1, stages - 1), 0][:extra]:
        balance[stage] += 1
    balance[0] += 1
    balance[-1] += 1
    return balance


def best_balance(costs: Sequence[float], stages: int) -> list[int]:
    """The balance that minimizes the cost of the slowest stage, given each layer's cost."""
    if not 1 <= stages <= len(costs):
        raise InputError(f"{len(costs)} layers cannot make {stages} stages: use 1 to {len(costs)}")
    before = [0, *accumulate(costs)]

    @cache
    def best(layers: int, parts: int) -> tuple[float, tuple[int, ...]]:
        if parts == 1:
            return before[layers], (layers,)
        options = ((start, *best(start, parts - 1)) for start in range(parts - 1, layers))
        return min(
            (max(cost, before[layers] - before[start]), (*balance, layers - start))
            for start, cost, balance in options
        )

    return list(best(len(costs), stages)[1])


def profile(
    model: GPT, tokens: Tensor, targets: Tensor, repeats: int = 3
) -> list[dict[str, float]]:
    """Time each layer's F, B, I and W on one microbatch, in seconds: the best of `repeats`.

    The head's times include the loss. The model's gradients are left as they were.
    """

    def now() -> float:
        if tokens.is_cuda:
            torch.cuda.synchronize(tokens.device)
        return time.perf_counter()

    def forward(layer: nn.Module, x: Tensor) -> Tensor:
        return token_loss(layer(x), targets) if layer is model.head else layer(x)

    def time_layer(layer: nn.Module, x: Tensor) -> tuple[Tensor, dict[str, float]]:
        start, y = now(), forward(layer, x)
        middle, grad = now(), torch.ones_like(y)
        y.backward(grad)
        times = {"F": middle - start, "B": now() - middle}
        with SplitBackward() as split:
            y = forward(layer, x)
        start = now()
        y.backward(grad)
        middle = now()
        split.weights()
        return y, times | {"I": middle - start, "W": now() - middle}

    kept = {param: param.grad for param in model.parameters()}
    x, layers = tokens, []
    for layer in [model.embed, *model.blocks, model.head]:
        model.zero_grad()
        outputs, times = zip(*(time_layer(layer, x) for _ in range(repeats)))
        layers.append({kind: min(run[kind] for run in times) for kind in "FBIW"})
        x = outputs[0].detach().requires_grad_()
    for param, grad in kept.items():
        param.grad = grad
    return layers


def stage_costs(
    layers: Sequence[dict[str, float]], balance: Sequence[int], p2p: float = 0
) -> Costs:
    """Add up the layers' times from `profile` for each stage, as `Costs` for the simulator."""
    check_balance(balance, len(layers) - 2)

    def total(kind: str) -> tuple[float, ...]:
        return tuple(sum(layer[kind] for layer in layers[a:b]) for a, b in _bounds(balance))

    return Costs(F=total("F"), B=total("B"), I=total("I"), W=total("W"), p2p=p2p)


def _bounds(balance: Sequence[int]) -> list[tuple[int, int]]:
    return list(pairwise([0, *accumulate(balance)]))
