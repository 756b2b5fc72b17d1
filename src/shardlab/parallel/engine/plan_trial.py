"""Trying a user's tensor-parallel plan on an example, before any layer is sharded.

A plan is right if, when each column layer gives only one rank's outputs, each row layer receives
that rank's shard of what it received in the unsharded model. Hooks play that rank, so the test
needs no communication and changes nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from shardlab.errors import InputError
from shardlab.parallel.engine.plans import Part, unplanned
from shardlab.parallel.shards import section_ranges, take

_Example = tuple[Callable[[], object], dict[str, Tensor]]
_TOKENS, _TOLERANCE = 4, 0.05  # a wrong plan is off by about 100%, and bf16 by about 1%
_ADVICE = (
    'If a column layer joins several outputs, give it the role "gate_up" or "qkv". Between the '
    "column and row layers, work on each feature or head separately, and take sizes from the "
    "tensors' shapes."
)


def _regions(module: nn.Module, columns: list[Part], rows: list[Part]) -> list[str]:
    """For each row layer, the path of the smallest module that also has a column layer."""
    found: dict[object, str] = {}
    for path in (row.path for row in rows):
        while path and not any(column.path.startswith(f"{path}.") for column in columns):
            path = path.rpartition(".")[0]
        region = module.get_submodule(path)
        roles = [(p.path[len(path) :], p.role) for p in _within(path, columns + rows)]
        found.setdefault((type(region), str(region), str(roles)), path)  # one of each kind
    return list(found.values())


def _within(path: str, parts: list[Part]) -> list[Part]:
    return [part for part in parts if not path or part.path.startswith(f"{path}.")]


def _examples(module: nn.Module, region: nn.Module, features: int) -> Iterator[_Example]:
    """Ways to run the region, each with the weights that it then has."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    weights = {}  # its own may be on `meta`, or be zeros that would hide a mistake
    for name, param in region.named_parameters():  # with overlapping rows, to save memory
        numbers = draw(sum(param.shape) + 1) * (param.size(-1) ** -0.5 if param.ndim > 1 else 1)
        weights[name] = numbers.as_strided(param.shape, [1] * param.ndim).requires_grad_()
    x = draw(1, _TOKENS, features)

    def alone() -> object:
        buffers = {name: buffer.cpu() for name, buffer in region.named_buffers()}
        return functional_call(region, weights | buffers, (x.clone(),))

    yield alone, weights
    yield partial(_on_tokens, module), dict(region.named_parameters())


def _on_tokens(model: nn.Module) -> object:
    embedding = next(layer for layer in model.modules() if isinstance(layer, nn.Embedding))
    if embedding.weight.is_meta:
        raise ValueError("the model has no values")
    return model(torch.arange(_TOKENS, device=embedding.weight.device)[None])


