"""A term's events in any order, against a simple model of the right marks.

The model knows when each submission was really made, and which facts the course was given.
"""

import csv
import math
import os
import shutil
import signal
import tempfile
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine
from nbgrader.utils import notebook_hash
from traitlets.config import Config

from shardgrade import program
from shardgrade.classroom import (
    exams,
    exchange,
    lateness,
    marks,
    nbgrader_api,
    nbgrader_export,
    results,
    times,
)
from shardgrade.classroom.opening import open_course
from shardgrade.judge import PackedAnswer
from shardgrade.problems import families
from shardgrade.problems.problem import Calculation
from tests.autograder import LESSON, cell, code
from tests.autograder.classroom import (
    WRITTEN,
    answered,
    archive,
    into_canvas,
    mark,
    quick_grader,
    reword,
    shardgrade,
    submit,
)
from tests.support import mostly_extended

START, EXAM = datetime(2027, 2, 1), "quiz"
STUDENTS = st.sampled_from(["ada", "bo"])
QUIZ_DUE = 10.25
LATE_DAYS = st.sampled_from([2, 1, 0])
DUE = st.sampled_from([0.25, 30.25, 55.25, 200.25])  # hours after the start
WAIT = st.sampled_from([1, 1, 30])
POINTS, PROSE = st.sampled_from([5, 2]), st.sampled_from(["One.", "Two.", ""])
WORK = st.tuples(POINTS, PROSE) | st.tuples(POINTS, PROSE) | st.sampled_from([(None, ""), "bad"])
NAMES = {"ada": ("Ada Lovelace", 11), "bo": ("Bo Müller", 12)}


def at(hours):
    return START + timedelta(hours=hours)


def days_after(due, time):
    return max(0, math.ceil((time - due) / 24))


@dataclass(eq=False)
class Submission:
    work: object  # (points, prose), or "bad"
    source: str
    time: float  # when it was really made
    release: int
    told: float | None = None  # the time that the course was told
    on_time: bool = False  # by the word of Canvas or of the instructor
    accepted: bool = False
    secret: str = ""
    lost_to_teammate: bool = False
    accepted_marks: set = field(default_factory=set)  # pairs of a team's marks that differ

    @property
    def answers(self):
        return set() if self.work == "bad" else {n for n, part in enumerate(self.work) if part}

    def days_late(self, due):
        """None if what the course was told is missing or false, and that matters."""
        if self.told is None:
            return 0 if self.on_time else None
        return days if (days := days_after(due, self.time)) == days_after(due, self.told) else None

    def can_be_ordered_after(self, other):
        return self.told is not None or self.source in ("folder", other.source)


@dataclass
class Facts:
    submissions: list = field(default_factory=list)
    counts: Submission | None = None
    in_doubt: list = field(default_factory=list)  # submissions that wait for a decision
    result: tuple = (None, None, 0)  # the submission and release last graded, and how strictly
    is_graded: bool = False
    extension: float | None = None
    dropped: bool = False
    written: dict = field(default_factory=dict)  # a mark by hand for each prose
    overrides: dict = field(default_factory=dict)  # and for each code answer
    exam_is_right: bool | None = None
    exam_waits: bool = False
    exam_times: list = field(default_factory=list)  # of the one that counts, then of any in doubt

    def receive(self, new, is_newest=True):
        if self.dropped:
            return
        self.submissions.append(new)
        old = self.counts
        if old and not (is_newest and new.can_be_ordered_after(old) and old.answers <= new.answers):
            return self.in_doubt.append(new)
        self.counts, self.is_graded = new, False
        self.in_doubt = [other for other in self.in_doubt if not new.can_be_ordered_after(other)]

    def points(self, release):
        """The points before any penalty, and whether they are final."""
        if not self.is_graded or self.counts.work == "bad":
            return None, False
        points, prose = self.counts.work
        automatic = max(0, (points or 0) - self.result[2])
        for_code = self.overrides.get(points, None if self.overrides else automatic)
        for_prose = self.written.get(prose, None if prose else 0)
        may_be_unfair = self.counts.release != release and automatic < 5
        is_unfair = may_be_unfair and not (self.counts.accepted or points in self.overrides)
        return (for_code or 0) + (for_prose or 0), None not in (
            for_code,
            for_prose,
        ) and not is_unfair


