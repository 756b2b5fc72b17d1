"""`shardgrade exam`: generating and storing a different paper for each student.

Students get `exams/NAME/LOGIN/`. Only the instructor sees `keys/NAME/`, which has each paper with
its answers. Grading reads only the keys, so a paper is never generated twice, and an upgrade that
changes a problem family does not change a mark.
"""

import json
import random
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path

from shardgrade import submission
from shardgrade.classroom import exam_dates
from shardgrade.classroom.course import Course, resolve_lesson
from shardgrade.classroom.files import write_atomically
from shardgrade.problems import families, papers
from shardgrade.problems.papers import Paper
from shardgrade.problems.problem import Family, as_data, from_data
from shardgrade.submission import Ungradable
from shardgrade.templates import macros
from shardlab.encoding import Notify
from shardlab.errors import InputError
from shardlab.notebook import lessons

FORMAT = 1  # of the files in keys/
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,39}")
_MAX_DRAWS = 50  # attempts to find a paper that no other student has


def key_of(course: Course, exam: str, login: str) -> Path:
    return course.root / "keys" / exam / "papers" / f"{login}.json"


@lru_cache(maxsize=4096)
def _read(path: Path, version: int) -> Paper:
    try:
        data = json.loads(path.read_bytes())
        if data.pop("format") > FORMAT:
            raise InputError(f"{path} was made by a newer shardlab: upgrade this one.")
        problems = {name: from_data(problem) for name, problem in data.pop("problems").items()}
        return Paper(**data, problems=problems)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is damaged ({error}): restore it from a backup.") from None


def paper_of(course: Course, exam: str, login: str) -> Paper:
    path = key_of(course, exam, login)
    if not path.exists():
        raise Ungradable(f"no paper of {exam} was drawn for {login}: whose did they hand in?")
    return _read(path, path.stat().st_mtime_ns)


def all_papers(course: Course, exam: str) -> list[Paper]:
    paths = sorted(key_of(course, exam, "any").parent.glob("*.json"))
    return [paper_of(course, exam, path.stem) for path in paths]


def _choose(course: Course, exam: str, chosen: list[str], count: int | None) -> list[Family]:
    """Return all the lessons' problem families, or `count` of them, spread over the lessons."""
    by_lesson = [families.of_lesson(lesson) for lesson in chosen]
    every = [family for own in by_lesson for family in own]
    if count is None:
        return every
    if not 1 <= count <= len(every):
        raise InputError(f"--problems must be from 1 to {len(every)}, for these lessons.")
    rng = random.Random(course.sign("families", exam))
    turns = zip_longest(*(rng.sample(own, len(own)) for own in rng.sample(by_lesson, len(chosen))))
    taken = [family for turn in turns for family in turn if family][:count]
    return [family for family in every if family in taken]


def _draw(course: Course, exam: str, login: str, chosen: list[Family], taken: set[str]) -> Paper:
    for attempt in range(_MAX_DRAWS):
        drawn = [family.draw(course.sign("paper", exam, login, attempt)) for family in chosen]
        if (content := repr(drawn)) not in taken:
            taken.add(content)
            problems = dict(zip(papers.names(exam, len(drawn)), drawn))
            return Paper(exam, login, course.sign("id", exam, login, content)[:10], problems)
    raise InputError("so few problems cannot give everyone a different paper: add a lesson.")


def _check_name(course: Course, exam: str) -> None:
    if not _NAME.fullmatch(exam) or exam == "practice":
        raise InputError(
            f"{exam!r} cannot name an exam: take up to 40 letters, digits, _ and -, with a letter "
            "first, such as midterm."
        )
    for other in course.lessons:
        is_alike = papers.names(other.lower(), 1) == papers.names(exam.lower(), 1)
        if is_alike and not (other == exam and course.is_exam(exam)):
            raise InputError(f"the course has {other} already: choose another name.")


def _expect_unused(course: Course, exam: str) -> None:
    was_released = exam_dates.first(course, exam, exam_dates.RELEASED)
    if was_released or any(course.root.glob(f"submitted/*/{exam}")):
        raise InputError(f"{exam} is in the students' hands, so it stays: choose another name.")


def _set_aside(course: Course, exam: str) -> Path:
    """Move the exam's files to `replaced/`. They may have been printed, or have answers in them."""
    parent = course.root / "replaced" / exam
    target = parent / str(len(list(parent.glob("*"))) + 1)
    target.mkdir(parents=True)
    for folder in "exams", "keys", "source", "release":
        if (old := course.root / folder / exam).exists():
            old.rename(target / folder)
    return target


