"""What tests in every folder share."""

import os
import subprocess
import sys
from functools import wraps
from pathlib import Path

import pytest
import torch
from torch.utils._device import _device_constructors

import shardlab
from shardlab.notebook import lessons
from shardlab.ranks.fork_client import python_environment

ROOT = Path(__file__).parent.parent
RUN_ON_DEVICES = ("shardlab.model", "shardlab.data", "shardlab.parallel", "shardlab.train")
FACTORIES = "arange empty eye full linspace ones rand randint randn randperm tensor zeros".split()  # noqa: SIM905
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch no longer has torch.jit.script"
)


def mostly_extended(cases, quick=1):
    """Parameters of a test, of which `make test` runs only the first `quick`."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases[quick:]]
    return [*cases[:quick], *(pytest.param(*row, marks=pytest.mark.extended) for row in rows)]


def shared(name):
    """A file of public data that is kept beside the project. Skips the test where it is absent."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not on this machine")
    return path


def _demand_device(factory):
    @wraps(factory)
    def checked(*args, **kwargs):
        caller = sys._getframe(1).f_globals["__name__"]
        if caller.startswith(RUN_ON_DEVICES):
            assert "device" in kwargs, f"torch.{factory.__name__} without device= is on the CPU"
        return factory(*args, **kwargs)

    return checked


def _with_devices_checked(fn, *args):
    # Unlike a default device of "meta", this also reaches into backward passes and hooks.
    _device_constructors()  # `with torch.device(...)` notes the factories once, by identity
    for name in FACTORIES:
        setattr(torch, name, _demand_device(getattr(torch, name)))
    return fn(*args)


def refereed(fn, *args, ranks, timeout=300):
    """`launch` on gloo, failing on a broken NCCL rule or a tensor made without a device."""
    run = shardlab.launch(
        _with_devices_checked, fn, *args, ranks=ranks, backend="gloo", timeout=timeout
    )
    assert run.warnings == []
    return run


def fixture_folder(name, folder):
    """Unpack tests/fixtures/NAME.tar.xz into `folder`, and return `folder`."""
    archive = ROOT / "tests" / "fixtures" / f"{name}.tar.xz"
    subprocess.run(["tar", "-xf", archive], cwd=folder, check=True)
    return folder


def earlier_release(folder, commit="80535e9"):
    """Unpack all of it there, and return the environment in which Python runs it. Or skip."""
    source = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if source.returncode:
        pytest.skip("needs the project's history")
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x"], input=source.stdout, cwd=folder, check=True)
    return os.environ | {"PYTHONPATH": f"{folder}/src:{folder}/autograder"}


RELEASED_LESSONS = [
    (commit, lesson)
    for commit, last in {"80535e9": 15, "ae51f5b": 21}.items()
    for lesson in lessons.shipped()
    if int(lesson[:2]) <= last
]


def released(path, commit="80535e9"):
    """That file as a release had it. Skips the test where there is no such history."""
    done = subprocess.run(["git", "show", f"{commit}:{path}"], cwd=ROOT, capture_output=True)
    if done.returncode:
        pytest.skip(f"git has no {path} of {commit} here")
    return done.stdout


def shardlab_run(*words, ranks=2, **options):
    """The finished process of `shardlab run`, with its output as text."""
    command = [
        sys.executable,
        "-m",
        "shardlab",
        "run",
        f"--nproc-per-node={ranks}",
        *map(str, words),
    ]
    options.setdefault("env", python_environment())
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
