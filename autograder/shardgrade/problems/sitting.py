"""The `check` function of an exam notebook. It shows how an answer is read, but does not mark it.

A repaired program is run, because a hang cannot be seen in the source. Stored exam papers import
this module by name, so it must not be renamed.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardgrade.judge import PackedAnswer, judge
from shardgrade.problems import families, marking, quantities
from shardgrade.problems.expressions import NotAQuantity
from shardgrade.problems.problem import BugHunt, Calculation, MultipleChoice, Problem
from shardgrade.report import Report
from shardlab.errors import InputError
from shardlab.ranks.fork_client import warm_fork_server

Form = Any  # a calculation's measure, a choice's number of options, or a hunt's name and setting


def form_of(problem: Problem) -> Form:
    if isinstance(problem, BugHunt):
        return problem.family, problem.setting
    assert isinstance(problem, (Calculation, MultipleChoice))
    return problem.measure if isinstance(problem, Calculation) else len(problem.options)


def _read_back(name: str, stated: str | None, form: Form) -> str:
    if stated is None:
        return f'This cannot be read: write {name} = "your answer".'
    if not stated.strip():
        return "There is no answer yet."
    try:
        if isinstance(form, int):
            found = marking.letter_of(stated, form)
        else:
            found = str(quantities.readings(stated, form)[0])
    except NotAQuantity as error:
        return f"This cannot be read: {error}."
    return f"Your answer is read as {found}. It is marked when you have handed in."


def checker(**forms: Form) -> Callable[[str, Any], Report | None]:
    def check(name: str, answer: Any) -> Report | None:
        if name not in forms:
            raise InputError(f"There is no {name!r} here: choose from {', '.join(forms)}.")
        form, packed = forms[name], PackedAnswer.of(name, answer)
        if not isinstance(form, tuple):
            print(_read_back(name, packed.stated, form))
            return None
        with warm_fork_server() as fork_server:
            report = judge(families.hunt_of(form[0]).check(name, form[1]), packed, fork_server)
        # The referee's further lines would reveal the bug, and often its fix.
        verdicts = (replace(v, detail=v.detail.partition("\n")[0]) for v in report.verdicts)
        return replace(report, verdicts=tuple(verdicts))

    return check
