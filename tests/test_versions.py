"""Living beside what a machine already has. `make test-versions` runs on the oldest and newest."""

import os
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT

JUPYTER = ["IPython", "ipykernel", "ipywidgets", "jupyterlab", "nbclient", "nbformat", "nbgrader"]


def pins(path):
    return dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / path).read_text().replace("_", "-"), re.M))


@pytest.mark.parametrize("end", ["oldest", "newest"])
def test_our_ranges_admit_what_is_tested(end):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = {r.name: r.specifier for r in map(Requirement, project["dependencies"])}
    tested = pins(f"tests/versions/{end}.txt")
    assert "torch" in tested
    assert [name for name in tested.keys() & ranges if tested[name] not in ranges[name]] == []


def test_the_constraints_replace_no_torch_and_no_ipywidgets():
    assert "numpy" in pins("constraints.txt")
    assert not {"torch", "ipywidgets"} & pins("constraints.txt").keys()


@pytest.mark.extended
def test_a_source_tree_launches_trains_and_is_examined_without_jupyter(tmp_path):
    # No .pth file is read, so neither is the link to this checkout. Only the script names `src`.
    python = tmp_path / "env" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    borrowed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    hide = f"import sys; sys.modules.update(dict.fromkeys({JUPYTER}))"
    (packages / "borrowed.pth").write_text("\n".join([*borrowed, hide]))
    script = f"""
import sys; sys.path.insert(0, {str(ROOT / "src")!r})
import shardlab, torch.distributed as dist
from shardlab.cli import main
from shardlab.doctor import numerics
assert shardlab.launch(dist.get_rank, ranks=2).results == [0, 1]
assert main("train --dp 2 --zero 1 --steps 1 --batch 2 --seq 8 --out run".split()) == 0
numerics.CASES = {{"data": numerics.CASES["data"]}}
assert main(["doctor"]) == 0
"""
    this_runs_own = {"PYTHONPATH", "PYTEST_ADDOPTS"}
    env = {name: value for name, value in os.environ.items() if name not in this_runs_own}
    subprocess.run([python, "-c", script], cwd=tmp_path, env=env, check=True)
    assert (tmp_path / "run" / "loss.png").exists()
    tests = [python, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    said = subprocess.run(tests, cwd=ROOT, env=env, capture_output=True, text=True).stdout
    assert re.search(r"^\d+ skipped in", said, re.M), said
