"""Checks that a schedule has every action exactly once, and in a valid order on each rank."""

from shardlab.schedule.actions import MAX_ACTIONS, Action, Schedule, ScheduleError

# The kinds of action that may follow each kind, for one stage and one microbatch.
_NEXT = {"": "F", "F": "BI", "I": "W", "B": "", "W": ""}


def find_owners(schedule: Schedule) -> list[int]:
    """Return the rank that runs each (stage, microbatch), at stage × microbatches + microbatch.

    Raises `ScheduleError` unless, for each of them, one rank runs F and B, or F, I and W, in that
    order. A forward-only schedule must have only the F.
    """
    stages, m = schedule.stages, schedule.microbatches
    if not stages:
        raise ScheduleError("the schedule is empty: give each rank its actions, such as 0F0 0B0")
    if 2 * stages * m > MAX_ACTIONS:
        raise ScheduleError(
            f"stages up to {stages - 1} and microbatches up to {m - 1} make more than "
            f"{MAX_ACTIONS:,} actions, the most that a schedule may have"
        )
    if schedule.forward_only:
        backwards = [a for row in schedule.rows for slot in row for a in slot if a.kind != "F"]
        if backwards:
            raise ScheduleError(f"the schedule is forward only: remove {backwards[0]}")
    owners, last = [-1] * (stages * m), [""] * (stages * m)
    for rank, row in enumerate(schedule.rows):
        if not row:
            raise ScheduleError(f"rank {rank} has no actions: give it a stage or remove that rank")
        for slot in row:
            for action in reversed(slot):  # a pair's B cannot use the pair's own F
                stage, kind, microbatch = action
                index = stage * m + microbatch
                if kind == "F" and not last[index]:
                    owners[index] = rank
                elif owners[index] != rank or kind not in _NEXT[last[index]]:
                    raise ScheduleError(_explain_invalid(schedule, rank, action, last[index]))
                last[index] = kind
    for index, kind in enumerate(last):
        if _NEXT[kind] and not (schedule.forward_only and kind == "F"):
            missing = Action(index // m, _NEXT[kind][0], index % m)
            if kind:
                ran = missing._replace(kind=kind)
                raise ScheduleError(f"{missing} is missing: rank {owners[index]} stops at {ran}")
            raise ScheduleError(
                f"{missing} is missing: every stage from 0 to {stages - 1} must run every "
                f"microbatch from 0 to {m - 1}"
            )
    return owners


def _explain_invalid(schedule: Schedule, rank: int, action: Action, last: str) -> str:
    def ranks_with(kind: str) -> list[int]:
        wanted = action._replace(kind=kind)
        return [r for r in range(schedule.ranks) for a in schedule.actions(r) if a == wanted]

    if len(ranks := ranks_with(action.kind)) > 1:
        where = f"rank {rank}" if len(set(ranks)) == 1 else f"ranks {ranks[0]} and {ranks[-1]}"
        return f"{action} is repeated on {where}: each action runs once"
    if ranks_with("B") and (ranks_with("I") or ranks_with("W")):
        half = action._replace(kind="I" if ranks_with("I") else "W")
        return f"{action._replace(kind='B')} already includes {half}: use B, or I and then W"
    needed = action._replace(kind="I" if action.kind == "W" and last else "F")
    if not (ranks := ranks_with(needed.kind)):
        return f"{needed} is missing: {action} on rank {rank} needs it"
    if ranks[0] != rank:
        return (
            f"{action} is on rank {rank} and {needed} on rank {ranks[0]}: a backward runs "
            "where its activations were saved"
        )
    role = "forward" if needed.kind == "F" else "input gradient"
    return f"rank {rank} runs {action} before its {role}, {needed}: move it later"
