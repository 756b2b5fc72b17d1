"""Grading an exam paper against its key, and detecting a paper that belongs to another student."""

import re
from dataclasses import replace

from shardgrade import program
from shardgrade.classroom import exams
from shardgrade.classroom.course import Course
from shardgrade.criteria import Check
from shardgrade.grading import Graded, Grader
from shardgrade.judge import UNTOUCHED, PackedAnswer
from shardgrade.problems import hunts, marking
from shardgrade.problems.papers import Paper
from shardgrade.problems.problem import BugHunt
from shardgrade.report import Report
from shardgrade.submission import Submission


def _similarity(paper: Paper, work: Submission) -> int:
    """Count the paper's questions that the file contains, plus one if it has the paper's id."""
    prose = {tuple(text.source.split()) for text in work.cells if not text.is_code}
    has_id = any(paper.id in text.id or paper.id in text.source for text in work.cells)
    return has_id + sum(tuple(question.split()) in prose for question in paper.questions)


def _whose(course: Course, own: Paper, work: Submission) -> list[str]:
    """Return a flag if the file is not the student's own paper, even if its id was removed."""
    found, most = _similarity(own, work), 1 + len(own.problems)
    if found == most:
        return []
    best = max(exams.all_papers(course, own.exam), key=lambda paper: _similarity(paper, work))
    if _similarity(best, work) > found:
        return [f"handed in the paper of {best.login}, and was marked against their own"]
    return ["the file lacks most of the questions that were drawn for them"] * (2 * found < most)


def _without_quotes(name: str, work: Submission) -> str | None:
    """Read an answer such as `midterm_1 = 12 GB`, which is clear although it is not Python."""
    match = re.search(rf"(?m)^{name} *= *([^#\n]+)", work.answers[name].source)
    return match and match[1].strip().strip("\"'“”")


def grade(
    course: Course, login: str, work: Submission, grader: Grader, only: str | None = None
) -> Graded:
    paper = exams.paper_of(course, work.lesson, login)

    def rules(name: str) -> Check:
        return Check(name=name, lesson=paper.exam, forbid=hunts.FORBIDDEN)

    answers = program.Answers({})
    if work.effort:
        answers = program.extract(work, grader.fork_server(), rules)
    repairs, flags = work.repairs + answers.repairs, _whose(course, paper, work)
    holds = {"": flags[0]} if flags else {}

    def report_of(name: str) -> Report:
        problem = paper.problems[name]
        if not work.answered(name):
            return UNTOUCHED.as_report(name, problem.points)
        answer = answers.by_name[name]
        if isinstance(problem, BugHunt):
            return marking.mark_program(name, problem, answer, grader.fork_server(), course.secret)
        if answer.stated is None and (text := _without_quotes(name, work)):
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
