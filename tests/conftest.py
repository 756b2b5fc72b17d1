"""Which tests are collected, and which devices they get."""

import os

import pytest

from tests.cuda import standin
from tests.support import ROOT

WITH_GPUS = (ROOT / "tests" / "gpu", ROOT / "tests" / "cuda")


def pytest_ignore_collect(collection_path, config):
    if collection_path.is_relative_to(ROOT / "tests" / "cuda") and not standin.ACTIVE:
        return True  # `make test-cuda` runs them
    # A GPU machine may lack what the other tests import, such as Jupyter.
    if config.option.markexpr == "gpu" and collection_path.is_file():
        return not collection_path.is_relative_to(ROOT / "tests" / "gpu")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects the tests
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(ROOT / "tests" / "gpu"):
            item.add_marker(pytest.mark.gpu)
        quick = item.get_closest_marker("quick_cases")
        if quick and item.callspec.id not in quick.args:
            item.add_marker(pytest.mark.extended)


def pytest_runtest_setup(item):
    """The other tests are of the CPU's behaviour, whatever the machine has."""
    visible = item.config.stash.setdefault(_VISIBLE, os.environ.get("CUDA_VISIBLE_DEVICES"))
    if not any(map(item.path.is_relative_to, WITH_GPUS)):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif visible is None:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible


_VISIBLE = pytest.StashKey()


@pytest.fixture(scope="session", autouse=True)
def _own_cache_of_tokens(tmp_path_factory):
    """Tests must neither use nor fill the user's."""
    os.environ["SHARDLAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


# These import late: the other tests also run where there is no nbgrader.
@pytest.fixture
def course(tmp_path, tmp_path_factory):
    from tests.autograder.classroom import copy_of, staged

    return copy_of(staged, tmp_path, tmp_path_factory)


@pytest.fixture
def small(tmp_path, tmp_path_factory, monkeypatch):
    from tests.autograder.classroom import copy_of, quick_grader, staged_small

    monkeypatch.setattr("shardgrade.classroom.results.grader", quick_grader)
    return copy_of(staged_small, tmp_path, tmp_path_factory)


@pytest.fixture(scope="module")
def grader():
    from shardgrade.grading import Grader

    with Grader() as grader:
        yield grader
