"""The published pipeline schedules. Each generator returns the schedule of one rank.

Throughout, p is the number of ranks, m the number of microbatches, v the number of chunks per rank,
and g the number of microbatches in a group.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, pairwise

from shardlab.errors import InputError
from shardlab.schedule.actions import MAX_ACTIONS, Action, Schedule, Slot
from shardlab.schedule.simulator import Deadlock, validate

RankSchedule = list[Slot]


def _all_microbatches(stage: int, kind: str, m: int) -> list[Action]:
    return [Action(stage, kind, microbatch) for microbatch in range(m)]


def _alternate(
    forwards: list[Action], backwards: list[Action], warmup: int, overlap: bool
) -> RankSchedule:
    """Run `warmup` forwards, then alternate forward and backward, then run the other backwards."""
    steady = list(zip(forwards[warmup:], backwards))
    slots: RankSchedule = [(action,) for action in forwards[:warmup]]
    slots += steady if overlap else [(action,) for pair in steady for action in pair]
    return slots + [(action,) for action in backwards[len(steady) :]]


def _one_stage(stage: int, m: int, warmup: int, overlap: bool = False) -> RankSchedule:
    forwards, backwards = _all_microbatches(stage, "F", m), _all_microbatches(stage, "B", m)
    return _alternate(forwards, backwards, warmup, overlap)


def naive(rank: int, p: int, m: int) -> RankSchedule:
    return _one_stage(rank, m, warmup=0)


def gpipe(rank: int, p: int, m: int) -> RankSchedule:
    return _one_stage(rank, m, warmup=m)


def one_f_one_b(rank: int, p: int, m: int, overlap: bool = False) -> RankSchedule:
    later = p - rank - 1
    warmup = 2 * later + 1 if overlap else later
    return _one_stage(rank, m, warmup, overlap)


def microbatch_groups(p: int, m: int, g: int | None) -> list[range]:
    """Split the microbatches into groups of g, or without g into m // p nearly equal groups."""
    if g is not None:
        return [range(start, min(start + g, m)) for start in range(0, m, g)]
    groups = max(1, m // p)
    size, larger = divmod(m, groups)
    edges = [i * size + min(i, larger) for i in range(groups + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def interleaved(
    rank: int, p: int, m: int, v: int, g: int | None, overlap: bool = False
) -> RankSchedule:
    """Megatron-LM's interleaved 1F1B: each group of microbatches visits each chunk in turn."""
    groups, stages = microbatch_groups(p, m, g), range(rank, p * v, p)
    forwards = [Action(s, "F", i) for group in groups for s in stages for i in group]
    backwards = [Action(s, "B", i) for group in groups for s in reversed(stages) for i in group]
    warmup = 2 * (p - rank - 1) + (v - 1) * len(groups[0]) + overlap
    return _alternate(forwards, backwards, warmup, overlap)


def looped_bfs(rank: int, p: int, m: int, v: int) -> RankSchedule:
    """Run all microbatches through one chunk before the next. Backward is in the reverse order."""
    forwards = [Action(stage, "F", i) for stage in range(rank, p * v, p) for i in range(m)]
    backwards = [Action(stage, "B", i) for stage, _, i in reversed(forwards)]
    return [(action,) for action in forwards + backwards]


def zb1p(rank: int, p: int, m: int) -> RankSchedule:
    """ZB-H1: 1F1B with B split into I and W. Each W waits until p microbatches are in flight."""
    warmup = min(p - rank - 1, m)
    slots, weights = _all_microbatches(rank, "F", warmup), deque(_all_microbatches(rank, "W", m))
    for i, f in enumerate(range(warmup, m)):
        slots += [Action(rank, "F", f), Action(rank, "I", i)]
        if f - weights[0].microbatch >= p - 1:
            slots.append(weights.popleft())
    for i in range(m - warmup, m):
        slots += [Action(rank, "I", i), weights.popleft()]
    return [(action,) for action in [*slots, *weights]]


def zbv(rank: int, p: int, m: int) -> RankSchedule:
    """torch's ZBV: the stages go down the ranks and come back up, in the shape of a V.

    Each phase repeats some steps. "Fd" is the next F of the stage on the way down, and "Wu" is the
    next W of the stage on the way up.
    """
    stages = {"d": rank, "u": 2 * p - 1 - rank}
    n = max(m, 2 * p - 1)  # lay out enough microbatches to fill the V, then drop the extra ones
    phases = [
        (2 * (p - rank) - 1, "Fd"),
        (rank, "Fu Fd"),
        (p - rank, "Fu Iu Wu"),
        (n - p, "Fd Id Wd Fu Iu Wu"),
        (rank, "Id Iu"),
        (p - rank, "Id Wd"),
        (rank, "Wu"),
        (rank, "Wd"),
    ]
    counters = {kind + direction: count() for kind in "FIW" for direction in stages}
    steps = (step for repeats, phase in phases for step in phase.split() * repeats)
    actions = (Action(stages[step[1]], step[0], next(counters[step])) for step in steps)
    return [(action,) for action in actions if action.microbatch < m]


def _dualpipe_phases(
    h: int, d: int, n: int, near: tuple[int, int], far: tuple[int, int]
) -> RankSchedule:
    """DualPipe's eight phases, for a rank at distance d from the nearer end of 2h stages.

    `near` and `far` are each a stage and its first microbatch, and each runs n microbatches. The
    step "Fn" is the near stage's next F, "Fn;Bf" overlaps that F with the far stage's next B, and
    "W" is the oldest W that has not run yet.
    """
    gap = h - d - 1
    steady = ["Fn;Bf", "Ff;Bn"] * (n - 2 * h + d + 1)
    if gap == 0:
        steady[:1] = ["Fn", "Bf"]  # on the middle ranks, overlapping would only delay the first F
    ending = ["Bf", "Bn"] * (d + 1)
    ending[d + 1 :] = [step.replace("B", "I") for step in ending[d + 1 :]]
    steps = [
        *["Fn"] * (2 * gap),
        *["Fn", "Ff"] * (d + 1),
        *["If", "W", "Ff"] * gap,
        *steady,
        *["Bf", "Ff;Bn"] * gap,
        *ending,
        *["W", "In"] * gap,
        *["W"] * (d + 1),
    ]
    copies = {"n": near, "f": far}
    forwards = {direction: count(first) for direction, (_, first) in copies.items()}
    backwards = {direction: count(first) for direction, (_, first) in copies.items()}
    weights: deque[Action] = deque()

    def actions(step: str) -> Iterator[Action]:
        if step == "W":
            yield weights.popleft()
            return
        for kind, direction in ((half[0], half[1]) for half in step.split(";")):
            microbatch = next((forwards if kind == "F" else backwards)[direction])
            yield Action(copies[direction][0], kind, microbatch)
            if kind == "I":
                weights.append(Action(copies[direction][0], "W", microbatch))

    return [tuple(actions(step)) for step in steps]


def dualpipe(rank: int, p: int, m: int) -> RankSchedule:
    """Two copies of the model, fed from opposite ends."""
    down, up = (rank, 0), (p - 1 - rank, m // 2)
    near, far = (down, up) if rank < p // 2 else (up, down)
    return _dualpipe_phases(p // 2, min(rank, p - 1 - rank), m // 2, near, far)


def dualpipev(rank: int, p: int, m: int) -> RankSchedule:
    """DualPipe on half as many ranks: the way back up a V replaces the second copy of the model."""
    return _dualpipe_phases(p, rank, m, (rank, 0), (2 * p - 1 - rank, 0))


GENERATORS: dict[str, Callable[..., RankSchedule]] = {
    "naive": naive,
    "gpipe": gpipe,
    "1f1b": one_f_one_b,
    "1f1b-overlap": partial(one_f_one_b, overlap=True),
    "interleaved": interleaved,
    "interleaved-overlap": partial(interleaved, overlap=True),
    "looped-bfs": looped_bfs,
    "zb1p": zb1p,
    "zbv": zbv,
    "dualpipe": dualpipe,
    "dualpipev": dualpipev,
}
GROUPED = ("interleaved", "interleaved-overlap")
CHUNKED = (*GROUPED, "looped-bfs")
_TWO_CHUNKS = ("zbv", "dualpipe", "dualpipev")


def generate(
    name: str, ranks: int, microbatches: int, chunks: int | None = None, group: int | None = None
) -> Schedule:
    """Return the schedule called `name`, which is one of `GENERATORS`.

    The interleaved schedules and `looped-bfs` accept any number of `chunks` per rank (2 by
    default). The interleaved schedules also accept `group`, the number of microbatches per group.
    If the schedule does not support these sizes, an `InputError` gives the rule and the nearest
    valid sizes.
    """
    p, m, v = ranks, microbatches, _check_shape(name, ranks, microbatches, chunks, group)

    def build(g: int | None) -> Schedule:
        extra = (v, g) if name in GROUPED else (v,) if name in CHUNKED else ()
        return Schedule(tuple(tuple(GENERATORS[name](r, p, m, *extra)) for r in range(p)), name)

    def runs(g: int) -> bool:
        try:
            return bool(validate(build(g)))
        except Deadlock:
            return False

    if group is None or runs(group):
        return build(group)
    # Find the nearest group size that works. Each attempt is a simulation, so a large schedule
    # tries only equal groups that fill the pipeline. One group of all microbatches always works.
    small = p * m * v < 10_000
    sizes = [g for g in range(1, m + 1) if small or (g >= p and m % g == 0) or g == m]
    nearest = next(filter(runs, sorted(sizes, key=lambda g: (abs(g - group), -g))))
    raise InputError(
        f"{name} deadlocks with {m} microbatches in groups of {group} on {p} ranks, because a "
        f"group is too short to fill the pipeline: use groups of {nearest}, or the default groups"
    )


def check_name(name: str) -> None:
    if name not in GENERATORS:
        raise InputError(f"no schedule is called {name!r}: choose from {', '.join(GENERATORS)}")


def _check_shape(name: str, p: int, m: int, v: int | None, g: int | None) -> int:
    """Refuse sizes that the schedule does not support, and return its chunks per rank."""
    check_name(name)
    for what, number in {"ranks": p, "microbatches": m, "chunks": v, "group": g}.items():
        if number is not None and number < 1:
            raise InputError(f"{what} must be 1 or more, not {number}")
    if g is not None and name not in GROUPED:
        raise InputError(
            f"{name} has no microbatch groups: leave the group out, or use interleaved"
        )
    actual = (v or 2) if name in CHUNKED else 2 if name in _TWO_CHUNKS else 1
    if v not in (None, actual):
        raise InputError(
            f"{name} has {actual} chunk{'s' * (actual > 1)} per rank, not {v}: leave the chunks "
            "out, or use interleaved"
        )
    if name == "dualpipe" and (p % 2 or m % 2 or m < 2 * p):
        even = p + p % 2
        raise InputError(
            "dualpipe needs even ranks and even microbatches, at least 2 per rank: the nearest "
            f"shape is {even} ranks and {max(m + m % 2, 2 * even)} microbatches"
        )
    if name == "dualpipev" and m < 2 * p:
        raise InputError(
            "dualpipev needs at least 2 microbatches per rank: the nearest shape is "
            f"{p} ranks and {2 * p} microbatches"
        )
    actions = p * m * (1 if name == "dualpipe" else actual) * (3 if name.startswith("zb") else 2)
    if actions > MAX_ACTIONS:
        raise InputError(
            f"{name} would have {actions:,} actions and the limit is {MAX_ACTIONS:,}: use fewer "
            "ranks, microbatches or chunks"
        )
    return actual
