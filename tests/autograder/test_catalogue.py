"""Checks are listed, not registered, and all of them launch through one harness."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pkgutil import resolve_name

import pytest
import torch
import torch.distributed as dist

from shardgrade import catalogue, markup
from shardgrade.criteria import Check
from shardgrade.exercise import Exercise
from shardgrade.forbidden import within
from shardgrade.grading import released_lessons
from shardgrade.trial import Own, RankGroup, Trial
from shardlab.errors import InputError
from shardlab.ranks.fork_client import warm_fork_server
from shardlab.ranks.packing import pack
from tests.support import ROOT


@pytest.mark.parametrize("lesson", released_lessons())
def test_the_notebook_and_the_module_have_the_same_exercises_and_no_other_lesson_has(lesson):
    answers = filter(markup.is_answer, released_lessons()[lesson]["cells"])
    checks = catalogue.of_lesson(lesson)
    assert sorted(map(markup.grade_id, answers)) == sorted(checks)
    assert all(c.lesson == lesson and catalogue.find(c.name) is c for c in checks.values())


@pytest.mark.extended
def test_finding_a_check_imports_only_its_lesson_and_an_unknown_name_none():
    program = """
import contextlib, sys
from shardgrade.catalogue import find
with contextlib.suppress(Exception):
    find("no_such_exercise")
find("exchange")
print(*(name for name in sys.modules if ".lesson_" in name))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["shardgrade.exercises.lesson_13"]


def test_making_a_check_registers_nothing():
    Check(name="unlisted", lesson="00_ranks")
    with pytest.raises(InputError, match="There is no exercise 'unlisted'"):
        catalogue.find("unlisted")


def test_an_instructors_exercise_may_not_take_the_name_of_another_lessons():
    with pytest.raises(InputError, match="12_context_parallel has an exercise merge"):
        Exercise("merge", "00_ranks")


@pytest.mark.parametrize("members", [(2, 1), (1, 1), (1, 3), (-1,)])
def test_a_groups_members_are_ranks_of_the_launch_in_order(members):
    with pytest.raises(ValueError, match="ranks below 3, in order"):
        RankGroup(ranks=3, members=members)


@pytest.mark.extended
def test_only_members_run_the_driver_and_the_whole_world_is_the_default_group():
    def drive(answer, group, mine):
        dist.all_reduce(mine, group=group)
        return mine.item(), group is None

    with warm_fork_server() as fork_server:
        trial = Trial(Check(name="sums", lesson="a test"), pack(print), fork_server, None)
        for members in (1, 2), (0, 1, 2), ():
            group = RankGroup(ranks=3, members=members)
            trial.launch_group(drive, Own(torch.tensor([1.0, 2.0, 4.0])), group=group)
    assert [(case, run.results) for case, run in trial.runs] == [
        ("the group [1, 2] of 3 ranks", [None, (6, False), (6, False)]),
        ("3 ranks", [(7, True)] * 3),
    ]


def is_refused(module, exercise):
    check = catalogue.find(exercise)
    return within(module, check.forbid) and not within(module, check.allow)


@pytest.mark.parametrize("module", ["data.order", "parallel.data", "parallel.zero3"])
def test_only_the_exercise_that_plans_may_use_data_parallelism_and_zero(module):
    names = catalogue.lessons_by_exercise()
    assert [name for name in names if not is_refused(f"shardlab.{module}", name)] == ["my_layout"]


@pytest.mark.parametrize("module", ["tensor", "context", "ring"])
def test_the_modules_that_shard_a_model_may_run_only_where_the_check_needs_them(module):
    assert not is_refused(f"shardlab.parallel.{module}", "mesh_backward")
    assert is_refused(f"shardlab.parallel.{module}", "ring_forward")


def test_every_name_of_ours_that_a_check_forbids_or_allows_exists():
    checks = map(catalogue.find, catalogue.lessons_by_exercise())
    for name in {name for check in checks for name in (*check.forbid, *check.allow)}:
        assert not name.startswith("shardlab") or resolve_name(name)


@pytest.mark.extended
def test_no_imports_of_the_grader_run_in_a_circle_wherever_they_are_written():
    source = ROOT / "autograder"
    files = {
        ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (source / "shardgrade").rglob("*.py")
    }
    imports = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imports[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                imports[module] |= {name if name in files else node.module for name in names}
    imports["shardgrade.catalogue"] |= {module for module in files if ".lesson_" in module}
    TopologicalSorter(imports).prepare()  # raises CycleError, which names the circle