def draw(
    course: Course,
    exam: str,
    words: Sequence[str],
    count: int | None,
    replace: bool,
    notify: Notify,
) -> list[Paper]:
    """Generate a paper for each student who has none, and write any missing file of the exam."""
    _check_name(course, exam)
    keys = course.root / "keys" / exam
    if replace:
        _expect_unused(course, exam)
    is_new = replace or not course.is_exam(exam)
    stored = {} if is_new else json.loads((keys / "exam.json").read_bytes())
    named = sorted({resolve_lesson(word, lessons.shipped()) for word in words})
    picked = named or stored.get("lessons")
    if not picked:
        raise InputError("name the lessons to draw from, as in --lessons 01 06 14.")
    if stored and (picked != stored["lessons"] or count not in (None, len(stored["families"]))):
        raise InputError(
            f"{exam} has {len(stored['families'])} problems on {', '.join(stored['lessons'])}: "
            "choose another name, or add --replace to draw new papers in its place."
        )
    chosen = _choose(course, exam, picked, count if is_new else None)
    if stored:
        chosen = [family for family in chosen if family.name in stored["families"]]
    students = {s.id: s for s in course.students() if s.id not in course.dropped}
    if not students:
        raise InputError("the course has no students: give shardgrade init a --roster first.")

    old = [] if is_new else all_papers(course, exam)
    taken = {repr(list(paper.problems.values())) for paper in old}
    lacking = sorted(students.keys() - {paper.login for paper in old})
    new = [_draw(course, exam, login, chosen, taken) for login in lacking]

    if replace and course.is_exam(exam):  # only now that every paper has been drawn
        notify(f"The old papers and their key are in {_set_aside(course, exam)}.")
    about = {"format": FORMAT, "lessons": picked, "families": [family.name for family in chosen]}
    write_atomically(keys / "exam.json", json.dumps(about, indent=1))
    for paper in new:
        problems = {name: as_data(problem) for name, problem in paper.problems.items()}
        data = {"format": FORMAT, **vars(paper), "problems": problems}
        write_atomically(key_of(course, exam, paper.login), json.dumps(data, indent=1))
    current = sorted((p for p in [*old, *new] if p.login in students), key=lambda p: p.login)
    names = {login: f"{s.first_name} {s.last_name}".strip() for login, s in students.items()}
    _write_files(course, exam, current, names)
    if old:
        notify(f"Drew {len(new)} more. The {len(old)} papers that were there are as they were.")
    return current


def _write_files(course: Course, exam: str, drawn: list[Paper], names: dict[str, str]) -> None:
    for paper in drawn:
        folder = course.root / "exams" / exam / paper.login
        if not (path := folder / f"{exam}.ipynb").exists():
            write_atomically(path, lessons.as_file(paper.notebook()))
        if not (path := folder / f"{exam}.html").exists():
            write_atomically(path, paper.page(names[paper.login]))
    key = macros("exam").key(exam, drawn, names)
    write_atomically(course.root / "keys" / exam / "key.html", key)
    if not (source := course.root / "source" / exam / f"{exam}.ipynb").exists():
        points = [problem.points for problem in drawn[0].problems.values()]
        write_atomically(source, lessons.as_file(papers.cover(exam, points)))


@contextmanager
def typed_in(course: Course, exam: str, source: Path, notify: Notify) -> Iterator[Path]:
    """Yield the folder to import. In the exam's own folder, only papers with answers count.

    A blank paper there was never handed in, and must not replace one that was.
    """
    if not source.resolve().is_relative_to(course.root / "exams" / exam):
        yield source
        return
    with tempfile.TemporaryDirectory(dir=course.root) as answered:
        blank = []
        for paper in all_papers(course, exam):
            path = course.root / "exams" / exam / paper.login / f"{exam}.ipynb"
            if not (path.exists() and path.is_relative_to(source.resolve())):
                continue
            if submission.read(path, {exam: paper.notebook()}).effort:
                Path(answered, paper.login).mkdir()
                shutil.copy2(path, Path(answered, paper.login))
            else:
                blank.append(paper.login)
        if not any(Path(answered).iterdir()):
            raise InputError(f"no paper in {source} has an answer: type them in, and save.")
        if blank:
            notify(f"Not imported: the {len(blank)} papers there that have no answer.")
        yield Path(answered)