def _inputs_of(
    rows: list[Part],
    run: Callable[[], object],
    outputs: dict[Part, list[range]] | None = None,
    full: list[tuple[Part, Tensor]] | None = None,
) -> list[tuple[Part, Tensor]]:
    """What the row layers receive, in order.

    With `outputs`, the column layers give only those, and the row layers go on with `full`.
    """
    received: list[tuple[Part, Tensor]] = []

    def record(part: Part, _layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
        received.append((part, args[0].clone()))
        return full[len(received) - 1][1] if full else None

    def narrow(ranges: list[range], _layer: nn.Module, _args: object, out: Tensor) -> Tensor:
        return take(out, -1, ranges).detach().contiguous()

    with ExitStack() as hooks, torch.set_grad_enabled(bool(full)), torch.random.fork_rng([]):
        for part in rows:
            hooks.enter_context(part.value.register_forward_pre_hook(partial(record, part)))
        for part, ranges in (outputs or {}).items():
            hooks.enter_context(part.value.register_forward_hook(partial(narrow, ranges)))
        run()
    return received


class _RefuseEmptyAttention(TorchFunctionMode):
    """A wrong plan can leave attention no KV heads, which crashes torch 2.11's CPU kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.scaled_dot_product_attention and any(
            isinstance(arg, Tensor) and not arg.numel() for arg in (*args, *(kwargs or {}).values())
        ):
            raise ValueError("attention receives an empty tensor")
        return func(*args, **(kwargs or {}))


def _require_fitting_sizes(columns: list[Part], rows: list[Part]) -> None:
    """The only check that is possible when no example runs."""
    widest = max(row.value.in_features for row in rows)
    for part in columns:
        if part.role in ("column", "heads") and part.value.out_features > widest:
            raise InputError(
                f"{part.path} has more outputs than {rows[0].path} has inputs, so it looks like a "
                f"fused layer. {_ADVICE}"
            )


def _verify_region(
    module: nn.Module, path: str, rows: list[Part], outputs: dict[Part, list[range]], own: Callable
) -> list[str]:
    """Returns the parameters that are used between its column and row layers."""
    region, columns = module.get_submodule(path), _within(path, list(outputs))
    rows, outputs = _within(path, rows), {part: outputs[part] for part in columns}
    if not columns:  # the caller shards the row layer's input
        return []
    for example in _examples(module, region, columns[0].value.in_features):
        run, weights = example
        with suppress(Exception):  # its forward needs other arguments
            if full := _inputs_of(rows, run):
                break
    else:
        _require_fitting_sizes(columns, rows)
        return []
    try:
        with _RefuseEmptyAttention():
            sharded = _inputs_of(rows, run, outputs, full)
    except Exception as error:
        raise InputError(
            f"with this plan, the forward of {type(region).__name__} fails on a rank's shards "
            f"({str(error).splitlines()[0]}). {_ADVICE}"
        ) from error
    for (part, found), (_, unsharded) in zip(sharded, full):
        expected = take(unsharded, -1, own([unsharded.size(-1)])).float()
        is_same_shape = found.shape == expected.shape
        if not is_same_shape or (found - expected).norm() > _TOLERANCE * expected.norm():
            raise InputError(
                f"this plan would give wrong results: on an example, {part.path} does not receive "
                f"its shard of the input that it has in the unsharded model. {_ADVICE}"
            )
    return [f"{path}.{name}".strip(".") for name in _used_by(sharded, weights)]


def _used_by(sharded: list[tuple[Part, Tensor]], weights: dict[str, Tensor]) -> list[str]:
    """The weights that reach a row layer's input without passing through a column layer."""
    inputs = [found.sum() for _, found in sharded if found.requires_grad]
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    if not (inputs and trained):
        return []
    grads = torch.autograd.grad(inputs, list(trained.values()), allow_unused=True)
    return [name for name, grad in zip(trained, grads) if grad is not None]


def verify_plan(
    module: nn.Module,
    parts: list[Part],
    outputs: dict[Part, list[range]],
    rank: int,
    ranks: int,
    skip_builtin_layers: bool,
) -> list[str]:
    """Raise `InputError` if the plan is wrong. `outputs` has each column layer's local outputs.

    Returns the parameters that are used between a column and a row layer, and have no role.
    """
    if ranks == 1 or hasattr(torch, "emulated"):  # the emulator has no values to compare
        return []
    rows = [part for part in parts if part.role == "row" and isinstance(part.value, nn.Linear)]
    if skip_builtin_layers:
        rows = [row for row in rows if not type(row.owner).__module__.startswith("shardlab.")]
    training = [layer for layer in module.modules() if layer.training]
    try:
        for layer in training:
            layer.training = False  # no dropout
        own, inside = partial(section_ranges, rank=rank, ranks=ranks), []
        for path in _regions(module, list(outputs), rows):
            inside += _verify_region(module, path, rows, outputs, own)
    finally:
        for layer in training:
            layer.training = True
    others = unplanned(module, [part for part in parts if part.role != "whole"])
    return [name for name in inside if name in others]
