"""The families of problems. Each module for part one ends with `HUNT` and `FAMILIES`."""

from importlib import import_module

from shardgrade.problems.hunts import Hunt
from shardgrade.problems.problem import Family
from shardlab.errors import InputError

PART_ONE = [f"{number:02}" for number in range(16)]


def _module(number: str) -> dict:
    return vars(import_module(f"{__name__}.lesson_{number}"))


def of_lesson(lesson: str) -> tuple[Family, ...]:
    if lesson[:2] in PART_ONE:
        return _module(lesson[:2])["FAMILIES"]
    part_two = import_module(f"{__name__}.part_two").FAMILIES
    if lesson[:2] not in part_two:
        raise InputError(f"{lesson} has no problems to draw: choose from 00 to {max(part_two)}.")
    return part_two[lesson[:2]]


def hunt_of(family: str) -> Hunt:
    for number in PART_ONE:
        if (hunt := _module(number)["HUNT"]).family.name == family:
            return hunt
    raise InputError(f"there is no bug hunt {family!r} in this shardlab: upgrade it.")
