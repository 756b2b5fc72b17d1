"""The families of problems. A module for part one defines a lesson's families, and then its `HUNT`.

A lesson's problems are drawn in the order in which its module defines them.
"""

from importlib import import_module

from shardgrade.problems.hunts import Hunt
from shardgrade.problems.problem import Family
from shardlab.errors import InputError

PART_ONE = [f"{number:02}" for number in range(16)]


def _module(number: str) -> dict:
    return vars(import_module(f"{__name__}.lesson_{number}"))


def of_lesson(lesson: str) -> tuple[Family, ...]:
    if lesson[:2] in PART_ONE:
        module = _module(lesson[:2])
        defined = [value for value in module.values() if isinstance(value, Family)]
        return *defined, module["HUNT"].family
    part_two = import_module(f"{__name__}.part_two").FAMILIES
    if lesson[:2] not in part_two:
        raise InputError(f"{lesson} has no problems to draw: choose from 00 to {max(part_two)}.")
    return part_two[lesson[:2]]


def hunt_of(family: str) -> Hunt:
    for number in PART_ONE:
        if (hunt := _module(number)["HUNT"]).family.name == family:
            return hunt
    raise InputError(f"there is no bug hunt {family!r} in this shardlab: upgrade it.")
