"""A *plan* gives each part of a model a role, so that the strategies work on any model.

A layer declares the roles of its children in a class attribute, where "" is the layer itself:

    class MLP(nn.Module):
        parallel_plan = {"up": "column", "down": "row"}

Or the caller passes `plan={"blocks.*.mlp.up": "column", ...}` to a strategy, with names as
`named_modules` gives them and the shell's wildcards. That overrides what layers declare.
"""

import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from shardlab.errors import InputError

Plan = Mapping[str, str]

ROLES = {
    "column": "a Linear whose outputs are split over the ranks",
    "heads": "the same, in whole heads; the layer that holds it has a `head_dim`",
    "gate_up": "a column layer whose outputs are two halves, gate and up: each half is split",
    "qkv": "a column layer whose outputs are q, then k, then v: each of the three is split",
    "row": "a Linear whose inputs are split, and whose outputs are summed",
    "vocab": "the token Embedding, or the Linear that gives the logits",
    "partial": "replicated, but used between a column and a row layer",
    "whole": "left as it is, and used outside any region",
    "position table": "an Embedding of positions, added to the tokens'",
    "attention": "a function of (q, k, v), each (b, heads, s, head_dim), that attends causally",
    "takes positions": "a layer whose second argument is the tokens' `positions`",
    "mixture": "a `MoE`, or a layer with its attributes",
}
COLUMN_ROLES = ("column", "heads", "gate_up", "qkv")
# The styles of transformers' `tp_plan`. A layer with a full input and output stays as it is.
_FROM_TRANSFORMERS = {
    "colwise": "column",
    "packed_colwise": "gate_up",
    "rowwise": "row",
    "replicated_with_grad_allreduce": "partial",
    **dict.fromkeys(("colwise_gather_output", "colwise_rep", "embedding_rowwise"), "whole"),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep"), "whole"),
}
_EMBEDDING_AND_HEAD_ROLES = {"vocab", "position table", "takes positions", "whole"}
_ROLES_WITHOUT_PARAMETERS = {"takes positions", "mixture"}  # they shard nothing


@dataclass(frozen=True)
class Part:
    """A part of a model with its role: the attribute `name` of `owner`, or if empty `owner`."""

    role: str
    path: str  # from the top of the model
    owner: nn.Module
    name: str

    @property
    def value(self) -> Any:
        return getattr(self.owner, self.name) if self.name else self.owner

    def replace(self, new: Any) -> None:
        if isinstance(self.value, nn.Module) and not isinstance(new, nn.Module):
            delattr(self.owner, self.name)  # torch lets only a module take a module's place
        setattr(self.owner, self.name, new)

    def parameters(self) -> Iterator[tuple[nn.Module, str]]:
        """Each of its parameters, as the layer that holds it and its name there."""
        if isinstance(self.value, nn.Parameter):
            yield self.owner, self.name
        elif isinstance(self.value, nn.Module):
            for layer in self.value.modules():
                yield from ((layer, name) for name, _ in layer.named_parameters(recurse=False))


def find_parts(module: nn.Module, plan: Plan | None = None) -> list[Part]:
    """Every part of `module` that has a role, by its layers' own plans and by `plan`."""
    parts: dict[str, Part] = {}
    for path, layer in module.named_modules():
        for name, role in getattr(layer, "parallel_plan", {}).items():
            if name and not hasattr(layer, name):
                raise InputError(f"{type(layer).__name__} has no {name!r}: fix its parallel_plan")
            part = Part(role, f"{path}.{name}".strip("."), layer, name)
            if part.value is not None:
                parts[part.path] = part
    for pattern, role in (plan or {}).items():
        for part in _matching(module, pattern, _FROM_TRANSFORMERS.get(role, role)):
            has_heads = role == "colwise" and hasattr(part.owner, "head_dim")
            parts[part.path] = replace(part, role="heads") if has_heads else part
    for part in parts.values():
        if part.role not in ROLES:
            raise InputError(
                f"{part.path} has the unknown role {part.role!r}: use one of {', '.join(ROLES)}"
            )
    return list(parts.values())


def _is_from_transformers(module: nn.Module) -> bool:
    classes = (kind for layer in module.modules() for kind in type(layer).__mro__)
    return any(kind.__module__.startswith("transformers.models.") for kind in classes)


def refuse_transformers(module: nn.Module, strategy: str, reason: str) -> None:
    if _is_from_transformers(module):
        raise InputError(
            f"{strategy} cannot be applied to a transformers model, because {reason}. Load the "
            "same weights with shardlab.model.load_model(name), which supports every strategy"
        )


def _matching(module: nn.Module, pattern: str, role: str) -> list[Part]:
    found = [Part(role, "", module, "")] if pattern == "" else []
    for path, layer in module.named_modules():
        members = [*layer.named_children(), *layer.named_parameters(recurse=False)]
        names = [name for name, _ in members]
        if role == "attention":  # a plain function, which torch does not list
            names = [name for name in dir(layer) if callable(getattr(layer, name, None))]
        for name in names:
            if fnmatchcase(full := f"{path}.{name}".strip("."), pattern):
                found.append(Part(role, full, layer, name))
    if not found:
        raise InputError(
            f"the plan's {pattern!r} matches nothing in this {type(module).__name__}: use names "
            "as named_modules() gives them"
        )
    paths = {part.path for part in found}  # "norm*" means norm1, and not its weight as well
    return [part for part in found if not part.path or part.path.rpartition(".")[0] not in paths]


def unplanned(module: nn.Module, parts: list[Part]) -> dict[str, nn.Parameter]:
    """The parameters that lie in no part."""
    planned = {
        getattr(layer, name)
        for part in parts
        if part.role not in _ROLES_WITHOUT_PARAMETERS
        for layer, name in part.parameters()
    }
    return {name: param for name, param in module.named_parameters() if param not in planned}


def require_roles(
    module: nn.Module, parts: list[Part], roles: Collection[str], strategy: str
) -> None:
    """Refuse a model in which `strategy` would change nothing.

    A pipeline stage that holds only the embedding or the head passes.
    """
    if any(part.role in roles for part in parts):
        return
    only_embedding_or_head = parts and all(part.role in _EMBEDDING_AND_HEAD_ROLES for part in parts)
    if not only_embedding_or_head or _unplanned_matrices(module, parts):
        wanted = " or ".join(f'"{role}"' for role in roles)
        raise InputError(
            f"{strategy} finds nothing to change in this {type(module).__name__}: no part has "
            f"the role {wanted}. Pass plan={{name: role}}, or give its layers a parallel_plan"
        )


def warn_of_unknown_layers(module: nn.Module, parts: list[Part], strategy: str) -> None:
    """For a model that declares roles for some of its matrices, and not for others."""
    if names := _unplanned_matrices(module, parts):
        more = f" and {len(names) - 1} more" if names[1:] else ""
        warnings.warn(
            f'{strategy} leaves {names[0]}{more} alone: no plan names it. Give a role, or "whole"',
            stacklevel=4,
        )


def _unplanned_matrices(module: nn.Module, parts: list[Part]) -> list[str]:
    return [name for name, param in unplanned(module, parts).items() if param.ndim > 1]
