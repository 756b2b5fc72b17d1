"""What an instructor's `exercises.py` imports. docs/exercises.md shows how to write one."""

from collections.abc import Callable, Sequence

from shardgrade import catalogue
from shardgrade.criteria import After, Check, Criterion, Test
from shardgrade.expect import Failure, expect, expect_close
from shardgrade.trial import Own, RankGroup, Trial

__all__ = ["Exercise", "Failure", "Own", "RankGroup", "Trial", "expect", "expect_close"]


class Exercise(Check):
    """An instructor's exercise. Once it is created, `check(name, answer)` can find it.

    `name` is the function or class that students write, and `lesson` is a name such as "00_ranks".
    `forbid` lists modules, classes and functions that the answer may not call, and `allow` lists
    exceptions. `calls` lists the only kinds of communication that are permitted, if it is given.
    `seconds` limits the processor time of one launch.
    """

    def __init__(
        self,
        name: str,
        lesson: str,
        forbid: Sequence[str] = (),
        allow: Sequence[str] = (),
        calls: Sequence[str] | None = None,
        seconds: float = 20,
    ) -> None:
        super().__init__(
            name=name, lesson=lesson, forbid=forbid, allow=allow, calls=calls, seconds=seconds
        )
        catalogue.add_local(self)

    def criterion(
        self, title: str, points: float, after: After = ()
    ) -> Callable[[Test], Criterion]:
        return super().criterion(title, points=points, after=after)

    def safe_on_nccl(self, points: float, after: After) -> Criterion:
        return super().safe_on_nccl(points=points, after=after)
