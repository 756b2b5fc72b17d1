"""Opening a course directory, which brings an older one up to date."""

from pathlib import Path

from shardgrade.classroom.course import FORMAT, Course


def open_course(root: Path) -> Course:
    course, version = Course.read(root)
    if version < FORMAT:
        from shardgrade.classroom.migration import migrate  # it imports nbgrader, which is slow

        migrate(course, version)
    return course
