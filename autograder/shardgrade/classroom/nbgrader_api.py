"""Calling nbgrader's converters and exchange, and extracting errors from their logs."""

import logging
import re
from pathlib import Path
from typing import Any

from nbgrader.apps.api import NbGraderAPI
from traitlets.config import PyFileConfigLoader

from shardgrade.classroom import interrupts
from shardgrade.classroom.course import Course
from shardlab.errors import CANNOT_WRITE, InputError

_DISK = re.compile(
    "No space left on device|Disk quota exceeded|Read-only file system|database or disk is full"
    "|attempt to write a readonly database|unable to open database file|disk I/O error"
)


def connect(course: Course) -> Any:
    """Return an `NbGraderAPI` with the course's configuration, and so the instructor's too."""
    config = PyFileConfigLoader(str(course.root / "nbgrader_config.py")).load_config()
    config.ExchangeReleaseAssignment.force = True
    config.NbGraderAPI.log_level = "WARN"
    log = logging.Logger("nbgrader")  # has no parent, so its tracebacks are not printed
    log.addHandler(logging.NullHandler())
    exchange = Path(course.exchange)
    try:
        if not exchange.exists():
            exchange.mkdir(parents=True)
            exchange.chmod(0o777)  # nbgrader insists that students can write to it
    except OSError as error:
        raise InputError(f"cannot make {exchange}: {error.strerror}. See --exchange.") from None
    return NbGraderAPI(config=config, log=log)


def cause(outcome: dict[str, Any]) -> str:
    """Return why an nbgrader call failed, or "" if it did not. A full or read-only disk raises."""
    interrupts.check()
    if outcome["success"]:
        return ""
    output = outcome.get("log", "") + outcome["error"]
    if disk := _DISK.search(output):
        raise InputError(f"cannot write in the course or its exchange: {disk[0]}. {CANNOT_WRITE}")
    lines = output.splitlines()
    causes = [line for line in lines if "Error: " in line or "Exception: " in line]
    return (causes or lines)[0].split(": ", 1)[-1][:300]


def expect_success(outcome: dict[str, Any], doing: str) -> None:
    if why := cause(outcome):
        raise InputError(f"nbgrader could not {doing}: {why}")


def context_of(resources: dict[str, Any]) -> tuple[Course, str, str]:
    """Return the course, lesson and student that an nbgrader converter is working on."""
    about = resources["nbgrader"]
    root = Path(about["db_url"].removeprefix("sqlite:///")).parent
    return Course.read(root)[0], about["assignment"], about["student"]
