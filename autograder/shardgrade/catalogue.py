"""Finding the check of an exercise by name. An instructor's checks override the built-in ones."""

import json
import runpy
import threading
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from pathlib import Path

from shardgrade import markup
from shardgrade.criteria import Check
from shardlab.errors import InputError
from shardlab.notebook import lessons

LOCAL_EXERCISES = "exercises.py"  # an instructor's own, beside the notebook
_LOCAL_MODULE = "shardgrade_local"  # not importable, so its drivers are pickled by value

_local: dict[str, Check] = {}
_loaded: dict[str, tuple[bytes, list[str]]] = {}  # by folder name: the file, and its exercises
# A local exercise is added before it has its criteria, and a class is graded on several threads.
_loading = threading.RLock()


def of_lesson(lesson: str) -> dict[str, Check]:
    """Return a lesson's built-in checks by name. Only that lesson's module is imported."""
    module = import_module(f"shardgrade.exercises.lesson_{lesson[:2]}")
    return {check.name: check for check in vars(module).values() if isinstance(check, Check)}


@cache
def lessons_by_exercise(with_warm_ups: bool = False) -> dict[str, str]:
    """Map each built-in exercise to its lesson, by reading the notebooks and importing no check.

    In a checkout it reads solutions/, which has a new exercise before lessons/ is built.
    """
    paths = sorted(lessons.ROOT.glob("solutions/*.ipynb")) or list(lessons.shipped().values())
    is_wanted = markup.is_answer if with_warm_ups else markup.is_exercise
    return {
        markup.grade_id(cell): path.stem
        for path in paths
        for cell in filter(is_wanted, json.loads(path.read_bytes())["cells"])
    }


def _lesson_of(name: str) -> str | None:
    return _local[name].lesson if name in _local else lessons_by_exercise().get(name)


def is_exercise(name: str, lesson: str) -> bool:
    return _lesson_of(name) == lesson


def is_local(name: str) -> bool:
    return name in _local


def add_local(check: Check) -> None:
    """Register an instructor's check. It replaces one of the same name in the same lesson."""
    if (lesson := _lesson_of(check.name)) not in (None, check.lesson):
        raise InputError(f"{lesson} has an exercise {check.name}: rename this one.")
    _local[check.name] = check


def load_local(folder: Path) -> None:
    """Load the instructor's `exercises.py` in this folder, or reload it if it has changed."""
    path = folder / LOCAL_EXERCISES
    text = path.read_bytes() if path.is_file() else b""
    with _loading:
        old_text, old_names = _loaded.get(folder.name, (b"", []))
        if text == old_text:
            return
        _loaded.pop(folder.name, None)
        for name in old_names:
            _local.pop(name, None)
        before = dict(_local)
        try:
            if b"shardgrade" in text:  # a learner may have a file of their own by this name
                runpy.run_path(str(path), run_name=_LOCAL_MODULE)
        except Exception as error:
            raise InputError(f"{path} raised {type(error).__name__}: {error}: fix it.") from error
        added = [name for name, check in _local.items() if check is not before.get(name)]
        _loaded[folder.name] = text, added


def find(name: str) -> Check:
    with _loading:
        if Path(LOCAL_EXERCISES).exists():
            load_local(Path.cwd())
        if name in _local:
            return _local[name]
        built_in = lessons_by_exercise(with_warm_ups=True)
        if name not in built_in:
            (nearest,) = get_close_matches(name, [*_local, *built_in], n=1, cutoff=0)
            raise InputError(f"There is no exercise {name!r}. The nearest is {nearest!r}.")
        return of_lesson(built_in[name])[name]
