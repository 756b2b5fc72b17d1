"""The checks that run before tensor or sequence parallelism replaces a model's layers.

They all run first, so a model that is refused is left unchanged.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardlab.errors import InputError
from shardlab.parallel.engine.plan_trial import verify_plan
from shardlab.parallel.engine.plans import (
    COLUMN_ROLES,
    Part,
    Plan,
    find_parts,
    require_roles,
    unplanned,
    warn_of_unknown_layers,
)
from shardlab.parallel.engine.sizes import require_ranks_divide
from shardlab.parallel.shards import chunk_range, cuts, section_ranges

_SHARDED_DIM = dict.fromkeys((*COLUMN_ROLES, "vocab"), 0) | {
    "row": 1
}  # the dimension of the weight


def checked_parts(
    module: nn.Module, plan: Plan | None, group: ProcessGroup | None, strategy: str
) -> list[Part]:
    """Return the model's parts, or raise `InputError` if they cannot be sharded over `group`."""
    parts = find_parts(module, plan)
    require_roles(module, parts, list(_SHARDED_DIM), strategy)
    matrices = [part for part in parts if part.role in _SHARDED_DIM]
    for part in matrices:
        _check_kind(part)
        _check_size(part, dist.get_world_size(group))
    ranks = dist.get_world_size(group)
    sections = fused_sections(parts, ranks)
    replicated_kv_heads(parts, 0, ranks)
    _check_ties(module, matrices)
    _check_added_parameters(module, parts)
    for rank in {0, ranks - 1}:  # the same on every rank, so that all of them raise
        outputs = _local_outputs(parts, sections, rank, ranks)
        inside = verify_plan(module, parts, outputs, rank, ranks, skip_builtin_layers=plan is None)
        if (
            inside and strategy == "tensor parallelism"
        ):  # sequence parallelism sums every unsharded gradient
            raise InputError(
                f"{inside[0]} is used between a column and a row layer, so a rank finds only part "
                'of its gradient. Give it the role "partial", and call sum_partial_gradients'
            )
    if plan is None:
        warn_of_unknown_layers(module, parts, strategy)
    return parts


def _weight(part: Part) -> Tensor:
    return part.value if isinstance(part.value, Tensor) else part.value.weight


def _check_kind(part: Part) -> None:
    value = part.value
    if isinstance(value, nn.Parameter) and part.role in ("column", "row") and value.ndim == 3:
        already = any(cut.dim > 0 for cut in cuts(value))  # dimension 0 is expert parallelism's
    elif not (already := hasattr(value, "region")):
        _require_plain_layer(part)
    if already:
        raise InputError("this model is already sharded; apply tensor or sequence parallelism once")


def _require_plain_layer(part: Part) -> None:
    """A parallel layer computes what torch's own does, so anything else would be lost."""
    value = part.value
    kind = nn.Embedding if part.role == "vocab" and isinstance(value, nn.Embedding) else nn.Linear
    plain = isinstance(value, kind) and getattr(value.forward, "__func__", None) is kind.forward
    if not plain or "weight" not in dict(value.named_parameters(recurse=False)):
        raise InputError(
            f'{part.path} has the role "{part.role}", but this {type(value).__name__} is not a '
            f'plain nn.{kind.__name__}: give it the role "whole", and give roles to its children'
        )
    if not part.name:
        raise InputError("a layer cannot replace itself: wrap it, as in nn.Sequential")
    if kind is nn.Embedding and (value.max_norm or value.scale_grad_by_freq or value.sparse):
        raise InputError(
            f"{part.path} cannot be sharded with max_norm, scale_grad_by_freq or sparse"
        )


def _check_size(part: Part, ranks: int) -> None:
    rows = len(_weight(part))
    if part.role == "heads" and not isinstance(getattr(part.owner, "head_dim", None), int):
        raise InputError(f"{part.path} is sharded by heads: give the layer around it a head_dim")
    if part.role == "vocab" and chunk_range(rows, ranks - 1, ranks)[0] == rows:
        raise InputError(
            f"a vocabulary of {rows} leaves the last of {ranks} ranks with no token; "
            f"pad it to {rows + -rows % ranks}"
        )


