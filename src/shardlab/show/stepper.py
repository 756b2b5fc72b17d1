"""Stepping through schedules: the actions of any schedule, and Megatron-LM's calls for 1F1B."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import ipywidgets
import torch
import torch.distributed as dist

from shardlab.schedule import Action, Costs, Schedule, simulate
from shardlab.show import style
from shardlab.show.style import Picture, drawing, tint
from shardlab.show.widgets import explorer

_TIME = {"forward_step": 1, "backward_step": 2}
_PASS_COLORS = {"forward_step": style.FORWARD, "backward_step": style.BACKWARD}
_SAVED_COLOR = tint(style.ACTIVATIONS)


class MegatronCall(NamedTuple):
    name: str
    microbatches: tuple[int, ...]
    messages: frozenset[tuple[int, int, int]]  # (source, target, microbatch)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.microbatches))})"


class Snapshot(NamedTuple):
    time: int
    positions: list[int]  # the index of each rank's current call
    states: list[str]


def megatron_calls(rank: int, p: int, m: int) -> list[MegatronCall]:
    """List one rank's calls, without sends and receives beyond the ends of the pipeline."""
    ends = {  # each message's source and target
        "recv_forward": (rank - 1, rank),
        "send_forward": (rank, rank + 1),
        "recv_backward": (rank + 1, rank),
        "send_backward": (rank, rank - 1),
    }
    warmup = min(p - rank - 1, m)
    plan: list[dict[str, int]] = []  # each call as its one or two halves, with their microbatches
    for i in range(warmup):
        plan += [{"recv_forward": i}, {"forward_step": i}, {"send_forward": i}]
    plan.append({"recv_forward": warmup})
    for b, f in enumerate(range(warmup, m)):
        plan += [{"forward_step": f}, {"send_forward": f, "recv_backward": b}]
        plan += [{"backward_step": b}, {"send_backward": b, "recv_forward": f + 1}]
    for b in range(m - warmup, m):
        plan += [{"recv_backward": b}, {"backward_step": b}, {"send_backward": b}]

    def is_real(name: str, microbatch: int) -> bool:
        return microbatch < m and all(0 <= end < p for end in ends.get(name, ()))

    real = ({name: i for name, i in halves.items() if is_real(name, i)} for halves in plan)
    return [
        MegatronCall(
            "_".join(halves),
            tuple(halves.values()),
            frozenset((*ends[name], i) for name, i in halves.items() if name in ends),
        )
        for halves in real
        if halves
    ]


def snapshots(programs: list[list[MegatronCall]]) -> list[Snapshot]:
    """List every change of state. A message takes no time, but both ranks must have posted it."""
    time, positions, result = 0, [0] * len(programs), []
    since = [0] * len(programs)  # when each rank reached its current call
    while True:
        now = [own[at] if at < len(own) else None for own, at in zip(programs, positions)]
        states = []
        for call in now:
            if call is None or call.name in _TIME:
                states.append("computing" if call else "finished")
            else:
                # Both ends have arrived when this rank and one other post the same messages.
                arrived = [other for other in now if other and other.messages == call.messages]
                states.append("exchanging" if len(arrived) == 2 else "blocked")
        result.append(Snapshot(time, list(positions), states))
        ends = {
            rank: since[rank] + _TIME[call.name] if states[rank] == "computing" else time
            for rank, call in enumerate(now)
            if call and states[rank] != "blocked"
        }
        if not ends:
            return result
        time = min(ends.values())
        for rank in [rank for rank, end in ends.items() if end == time]:
            positions[rank], since[rank] = positions[rank] + 1, time


