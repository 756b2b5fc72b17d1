"""Grading a paper against its key, and noticing one that was drawn for someone else."""

import re
from dataclasses import replace

from shardgrade import program
from shardgrade.classroom import exams
from shardgrade.classroom.course import Course
from shardgrade.criteria import Check
from shardgrade.grading import Examiner, Graded
from shardgrade.judge import UNTOUCHED, PackedAnswer
from shardgrade.problems import hunts, marking
from shardgrade.problems.papers import Paper
from shardgrade.problems.problem import BugHunt, Calculation, MultipleChoice
from shardgrade.report import Report
from shardgrade.submission import Submission


def _signs_of(paper: Paper, handed_in: Submission) -> int:
    """How many of its questions the file has, and one more for its id."""
    prose = {tuple(text.source.split()) for text in handed_in.cells if not text.is_code}
    has_id = any(paper.id in text.id or paper.id in text.source for text in handed_in.cells)
    return has_id + sum(tuple(question.split()) in prose for question in paper.questions)


def _whose(course: Course, own: Paper, handed_in: Submission) -> list[str]:
    """A flag, unless the file is the student's own paper. Its questions tell, if its id is gone."""
    found, most = _signs_of(own, handed_in), 1 + len(own.problems)
    if found == most:
        return []
    best = max(exams.all_papers(course, own.exam), key=lambda paper: _signs_of(paper, handed_in))
    if _signs_of(best, handed_in) > found:
        return [f"handed in the paper of {best.login}, and was marked against their own"]
    return ["the file lacks most of the questions that were drawn for them"] * (2 * found < most)


def _without_quotes(name: str, handed_in: Submission) -> str | None:
    """`midterm_1 = 12 GB` is no Python, but it is an answer."""
    match = re.search(rf"(?m)^{name} *= *([^#\n]+)", handed_in.answers[name].source)
    return match and match[1].strip().strip("\"'“”")


def grade(
    course: Course, login: str, handed_in: Submission, examiner: Examiner, only: str | None = None
) -> Graded:
    paper = exams.paper_of(course, handed_in.lesson, login)

    def rules(name: str) -> Check:
        return Check(name=name, lesson=paper.exam, forbid=hunts.FORBIDDEN)

    answers = program.Answers({})
    if handed_in.effort:
        answers = program.extract(handed_in, examiner.fork_server(), rules)
    repairs, flags = handed_in.repairs + answers.repairs, _whose(course, paper, handed_in)
    holds = {"": flags[0]} if flags else {}

    def report_of(name: str) -> Report:
        problem = paper.problems[name]
        if not handed_in.answered(name):
            return UNTOUCHED.as_report(name, problem.points)
        answer = answers.by_name[name]
        if isinstance(problem, BugHunt):
            return marking.mark_program(
                name, problem, answer, examiner.fork_server(), course.secret
            )
        assert isinstance(problem, (Calculation, MultipleChoice))
        if answer.stated is None and (text := _without_quotes(name, handed_in)):
            repairs.append(f"{name}: read as text, though its cell does not run")
            answer = PackedAnswer(stated=text)
        return marking.mark_stated(name, problem, answer)

    reports = {}
    for name in (name for name in paper.problems if only in (None, name)):
        report = report_of(name)
        if report.doubt:
            flags.append(f"{name}: {report.doubt}")
        if report.doubt and report.judged:  # one that is not judged has no score to accept
            holds[name] = flags[-1]
        waits = ("This waits for your instructor.",) * (not report.judged)
        report = replace(report, notes=(*report.notes, *waits))
        reports[name] = marking.with_solution(report, paper.problems[name])
    return Graded(reports, {}, repairs, flags + answers.flags, holds)