def fused_sections(parts: list[Part], ranks: int) -> dict[Part, tuple[int, ...]]:
    """For each fused layer, the sizes of the outputs that it joins."""
    found: dict[Part, tuple[int, ...]] = {}
    for part in (part for part in parts if part.role in ("gate_up", "qkv")):
        size, head_dim = len(_weight(part)), 1
        found[part] = size // 2, size // 2
        if part.role == "qkv":  # attention's output is as wide as q, and k and v share the rest
            rows = [other for other in parts if other.role == "row" and other.owner is part.owner]
            queries = _weight(rows[0]).size(1) if rows else size // 3
            found[part] = queries, (size - queries) // 2, (size - queries) // 2
            head_dim = getattr(part.owner, "head_dim", 1)
        if sum(found[part]) != size or min(found[part]) < 1:
            raise InputError(f'the {size} outputs of {part.path} do not fit the role "{part.role}"')
        for section in found[part]:
            things = f"{'heads' if head_dim > 1 else 'outputs'} in a section of {part.path}"
            require_ranks_divide(section // head_dim, things, ranks)
    return found


def _local_outputs(
    parts: list[Part], sections: dict[Part, tuple[int, ...]], rank: int, ranks: int
) -> dict[Part, list[range]]:
    """For each column layer, the outputs that it computes on that rank."""
    columns = [p for p in parts if p.role in COLUMN_ROLES and isinstance(p.value, nn.Linear)]
    own = {p: section_ranges(sections.get(p, [len(_weight(p))]), rank, ranks) for p in columns}
    for part, (size, heads) in replicated_kv_heads(parts, rank, ranks).items():
        own[part] = [range(head * size, (head + 1) * size) for head in heads]
    return own


def replicated_kv_heads(
    parts: list[Part], rank: int, ranks: int
) -> dict[Part, tuple[int, list[int]]]:
    """For KV heads that the ranks do not divide: their size, and those that this rank needs."""
    by_layer: dict[Any, dict[Part, int]] = defaultdict(dict)
    for part in parts:
        if part.role == "heads":
            owner: Any = part.owner
            by_layer[owner][part] = len(_weight(part)) // owner.head_dim
    shared = {}
    for owner, counts in by_layer.items():
        queries = max(counts.values())
        require_ranks_divide(queries, "heads", ranks)
        local_queries = range(rank * queries // ranks, (rank + 1) * queries // ranks)
        for part, keys in counts.items():
            if keys % ranks:
                # One for each run of query heads that, on every rank, share a KV head.
                run = math.gcd(queries // keys, len(local_queries))
                shared[part] = owner.head_dim, [q * keys // queries for q in local_queries[::run]]
    return shared


def _names(module: nn.Module) -> dict[Tensor, list[str]]:
    """Each parameter's names. A tied one has several, in different layers."""
    names = defaultdict(list)
    for path, layer in module.named_modules():
        for name, param in layer.named_parameters(path, recurse=False):
            names[param].append(name)
    return names


def _check_ties(module: nn.Module, matrices: list[Part]) -> None:
    dims: dict[str, int] = {}
    for part in matrices:
        dims[part.path] = dims[f"{part.path}.weight"] = _SHARDED_DIM[part.role]
    for names in _names(module).values():
        if len({dims.get(name) for name in names}) > 1:
            raise InputError(f"{' and '.join(names)} are one weight: give them the same role")
    places = defaultdict(list)
    for owner_path, owner in module.named_modules():
        for name, child in owner.named_modules(remove_duplicate=False):
            if name and "." not in name:
                places[child].append(f"{owner_path}.{name}".strip("."))
    for part in matrices:
        if len(paths := places.get(part.value, [])) > 1:
            raise InputError(
                f"{' and '.join(paths)} are one layer: make two, and tie their weights instead"
            )


def _check_added_parameters(module: nn.Module, parts: list[Part]) -> None:
    """A subclass inherits a plan that knows nothing of the parameters which it adds."""
    others = {param: name for name, param in unplanned(module, parts).items()}
    for layer in (part.owner for part in parts if part.role == "row"):
        if hasattr(layer, "parallel_plan") and "parallel_plan" not in vars(type(layer)):
            for name in (others[param] for param in layer.parameters() if param in others):
                raise InputError(
                    f"{name} has no role in the plan that {type(layer).__name__} inherits. Give it "
                    '"partial" if it is used between the column and the row layers, else "whole"'
                )


@contextmanager
def keeping_ties(module: nn.Module) -> Iterator[None]:
    """Tie the weights that were tied before this context again, after it has replaced them."""
    before = list(_names(module).values())
    yield
    for first, *others in before:
        for other in others:
            owner, _, name = other.rpartition(".")
            setattr(module.get_submodule(owner), name, module.get_parameter(first))


def require_one_seed(module: nn.Module, group: ProcessGroup | None) -> None:
    """Between regions the ranks hold the same activations, and must drop the same elements."""
    if any(isinstance(layer, nn.Dropout) and layer.p > 0 for layer in module.modules()):
        seeds: list[int | None] = [None] * dist.get_world_size(group)
        dist.all_gather_object(seeds, torch.initial_seed(), group=group)
        if len(set(seeds)) > 1:
            raise InputError(
                "with dropout, tensor-parallel ranks must drop the same elements; "
                "call torch.manual_seed with one seed on all of them first"
            )
