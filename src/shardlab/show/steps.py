"""A figure that the learner steps through, which shows what each rank holds and sends.

`step_through` draws it from a real run. It is plain HTML and CSS, so once a cell has shown it, it
needs no kernel and no JavaScript.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch

from shardlab.errors import InputError
from shardlab.ranks import launch
from shardlab.show import steps_html
from shardlab.trace import Call, Trace, span

RankState = dict[str, Any]  # by name: a matrix as a list of rows of numbers, or a list of labels
MAX_ROWS, MAX_COLUMNS = 8, 16  # for a larger tensor, only the shape is shown
_STEP = "step of a figure"


class Transfer(NamedTuple):
    label: str
    ranks: tuple[int, ...]  # a collective's group, or a message's sender and receiver
    is_message: bool


class Frame(NamedTuple):
    caption: str
    held: list[RankState]  # on each rank, after the step
    transfers: list[Transfer]  # the communication that began during the step


@dataclass(frozen=True, repr=False)
class Steps:
    """A step-through figure, shown if it is a cell's last value. `colors` maps names to colors."""

    steps: list[Frame]
    colors: Mapping[str, str]

    def _repr_html_(self) -> str:
        return steps_html.render(self.steps, self.colors)

    def __repr__(self) -> str:
        return "\n".join(f"{n}. {step.caption}" for n, step in enumerate(self.steps, 1))


def _snapshot(value: Any) -> list[Any]:
    """Copy a value to plain lists, so that later steps cannot change it."""
    if not isinstance(value, torch.Tensor):
        return [str(label) for label in value] if isinstance(value, (list, tuple)) else [str(value)]
    matrix = torch.atleast_2d(value.detach())
    if matrix.ndim > 2 or len(matrix) > MAX_ROWS or matrix.size(1) > MAX_COLUMNS:
        return [f"shape {tuple(value.shape)}"]
    return matrix.tolist() if matrix.numel() else []


def _record(program: Callable[..., Iterable[tuple[str, RankState]]], *args: Any) -> list[Any]:
    steps, recorded = iter(program(*args)), []
    for number in count():
        with span(f"{_STEP} {number}"):
            step = next(steps, None)
        if step is None:
            break
        caption, held = step
        recorded.append((caption, {n: _snapshot(v) for n, v in held.items() if v is not None}))
    return recorded


def _transfer(call: Call) -> Transfer:
    size = f"{call.numel:,} element{'s' * (call.numel != 1)}"
    if call.kind == "send" and call.peer is not None:
        return Transfer(size, (call.rank, call.peer), is_message=True)
    name = call.kind.replace("_", "-")
    label = name if call.splits or not call.numel else f"{name}, {size}"
    return Transfer(label, call.members, is_message=False)


def _transfers(trace: Trace, number: int) -> list[Transfer]:
    calls = [call for own in trace.within(f"{_STEP} {number}").calls for call in own]
    calls = [call for call in calls if call.kind != "recv" and not call.makes_a_group]
    shown = [call for call in calls if call.is_message or call.rank == min(call.members)]
    return [_transfer(call) for call in shown if len(call.members) > 1]


def step_through(
    program: Callable[..., Iterable[tuple[str, RankState]]],
    *args: Any,
    ranks: int,
    colors: Mapping[str, str] | None = None,
) -> Steps:
    """Run the generator `program(*args)` on `ranks` CPU ranks, and show each step of it.

    At each step, every rank yields a caption and a dict of what it holds: small tensors, strings,
    or lists of strings. Rank 0's caption is shown. The messages come from the run's trace.
    `colors` maps names in that dict to colors of `shardlab.show.style`, such as `WEIGHTS`.
    """
    run = launch(_record, program, *args, ranks=ranks, backend="gloo")
    if len({*map(len, run.results)}) > 1 or not run.results[0]:
        raise InputError("every rank must yield the same number of steps, and at least one")
    steps = [
        Frame(by_rank[0][0], [held for _, held in by_rank], _transfers(run.trace, number))
        for number, by_rank in enumerate(zip(*run.results))
    ]
    return Steps(steps, colors or {})
