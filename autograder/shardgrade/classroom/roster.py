"""Reading the class roster, and looking students up."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from shardgrade.classroom import tables
from shardgrade.classroom.tables import letters
from shardlab.errors import InputError

LOGIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")  # it names a folder and a Unix account
COLUMNS = {
    "id": ("id", "userid"),
    "number": ("studentid", "idnumber", "orgdefinedid"),
    "login": ("username", "login", "loginid", "sisloginid", "netid"),
    "first": ("firstname", "givenname", "first", "forename"),
    "last": ("lastname", "surname", "familyname", "last"),
    "name": ("name", "fullname", "student", "studentname"),
    "email": ("email", "emailaddress", "mail"),
    "lms": ("lmsuserid", "lmsid", "canvasid"),
    "identifier": ("identifier",),  # GitHub Classroom's: a login, an email, a number or a name
    "github": ("githubusername",),
}
_CANVAS_OWN_ROWS = ("Points Possible", "Student, Test")


class Student(NamedTuple):
    """A student, with the fields of nbgrader's gradebook."""

    id: str
    first_name: str = ""
    last_name: str = ""
    email: str = ""
    lms_user_id: str = ""


def _as_moodle_has_them(rows: list[list[str]]) -> tables.Places:
    """Find the columns by position, in Moodle's list of participants or its export of grades."""
    layouts: dict[int | None, tables.Places] = {
        2: {"first": 0, "last": 1, "email": 2},
        5: {"first": 0, "last": 1, "number": 2, "email": 5},
    }
    return layouts.get(tables.email_column(rows), {})


def _student(row: dict[str, str]) -> Student:
    if "github" in row and not (row.get("login") or row.get("id")):
        identifier = row.get("identifier", "")
        kind = "email" if "@" in identifier else "login" if LOGIN.fullmatch(identifier) else "name"
        has_no_login = kind == "name" and not row.get("email")
        row = row | {"login": row["github"] if has_no_login else ""}
        row[kind] = identifier or row.get(kind, "")
    first, last, name, email = (row.get(key, "") for key in ("first", "last", "name", "email"))
    if not (first or last):
        if ", " in name:
            last, _, first = name.partition(", ")
        else:
            first, _, last = name.rpartition(" ")
    login = row.get("login") or row.get("id") or row.get("number") or email.partition("@")[0]
    platform = row.get("id", "") if "login" in row else ""  # as in Canvas's gradebook export
    return Student(login, first, last, email, row.get("lms") or platform)


def read(path: Path, options: tables.ReadOptions | None = None) -> list[Student]:
    options = options or tables.ReadOptions()
    students: dict[str, Student] = {}
    for line, row in tables.read_table(path, COLUMNS, _as_moodle_has_them, options).rows:
        if row.get("name") in _CANVAS_OWN_ROWS or not any(row.values()):
            why = row.get("name") or "it names nobody"
            options.notify(f"{path}, line {line} is left out: {why}")
            continue
        student = _student(row)
        if not LOGIN.fullmatch(student.id):
            raise InputError(
                f"{path}, line {line}: {student.id!r} cannot be a login. Give each student an id, "
                "username or email of letters, digits and . _ - @ only."
            )
        # GitHub Classroom knows only the identifier of a student who has not joined yet.
        if not any(student[1:]) and len(row) > 1 and "github" not in row:
            raise InputError(f"{path}, line {line} has only {student.id!r}: is it a student?")
        if students.setdefault(student.id.lower(), student) != student:
            raise InputError(f"{path}, line {line}: a second student has the id {student.id}.")
    if not students:
        raise InputError(f"{path} lists no student.")
    return list(students.values())


class Directory:
    """Finds a student by login, email, platform id or name. An ambiguous match finds nobody."""

    def __init__(self, students: Iterable[Student]) -> None:
        self._ids: dict[tuple[str, str], set[str]] = defaultdict(set)
        self.is_roster = False  # and not only the ids of those who have handed something in
        for student in students:
            self.is_roster |= bool(student.last_name or student.email)
            first, last = student.first_name, student.last_name
            keys = [("id", student.id.lower()), ("email", student.email.lower())]
            keys += [("lms", student.lms_user_id)]
            keys += [("name", letters(first + last)), ("name", letters(last + first))]
            for key in keys:
                self._ids[key].add(student.id)

    def by(self, kind: str, value: str) -> str | None:
        """Return the student's login, or None. `kind` is "id", "email", "lms" or "name"."""
        key = letters(value) if kind == "name" else value.lower()
        found = self._ids.get((kind, key), ()) if key else ()
        return next(iter(found)) if len(found) == 1 else None

    def login(self, word: str) -> str | None:
        """Look up a login. If the course has no roster, any valid login is accepted."""
        is_new = not self.is_roster and LOGIN.fullmatch(word)
        return self.by("id", word) or (word if is_new else None)

    def named(self, name: str, number: str) -> str | None:
        if self.is_roster:
            return self.by("name", name)
        return self.login(f"{letters(name).encode('ascii', 'ignore').decode()}{number}")
