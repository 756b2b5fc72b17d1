"""`shardgrade hub`: a Unix account for each person, and a JupyterHub that logs them in."""

import fcntl
import json
import os
import pwd
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from shardgrade.classroom import accounts
from shardgrade.classroom.accounts import account_name
from shardgrade.classroom.course import Course
from shardgrade.classroom.files import change_owner, write_atomically
from shardlab.errors import InputError
from shardlab.notebook import lessons

INSTRUCTORS_MENUS = ("formgrader", "course-list", "create-assignment")


def _check(course: Course) -> None:
    if os.geteuid() != 0:
        raise InputError("the Hub starts each person's server as that person: run it with sudo.")
    if not find_spec("jupyterhub"):
        raise InputError('JupyterHub is not installed: in the checkout, run pip install ".[hub]".')
    if not shutil.which("configurable-http-proxy"):
        raise InputError("the Hub's proxy is missing: npm install -g configurable-http-proxy.")
    needed = Path(sys.executable).resolve(), Path(sys.prefix, "bin"), Path(__file__), course.root
    for folder in (parent for path in needed for parent in path.parents):
        if not folder.stat().st_mode & 0o001:
            raise InputError(
                f"other users cannot enter {folder}: move what is in it to /opt or /srv."
            )


def _write_roles(course: Course, state: Path) -> None:
    """Write Jupyter's configuration for students and for the instructor, outside their homes."""
    shared = f"c.CourseDirectory.course_id = {course.id!r}\nc.Exchange.root = {course.exchange!r}\n"
    hidden = {f"@jupyter/nbgrader:{name}": True for name in INSTRUCTORS_MENUS}
    off = {f"nbgrader.server_extensions.{name}": False for name in ("formgrader", "course_list")}
    fetching = 'c.ExchangeFactory.fetch_assignment = "shardgrade.classroom.pickup.FetchOwnPaper"\n'
    fetching += f"c.FetchOwnPaper.tickets = {str(state / 'student' / 'tickets')!r}\n"
    fetching += 'c.ExchangeFactory.submit = "shardgrade.classroom.handing_in.SubmitOwnCopy"\n'
    own = course.root / "nbgrader_config.py"
    # Terminals are login shells by default, and /etc/profile would take us off their PATH.
    server = {"terminado_settings": {"shell_command": ["/bin/bash"]}}
    in_course = ["/bin/sh", "-c", 'cd "$0"; exec /bin/bash', str(course.root)]
    instructors = {"terminado_settings": {"shell_command": in_course}}
    outbound = {"released_in": str(Path(course.exchange, course.id, "outbound"))}
    sources = {"released_in": str(course.root / "source"), "patterns": ["source/*/*.ipynb"]}
    files = {
        "instructor/jupyter_server_config.json": json.dumps(
            {"ServerApp": instructors, "WorkingFolder": sources | {"opens_first": False}}
        ),
        "student/nbgrader_config.py": shared + fetching,
        "student/labconfig/page_config.json": json.dumps({"disabledExtensions": hidden}),
        "student/jupyter_server_config.json": json.dumps(
            {"ServerApp": server | {"jpserver_extensions": off}, "WorkingFolder": outbound}
        ),
        "instructor/nbgrader_config.py": f"load_subconfig({str(own)!r})\n",
    }
    for name, text in files.items():
        (state / name).parent.mkdir(parents=True, exist_ok=True)
        (state / name).write_text(text)


def _give_tickets(course: Course, students: list[str], state: Path) -> None:
    for login in students:
        account = pwd.getpwnam(account_name(login))
        path = state / "student" / "tickets" / account.pw_name
        write_atomically(path, course.ticket(login), 0o400)
        os.chown(path, account.pw_uid, account.pw_gid)


def _is_running(private: Path) -> bool:
    """Whether a Hub holds the lock. If not, take it, and keep it across `exec` for the Hub."""
    handle = os.open(private, os.O_RDONLY)
    os.set_inheritable(handle, True)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def start(course: Course, instructor: str, flags: Sequence[str]) -> None:
    """Create the accounts and start the Hub. If it is already running, only admit new people."""
    _check(course)
    students = [s.id for s in course.students() if s.id not in (instructor, *course.dropped)]
    accounts.check([instructor, *students])
    os.umask(0o022)
    state = Path(f"{course.root}-hub")
    private = state / "private"
    private.mkdir(mode=0o700, parents=True, exist_ok=True)
    for login in instructor, *students:
        accounts.make(login, private / "passwords")
    _write_roles(course, state)
    _give_tickets(course, students, state)
    exchange = Path(course.exchange)
    (exchange / course.id).mkdir(parents=True, exist_ok=True)
    # Sticky, so that a student cannot put a folder of their own in the course's place.
    exchange.chmod(0o1777)
    owner, former = pwd.getpwnam(account_name(instructor)), course.root.stat().st_uid
    for folder in course.root, exchange / course.id:
        change_owner(folder, owner.pw_uid, owner.pw_gid, former)
    people = {"instructor": owner.pw_name, "students": list(map(account_name, students))}
    people |= {"course": str(course.root), "roles": str(state)}
    write_atomically(private / "people.json", json.dumps(people))
    print(f"New accounts' passwords are in {private / 'passwords'}.", flush=True)
    if _is_running(private):
        print(f"The Hub is running, and now lets in these {len(students)} students.")
        return
    os.chdir(private)
    config = lessons.ROOT / "autograder" / "jupyterhub_config.py"
    os.execv(sys.executable, [sys.executable, "-m", "jupyterhub", "-f", str(config), *flags])