def quick_extract(handed_in, *_):
    """An exam's answers, read without running them."""
    stated = {name: text.split('"')[1] for name, text in handed_in.texts_of_answers.items()}
    return program.Answers({name: PackedAnswer(stated=text) for name, text in stated.items()})


def one_calculation(course, exam):
    """Draw an exam whose only problem is a calculation, worth 2 points."""
    sums = [f for f in families.of_lesson("16_llama") if isinstance(f.draw("1"), Calculation)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(families, "of_lesson", lambda lesson: sums[:1])
        assert shardgrade(course, "exam", exam, "--lessons", "16") == 0


class Term(RuleBasedStateMachine):
    def __init__(self, template):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir=template.parent))
        self.course = Path(shutil.copytree(template, self.folder / "course"))
        (self.folder / "exchange" / "course" / "inbound").mkdir(parents=True)
        self.now, self.due, self.release, self.version, self.uploads = 0, 30.25, 0, 0, []
        self.facts, self.solutions_are_out = {"ada": Facts(), "bo": Facts()}, False
        self.late_days, self.quiz_is_homework, self.is_team = 0, False, False
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr(times, "now", lambda: at(self.now))
        # No test can set a ctime either, so here the mtime stands for it.
        self.patch.setattr(exchange, "_last_change", lambda s: times.from_epoch(s.st_mtime))
        self.patch.setattr(results, "_version_of_code", lambda: f"{self.version:02x}")
        self.patch.setattr(results, "grader", lambda c: quick_grader(c, self.version % 2))
        self.patch.setattr(program, "extract", quick_extract)
        (self.folder / "exchange").chmod(0o777)
        self.run("init", "--exchange", self.folder / "exchange", "--due", f"00={at(self.due)} UTC")

    def run(self, *words):
        assert shardgrade(self.course, *words) == 0

    def new(self, work, source, wait):
        """A submission that is made after that many hours, and its notebook."""
        self.now += wait
        submission = Submission(work, source, self.now, self.release)
        if work == "bad":
            return submission, f"{{ {self.now}"
        notebook = answered(self.course, *work)
        notebook["cells"].append(code(f"# saved at {self.now}"))
        return submission, notebook

    def into_exchange(self, student, notebook, claimed, lesson=LESSON):
        folder = submit(self.course, student, notebook, at(claimed), lesson)
        for path in folder, *folder.iterdir():
            os.utime(path, (at(self.now).replace(tzinfo=UTC).timestamp(),) * 2)
        return (folder / "submission_secret.txt").read_text()

    def download(self, files, hours):
        dates = {name: at(hour) for name, hour in zip(files, hours)}
        return archive(self.folder / f"{self.now}-{hours}.zip", files, dates)

    def sheet(self, student, hours):
        (self.folder / "times.csv").write_text(f"id,submitted\n{student},{at(hours)} UTC\n")
        return "--times", self.folder / "times.csv"

    def is_active(self, student):
        return not self.facts[student].dropped

    def members(self, student):
        return list(self.facts) if self.is_team else [student]

    def work_of(self, student):
        """Whose submission counts, and the other submissions that may count after a decision."""
        members = [self.facts[member] for member in self.members(student)]
        in_doubt = [other for facts in members for other in facts.in_doubt]
        standing = [f for f in members if not (self.is_team and f.counts.lost_to_teammate)]
        author = max(standing, key=lambda facts: facts.counts.told or -1)
        for other in (facts.counts for facts in standing if facts is not author):
            is_older = other.told is not None and other.told < author.counts.told
            in_doubt += [] if is_older and other.answers <= author.counts.answers else [other]
        return author, in_doubt

    def due_for(self, student):
        return max(self.due, *(self.facts[m].extension or 0 for m in self.members(student)))

    def penalty_days(self, student, lesson):
        """The days that late days do not cover, in every way that the open decisions can go."""
        (author, in_doubt), due = self.work_of(student), self.due_for(student)
        days = {
            LESSON: [each.days_late(due) for each in (author.counts, *in_doubt)],
            EXAM: [days_after(QUIZ_DUE, time) for time in self.facts[student].exam_times] or [0],
        }
        if (own := days[lesson][0]) is None or (lesson == EXAM and not self.quiz_is_homework):
            return {own}
        first = EXAM if due > QUIZ_DUE else LESSON
        earlier = days[first] if first != lesson and self.quiz_is_homework else [0]
        spent = range(9) if None in earlier else earlier
        return {max(0, own - max(0, self.late_days - each)) for each in spent}

    def marks_that_differ(self, student):
        """Give the author a teammate's mark for the same answer, or return the two marks."""
        author = self.work_of(student)[0]
        if self.is_team and author.is_graded and author.counts.work != "bad":
            (other,), prose = (
                (f for f in self.facts.values() if f is not author),
                author.counts.work[1],
            )
            if prose in other.written and prose not in author.written:
                author.written[prose] = other.written.pop(prose)
            if prose in other.written and author.written[prose] != other.written[prose]:
                return {(author.written[prose], other.written[prose])}
        return set()

    def expected(self, student):
        """The lesson's score, and whether it is final."""
        (author, in_doubt), differ = self.work_of(student), self.marks_that_differ(student)
        (points, is_final), days = author.points(self.release), self.penalty_days(student, LESSON)
        if points is None:
            return None, False
        is_certain = len(days) == 1 and None not in days and differ <= author.counts.accepted_marks
        score = round(max(0, points - 0.7 * (min(days) or 0)), 2)
        return score, is_final and is_certain and not in_doubt

    def expected_in_quiz(self, student):
        facts, days = self.facts[student], self.penalty_days(student, EXAM)
        score = round(max(0, 2 * (facts.exam_is_right - 0.1 * min(days))), 2)
        return score, len(days) == 1 and not facts.exam_waits

    @initialize(wait=WAIT, late_days=LATE_DAYS, is_team=st.sampled_from([True, False]))
    def begin_with_marked_work(self, wait, late_days, is_team):
        self.submit("ada", (5, "One."), wait, False)
        self.upload("bo", (2, "Two."), "folder", 1, True)
        self.grade(False)
        self.mark_by_hand("ada", 1.5, False)
        self.mark_by_hand("bo", 2, False)
        self.set_late_days(late_days, True)
        self.hand_in_the_exam("ada", True, False)
        if is_team:
            self.form_or_split_the_team()

    @rule(days=LATE_DAYS, quiz_is_homework=st.booleans())
    def set_late_days(self, days, quiz_is_homework):
        self.run("init", "--late-days", days)
        if quiz_is_homework != self.quiz_is_homework:
            self.run("exam", EXAM, "--homework" if quiz_is_homework else "--no-homework")
        self.late_days, self.quiz_is_homework = days, quiz_is_homework

    # test_teams.py covers a team's marks by hand on code.
    @precondition(lambda self: not any(facts.overrides for facts in self.facts.values()))
    @rule()
    def form_or_split_the_team(self):
        (path := self.folder / "teams.csv").write_text("team,login\nred,ada\nred,bo\n")
        self.run("init", "--teams", "none" if self.is_team else path, "--teams-for", "00")
        self.is_team = not self.is_team

    @rule(student=STUDENTS, work=WORK, wait=WAIT, backdated=st.booleans())
    def submit(self, student, work, wait, backdated):
        if self.is_active(student):  # a dropped student cannot log in
            claimed = self.now + (0.5 if backdated else wait)
            new, notebook = self.new(work, "exchange", wait)
            new.told, new.secret = claimed, self.into_exchange(student, notebook, claimed)
            self.run("import", "00")
            self.facts[student].receive(new)

    @rule(
        student=STUDENTS,
        work=WORK,
        source=st.sampled_from(["folder", "Moodle", "Canvas"]),
        wait=WAIT,
        with_times=st.booleans(),
    )
    def upload(self, student, work, source, wait, with_times):
        (new, notebook), (name, number) = self.new(work, source, wait), NAMES[student]
        new.told = new.time if with_times else None
        new.on_time = source == "Canvas" and new.time <= self.due
        path = {
            "folder": f"{student}/work.ipynb",
            "Moodle": f"{name}_{number}_assignsubmission_file/work.ipynb",
            "Canvas": f"x_{'LATE_' * (not new.on_time)}{number}_{self.now}_work.ipynb",
        }[source]
        zipped = self.download({path: notebook}, [new.time])
        self.run("import", "00", zipped, *(self.sheet(student, new.time) if with_times else ()))
        self.facts[student].receive(new)
        self.uploads += [zipped] * self.is_active(student)

    @rule(student=STUDENTS)
    def upload_two_complete_notebooks(self, student):
        _, older = self.new((2, "One."), "folder", 1)
        new, newer = self.new((5, "One."), "folder", 1)
        files = {f"{student}/a.ipynb": newer, f"{student}/z.ipynb": older}
        self.run("import", "00", self.download(files, [self.now, self.now - 1]))
        self.facts[student].receive(new)

    @rule(data=st.data())
    def import_an_earlier_download_again(self, data):
        self.run("import", "00", data.draw(st.sampled_from(self.uploads)))
        self.run("import", "00")

    @rule(student=STUDENTS, work=WORK, first_by=st.sampled_from(["exchange", "folder"]))
    def import_by_hand_before_older_work_arrives(self, student, work, first_by):
        facts = self.facts[student]
        if facts.dropped:
            return
        older, notebook = self.new(work, first_by, 1)
        source = []
        if first_by == "exchange":
            older.told, older.secret = self.now, self.into_exchange(student, notebook, self.now)
        else:
            source = [self.download({f"{student}/work.ipynb": notebook}, [self.now])]
        self.upload(student, (5, "Two."), "folder", 1, False)
        self.run("import", "00", *source)
        facts.receive(older, is_newest=False)

    @rule(student=STUDENTS, data=st.data())
    def choose_a_submission(self, student, data):
        if not (facts := self.facts[student]).dropped:
            number = data.draw(st.integers(1, len(facts.submissions)))
            self.run("decide", "00", student, "--use", number)
            facts.is_graded &= facts.counts is facts.submissions[number - 1]
            facts.counts = facts.submissions[number - 1]
            for member in self.members(student):
                self.facts[member].in_doubt = []
                for submission in self.facts[member].submissions:
                    submission.lost_to_teammate = member != student

    @rule(student=STUDENTS, by_table=st.booleans())
    def give_the_real_time(self, student, by_table):
        if (facts := self.facts[student]).dropped:
            return
        if by_table and not facts.in_doubt:
            self.run("import", "00", *self.sheet(student, facts.counts.time))
        else:
            self.run("decide", "00", student, "--time", f"{at(facts.counts.time)} UTC")
        facts.counts.told = facts.counts.time

    @rule()
    def count_untimed_work_as_on_time(self):
        self.run("decide", "00", "--on-time")
        for student, facts in self.facts.items():
            if any(map(self.is_active, self.members(student))):
                facts.counts.on_time |= facts.counts.source != "Canvas"

    @rule()
    def fix_the_question(self):
        self.release += 1
        reword(self.course, f"Shift it by {self.release}.")
        for facts in self.facts.values():
            facts.is_graded = False

    @rule(student=STUDENTS)
    def accept_the_scores(self, student):
        if (facts := self.work_of(student)[0]).is_graded and self.is_active(student):
            self.run("decide", "00", student, "--accept")
            facts.counts.accepted_marks |= self.marks_that_differ(student)
            facts.counts.accepted |= facts.counts.release != self.release

    @rule()
    def upgrade_to_other_checks(self):
        self.version += 1

    @rule(regrade=st.booleans())
    def grade(self, regrade):
        if authors := [self.work_of(student)[0] for student in filter(self.is_active, self.facts)]:
            self.run("grade", "00", *["--regrade"] * regrade)
        for facts in self.facts.values() if self.is_team and authors else ():
            facts.is_graded = False
        for facts in authors:
            if regrade or facts.result[:2] != (facts.counts, self.release):
                facts.result = facts.counts, self.release, self.version % 2
            facts.is_graded = True

    @precondition(lambda self: not self.is_team)
    @precondition(lambda self: self.is_active("ada") and self.facts["ada"].counts.work != "bad")
    @rule()
    def press_control_c_while_grading(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(marks, "entered", lambda *_: None)  # so that it has something to do
            patch.setattr(lateness, "update", lambda *_: signal.raise_signal(signal.SIGINT))
            assert shardgrade(self.course, "grade", "00", "--student", "ada") == 130
        assert (
            marks.for_lesson(open_course(self.course), LESSON, "ada")[0].status == marks.NOT_GRADED
        )
        self.grade(False)

    @rule(student=STUDENTS, score=st.sampled_from([0, 1.5, 2]), on_code=st.booleans())
    def mark_by_hand(self, student, score, on_code):
        facts, on_code = self.facts[student], on_code and not self.is_team
        if facts.is_graded and (work := facts.counts.work) != "bad":
            mark(self.course, student, score, "ring_shift_check" if on_code else WRITTEN)
            (facts.overrides if on_code else facts.written)[work[not on_code]] = score

    @rule(hours=DUE)
    def move_the_due_date(self, hours):
        self.run("init", "--due", f"00={at(hours)} UTC")
        self.due = hours

    @rule(student=STUDENTS, hours=st.none() | DUE)
    def extend(self, student, hours):
        until = "none" if hours is None else f"{at(hours)} UTC"
        self.run("init", "--extension", f"{student}:00={until}")
        self.facts[student].extension = hours

    @rule(student=STUDENTS)
    def drop_or_take_back(self, student):
        facts = self.facts[student]
        self.run("init", "--undrop" if facts.dropped else "--drop", student)
        facts.dropped = not facts.dropped

    def active(self):
        return {student: self.expected(student) for student in filter(self.is_active, self.facts)}

    @rule()
    def export(self):
        self.run("export", "00", "--for", "canvas")
        with open(self.course / "export" / "lessons.csv", encoding="utf-8-sig") as file:
            rows = {row["student"]: row for row in csv.DictReader(file)}
        assert rows.keys() & self.facts.keys() == self.active().keys()
        before = {(student, LESSON): -1 for student in ("ada", "bo", "ed")}
        in_canvas = into_canvas(self.course / "export", {LESSON: 70}, before)
        summary = (self.course / "export" / "summary.html").read_text()
        waiting = summary.partition("Marks that wait")[2].partition("</ul>")[0]
        config = Config(CourseDirectory={"root": str(self.course)})
        nbgrader_export.FinalMarks(
            config=config, to=str(path := self.folder / "grades.csv")
        ).export(None)
        stock = csv.DictReader(path.read_text().splitlines())
        from_nbgrader = {r["student_id"]: r["score"] for r in stock if r["assignment"] == LESSON}
        assert (in_canvas["ed", LESSON], from_nbgrader["ed"]) == (-1, "")
        for student, (score, is_final) in self.active().items():
            assert rows[student]["score"] == ("" if score is None else f"{score:g}")
            assert (
                (rows[student]["status"] == "graded") == is_final == (f"{student} (" not in waiting)
            )
            assert in_canvas[student, LESSON] == (pytest.approx(10 * score) if is_final else -1)
            assert from_nbgrader[student] == (f"{score:g}" if is_final else "")
            self.check_page(self.page_of(student), student)

    def page_of(self, student):
        return self.course / "feedback" / student / LESSON / f"{LESSON}.html"

    @precondition(lambda self: any(self.course.glob(f"autograded/*/{LESSON}")))
    @rule()
    def generate_feedback_in_formgrader(self):
        kept = [p for s in self.facts if not self.is_active(s) and (p := self.page_of(s)).exists()]
        assert nbgrader_api.connect(open_course(self.course)).generate_feedback(LESSON)["success"]
        assert all(map(Path.exists, kept))
        for student, (score, _) in self.active().items():
            if score is not None:
                self.check_page(self.page_of(student), student)

    @rule()
    def post_feedback(self):
        outbox = self.folder / "exchange" / "course" / "feedback"
        shutil.rmtree(outbox, ignore_errors=True)
        self.run("release", "00", "--feedback")
        for student in self.active():
            if secret := self.facts[student].counts.secret:
                name = notebook_hash(secret=secret, notebook_id="renamed")
                self.check_page(outbox / f"{name}.html", student)

    def check_page(self, path, student):
        score, is_final = self.active()[student]
        assert path.exists() == (score is not None)
        if score is not None:
            assert ("Late days:" in path.read_text()) == bool(self.late_days)
            assert (
                f"Score: {float(score)} / 7.0{'' if is_final else ' so far'})" in path.read_text()
            )

    @rule(student=STUDENTS, is_right=st.booleans(), then_post=st.booleans())
    def hand_in_the_exam(self, student, is_right, then_post):
        if (facts := self.facts[student]).dropped:
            return
        self.now += 1
        paper = exams.paper_of(open_course(self.course), EXAM, student)
        notebook, answer = paper.notebook(), paper.problems["quiz_1"].answer
        cell(notebook, "quiz_1")["source"] = f'quiz_1 = "{answer * (1 if is_right else 77)}"'
        notebook["cells"].append(code(f"# saved at {self.now}"))
        self.into_exchange(student, notebook, self.now, EXAM)
        self.run("import", EXAM)
        self.run("grade", EXAM)
        facts.exam_waits |= self.solutions_are_out
        if facts.exam_is_right is None or not self.solutions_are_out:
            facts.exam_is_right, facts.exam_times = is_right, []
        facts.exam_times.append(self.now)
        if then_post:
            self.run("release", EXAM, "--feedback")
            self.solutions_are_out = True

    @rule()
    def try_to_redraw_the_exam_after_formgrader_withdrew_it(self):
        self.run("release", EXAM)
        assert nbgrader_api.connect(open_course(self.course)).unrelease(EXAM)["success"]
        assert shardgrade(self.course, "exam", EXAM, "--lessons", "17", "--replace") == 2

    @invariant()
    def formgrader_and_our_marks_are_the_models(self):
        course = open_course(self.course)
        formgrader = nbgrader_api.connect(course)  # asked before our commands update anything
        for_the_term = {row["id"]: row["score"] for row in formgrader.get_students()}
        totals = {row["student"]: row["score"] for row in formgrader.get_submissions(LESSON)}
        rows = [row for row in marks.for_lesson(course, LESSON) if row.student.id in self.facts]
        found = {row.student.id: (row.score and round(row.score, 2), row.is_final) for row in rows}
        assert found == self.active(), [row.status for row in rows]
        for student, (score, is_final) in self.active().items():
            assert not is_final or totals[student] == pytest.approx(score)
            in_quiz, quiz_is_final = 0, True
            if self.facts[student].exam_times:
                in_quiz, quiz_is_final = self.expected_in_quiz(student)
                (row,) = marks.for_lesson(course, EXAM, student)
                assert (round(row.score, 2), row.is_final) == (in_quiz, quiz_is_final), row.status
            if is_final and quiz_is_final:
                assert for_the_term[student] == pytest.approx(score + in_quiz)

    def teardown(self):
        try:
            if self.facts["bo"].counts:
                self.grade(False)
                self.formgrader_and_our_marks_are_the_models()
        finally:
            self.patch.undo()


@pytest.mark.extended
@pytest.mark.parametrize(
    "terms", [*mostly_extended([1, 3]), pytest.param(10, marks=pytest.mark.slow)]
)
def test_marks_follow_the_facts_whatever_the_order_of_events(terms, small):
    one_calculation(small, EXAM)
    assert shardgrade(small, "init", "--due", f"{EXAM}={at(QUIZ_DUE)} UTC") == 0
    brief = settings(
        max_examples=terms,
        stateful_step_count=25,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_machine(seed(terms)(partial(Term, small)), settings=brief)
