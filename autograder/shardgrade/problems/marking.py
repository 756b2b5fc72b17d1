"""The verdict on an answer to a drawn problem, with a word on the usual wrong ones."""

import re
from dataclasses import replace

from shardgrade.judge import PackedAnswer, judge
from shardgrade.problems import families, hunts, quantities
from shardgrade.problems.problem import LETTERS, BugHunt, Calculation, Choice, Problem
from shardgrade.problems.quantities import NotAQuantity
from shardgrade.report import NOT_ATTEMPTED, Report, Verdict
from shardlab.ranks.starter import Nursery

# By what an answer is off when only its unit is wrong.
_SLIPS = {
    "bytes": {
        "A GB is 10^9 bytes, and a GiB 2^30. You took one for the other.": [
            (1.024**power) ** sign for power in (1, 2, 3, 4) for sign in (1, -1)
        ],
        "Those are the right digits. Check the unit: with none, a number is in bytes.": [
            1000.0**power for power in (-4, -3, -2, -1, 1, 2)
        ],
    },
    "seconds": {
        "Those are the right digits. Check the unit: with none, a number is in seconds.": [
            *(1000.0**power for power in (-2, -1, 1, 2)),
            1 / 60,
        ]
    },
    "share": {"Those are the right digits. Write a share as 0.25 or as 25%.": [100, 0.01]},
}


def letter_of(stated: str, options: int) -> str:
    match = re.fullmatch(r"\W*([A-Za-z])(?:[).:](.*))?\W*", stated.strip(), re.DOTALL)
    has_another = match and re.search(r"\b[A-Za-z]\)", match[2] or "")
    if not match or has_another or match[1].upper() not in LETTERS[:options]:
        raise NotAQuantity(f"give one letter, from A to {LETTERS[options - 1]}")
    return match[1].upper()


def _wrong_number(problem: Calculation, stated: str) -> str:
    got = quantities.read(stated, problem.measure)
    if problem.matches(got, problem.answer):
        return ""
    known = list(problem.mistakes.items())
    for advice, factors in _SLIPS.get(problem.measure, {}).items():
        known += [(advice, factor * problem.answer) for factor in factors]
    if problem.measure == "count" and not problem.matches(got, round(got)):
        known.append(("The answer is a whole number.", got))
    advice = next((advice for advice, value in known if problem.matches(got, value)), "")
    return f"{quantities.shown(got, problem.measure)} is not right. {advice}".strip()


def _wrong_option(problem: Choice, stated: str) -> str:
    letter = letter_of(stated, len(problem.options))
    advice = list(problem.options.values())[LETTERS.index(letter)]
    return "" if letter == problem.answer else f"{letter} is not right. {advice}"


def unattempted(name: str, points: float) -> Report:
    return Report(name, points, notes=(NOT_ATTEMPTED,), not_attempted=True)


def mark_stated(name: str, problem: Calculation | Choice, answer: PackedAnswer) -> Report:
    """An answer that cannot be read gets no points, and the report's `doubt` says so."""
    if answer.stated is None:
        doubt = f'Its value is neither text nor a number: write {name} = "your answer".'
        return Report(name, problem.points, notes=(doubt,), doubt=doubt)
    if not answer.stated.strip():
        return unattempted(name, problem.points)
    try:
        if isinstance(problem, Calculation):
            wrong = _wrong_number(problem, answer.stated)
        else:
            wrong = _wrong_option(problem, answer.stated)
    except NotAQuantity as error:
        doubt = f"{answer.stated[:80]!r} cannot be read: {error}."
        return Report(name, problem.points, notes=(doubt,), doubt=doubt)
    verdict = Verdict("the answer", problem.points, "FAIL" if wrong else "ok", wrong)
    return Report(name, problem.points, (verdict,))


def _symptom(report: Report) -> str:
    """The first line of how it fails. The others quote the program."""
    return report.verdicts[0].detail.partition("\n")[0] if report.verdicts else ""


def mark_program(
    name: str, problem: BugHunt, answer: PackedAnswer, nursery: Nursery, secret: int | None = None
) -> Report:
    """If it fails exactly as one of the hunt's faults does, a note names that fault."""
    hunt = families.hunt_of(problem.family)
    check = hunt.check(name, problem.setting)
    report = judge(check, answer, nursery, secret)
    for pitfall in hunt.pitfalls if _symptom(report) else ():
        faulty = hunts.compiled(hunt.source(problem.setting, pitfall))
        if _symptom(judge(check, PackedAnswer.of(name, faulty), nursery, secret)) == _symptom(
            report
        ):
            note = f"It fails just as a program does in which {pitfall.effect}."
            return replace(report, notes=(note, *report.notes))
    return report


def with_solution(report: Report, problem: Problem) -> Report:
    solution = "\n  ".join(["Worked solution:", *problem.solution.splitlines()])
    return replace(report, notes=(*report.notes, solution))