def snapshot_picture(step: int, p: int = 2, m: int = 3) -> Picture:
    """Each rank's current call, whether it is blocked there, and what it has saved."""
    programs = [megatron_calls(rank, p, m) for rank in range(p)]
    time, positions, states = snapshots(programs)[step]
    lines, alts = max(map(len, programs)), []
    with drawing(3.9 * p, 0.26 * lines + 1.2) as figure:
        figure.suptitle(f"step {step}, simulated time {time}", size=11)
        for rank, axes in enumerate(figure.subplots(1, p, squeeze=False)[0]):
            own, at, state = programs[rank], positions[rank], states[rank]
            begun = {c.microbatches[0] for c in own[: at + 1] if c.name == "forward_step"}
            saved = begun - {c.microbatches[0] for c in own[:at] if c.name == "backward_step"}
            held = f"saved microbatches: {', '.join(map(str, sorted(saved))) or 'none'}"
            axes.set(xlim=(0, 1), ylim=(lines + 1, -0.6), title=f"rank {rank}: {state}")
            axes.axis("off")
            for line, call in enumerate(own):
                color = style.GUIDE if line < at else style.INK
                axes.text(0.02, line, str(call), va="center", family="monospace", color=color)
            if at < len(own):
                busy = tint(_PASS_COLORS.get(own[at].name, style.COMMUNICATION))
                fill = style.IDLE if state == "blocked" else busy
                axes.axhspan(at - 0.5, at + 0.5, color=fill, linewidth=0)
            axes.text(0.02, lines + 0.4, held, va="center", backgroundcolor=_SAVED_COLOR)
            where = f" at {own[at]}" if at < len(own) else ""
            alts.append(f"Rank {rank} is {state}{where}; {held}")
    return Picture(figure, f"Step {step} of 1F1B. {'. '.join(alts)}.")


def stepper(p: int = 2, m: int = 3) -> ipywidgets.VBox:
    """Step through Megatron-LM's 1F1B, one call at a time, on p ranks with m microbatches."""
    last = len(snapshots([megatron_calls(rank, p, m) for rank in range(p)])) - 1
    return explorer(lambda step: snapshot_picture(step, p, m), step=(0, 0, last))


def _deliver(action: Action, source: int, schedule: Schedule) -> None:
    """Send one number from `source` to the rank that needs the action's result, if another does."""
    stage = {"F": action.stage + 1, "W": None}.get(action.kind, action.stage - 1)
    target = next((r for r, stages in enumerate(schedule.placement) if stage in stages), source)
    if dist.get_rank() == source != target:
        dist.send(torch.zeros(1), target)
    elif dist.get_rank() == target != source:
        dist.recv(torch.zeros(1), source)


def replay(
    schedule: Schedule, costs: Costs, notes: Mapping[float, str]
) -> Iterator[tuple[str, dict[str, list[str]]]]:
    """A program for `step_through`, with one step for each interval in which no action ends.

    `notes` has a caption for each time at which a step starts. An action's result is really sent,
    in the step in which the action ends. Each stage must be on only one rank.
    """
    result, rank = simulate(schedule, costs), dist.get_rank()
    timed = [
        (r, action, start, end)
        for r, slots in enumerate(schedule.rows)
        for slot, start, end in zip(slots, result.starts[r], result.ends[r])
        for action in slot
    ]
    own = [(action, start, end) for r, action, start, end in timed if r == rank]
    for since, until in pairwise(sorted({0, *(end for *_, end in timed)})):
        for source, action, _, end in timed:  # one order on all ranks, so no send can deadlock
            if end == until:
                _deliver(action, source, schedule)
        ended = [action for action, _, end in own if end <= until]
        freed = {action._replace(kind="F") for action in ended if action.kind in "BW"}
        begun = [action for action, start, _ in own if action.kind == "F" and start < until]
        held = {
            "runs now": [str(a) for a, start, end in own if start < until <= end] or ["idle"],
            "ran earlier": [str(action) for action, _, end in own if end <= since],
            "in flight afterwards": [str(action) for action in begun if action not in freed],
        }
        yield f"Time {since:g} to {until:g}. {notes.get(since, '')}".strip(), held
