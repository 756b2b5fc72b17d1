"""Marking an answer to a generated problem, with advice on common mistakes."""

import math
import re
from dataclasses import replace

from shardgrade.judge import UNTOUCHED, PackedAnswer, judge
from shardgrade.problems import families, hunts, quantities
from shardgrade.problems.expressions import NotAQuantity
from shardgrade.problems.problem import LETTERS, BugHunt, Calculation, MultipleChoice, Problem
from shardgrade.report import Report, Verdict
from shardlab.ranks.fork_client import ForkServer

_CLOSE = 5  # tolerances
_UNIT_FACTORS = [1000.0**power for power in (-4, -3, -2, -1, 1, 2)]


def _unit_error(problem: Calculation, got: float) -> str:
    """Return advice if only the unit is wrong, or else ""."""

    def is_off_by(*factors: float, tolerances: float = 1) -> bool:
        return any(problem.matches(got, f * problem.answer, tolerances) for f in factors)

    if problem.measure == "bytes":
        # Only for the unit that suits the answer, and exactly: a rough answer can come near it.
        binary = 1.024 ** int(math.log(problem.answer, 1000))
        if is_off_by(binary, 1 / binary, tolerances=0.2):
            return "A GB is 10^9 bytes, and a GiB 2^30. Did you confuse them?"
    if problem.measure in ("bytes", "seconds") and is_off_by(*_UNIT_FACTORS):
        return f"It is off by a power of 1,000. With no unit, a number is in {problem.measure}."
    if problem.measure == "share" and is_off_by(100, 0.01):
        return "It is off by a factor of 100. Write a share as 0.25 or as 25%."
    return ""


def letter_of(stated: str, options: int) -> str:
    """Return the chosen letter. The option's text may follow it, but another letter may not."""
    match = re.fullmatch(r"(?is)\W*(?:option +)?([a-z])(?:\s*[-–().:](.*))?\W*", stated.strip())
    has_another = match and re.search(r"\b[A-Za-z]\)|^\W*[A-Za-z]\W*$", match[2] or "")
    if not match or has_another or match[1].upper() not in LETTERS[:options]:
        raise NotAQuantity(f"give one letter, from A to {LETTERS[options - 1]}")
    return match[1].upper()


def _mark_number(name: str, problem: Calculation, stated: str) -> Report:
    """Mark a calculation. A known mistake goes in the title, so the class summary counts it."""
    usual, *others = quantities.readings(stated, problem.measure)
    got, title, notes = usual.value, _topic(problem), (f"Read as {usual}.",)
    if problem.matches(got, problem.answer):
        return Report(name, problem.points, (Verdict(title, problem.points, "ok"),), notes)
    for other in others:
        if problem.matches(other.value, problem.answer):  # the mark depends on what was meant
            raise quantities.Ambiguous(usual, other)
    mistake = next((text for text, n in problem.mistakes.items() if problem.matches(got, n)), "")
    is_in_bits = re.search(r"[KMGT]b\b|bit", stated) and problem.matches(8 * got, problem.answer)
    advice = slip = ""
    if problem.measure == "bytes" and is_in_bits:
        advice = slip = "That is in bits, as Gb is. Bytes are GB."
    elif mistake:
        title += f": {mistake}"
    elif problem.measure == "count":
        advice = "A count is a whole number." * (not problem.matches(got, round(got)))
    elif slip := _unit_error(problem, got):
        advice = slip
    elif problem.matches(got, problem.answer, _CLOSE):
        advice = "It is close. Did you keep three digits in every step?"
    detail = f"{quantities.shown(got, problem.measure)} is not right. {advice}".strip()
    doubt = f"{stated[:80]!r} may have only its unit wrong" if slip else ""
    verdict = Verdict(title, problem.points, "FAIL", detail)
    return Report(name, problem.points, (verdict,), notes, doubt)


def _mark_option(name: str, problem: MultipleChoice, stated: str) -> Report:
    letter = letter_of(stated, len(problem.options))
    verdict = Verdict(_topic(problem), problem.points, "ok")
    if letter != problem.answer:
        advice = list(problem.options.values())[LETTERS.index(letter)]
        verdict = replace(verdict, mark="FAIL", detail=f"{letter} is not right. {advice}")
    return Report(name, problem.points, (verdict,), (f"Read as {letter}.",))


def _topic(problem: Problem) -> str:
    return problem.family.replace("_", " ")


def mark_stated(name: str, problem: Problem, answer: PackedAnswer) -> Report:
    """Mark a number or a letter. An unreadable answer is not judged, so a person can look at it."""
    if answer.stated is None:
        why = f'Its value is neither text nor a number: write {name} = "your answer".'
        return Report.unjudged(name, problem.points, why)
    if not answer.stated.strip():
        return UNTOUCHED.as_report(name, problem.points)
    try:
        if isinstance(problem, Calculation):
            return _mark_number(name, problem, answer.stated)
        assert isinstance(problem, MultipleChoice)
        return _mark_option(name, problem, answer.stated)
    except NotAQuantity as error:
        why = f"{answer.stated[:80]!r} cannot be read: {error}."
        return Report.unjudged(name, problem.points, why)


def _symptom(report: Report) -> str:
    """Return the first line of the failure. The other lines quote the program."""
    return report.verdicts[0].detail.partition("\n")[0] if report.verdicts else ""


def mark_program(
    name: str,
    problem: BugHunt,
    answer: PackedAnswer,
    fork_server: ForkServer,
    secret: int | None = None,
) -> Report:
    """Mark a bug hunt. If it fails exactly as a known bug does, a note names that bug."""
    hunt = families.hunt_of(problem.family)
    check = hunt.check(name, problem.setting)
    report = judge(check, answer, fork_server, secret)
    symptom = _symptom(report)
    for pitfall in hunt.pitfalls if symptom else ():
        faulty = PackedAnswer.of(name, hunts.compiled(hunt.source(problem.setting, pitfall)))
        if _symptom(judge(check, faulty, fork_server, secret)) == symptom:
            note = f"The failure looks like that of a program in which {pitfall.effect}."
            return replace(report, notes=(note, *report.notes))
    return report


def with_solution(report: Report, problem: Problem) -> Report:
    solution = "\n  ".join(["Worked solution:", *problem.solution.splitlines()])
    return replace(report, notes=(*report.notes, solution))
