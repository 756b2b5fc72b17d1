"""Installed outside the checkout, from a wheel and from a git URL."""

import json
import site
import subprocess
import sys
import urllib.request
import venv
import zipfile
from pathlib import Path

import pytest

from shardlab.notebook import lessons, reference
from tests.support import ROOT
from tests.system import ENVIRONMENT, free_port, listens, running, wait_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_opens_the_course_trains_and_stages_a_class(source, tmp_path):
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
        (target,) = tmp_path.glob("*.whl")
        assert not any("solutions" in name for name in zipfile.ZipFile(target).namelist())
    # The dependencies are borrowed from this environment; its link to the checkout is not.
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target]
    subprocess.run(install, check=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    env = ENVIRONMENT | {"JUPYTER_TOKEN": "t", "JUPYTERLAB_DIR": f"{sys.prefix}/share/jupyter/lab"}

    def run(program, *words):
        done = subprocess.run(
            [python.with_name(program), *words], cwd=tmp_path, env=env, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    assert Path(run("python", "-c", "import shardlab; print(shardlab.__file__)")).is_relative_to(
        packages
    )
    run("shardlab", "train", "--pp=2", "--steps=2", "--batch=2", "--seq=8", "--out=run")
    assert len((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()) == 2

    port = free_port()
    with running(
        python.with_name("shardlab"), "lab", "--no-browser", "--port", port, cwd=tmp_path, env=env
    ):
        wait_for(lambda: listens(port))
        listing = json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/api/contents?token=t"))
    assert sorted(entry["name"] for entry in listing["content"]) == [
        *(f"{n}.ipynb" for n in lessons.shipped()),
        "START.md",
        "reference",
    ]
    work = tmp_path / "shardlab-work"
    assert [
        name for name in reference.files() if not (work / reference.place_of(name)).exists()
    ] == []
    assert (
        packages / "shardlab/course/autograder/lab/labextensions/shardlab/package.json"
    ).exists()

    run("shardgrade", "init", "course", "--lessons", "00")
    run("shardgrade", "release", "00", "--course", "course")
    released = (tmp_path / "course" / "release" / "00_ranks" / "00_ranks.ipynb").read_text()
    assert "def ring_shift(tensor):" in released and "your code here" in released
    run("shardgrade", "export", "--course", "course")  # which needs the HTML templates
    run("shardgrade", "practice", "06")
    assert "def practice_3(" in (work / "practice" / "practice-06-1.ipynb").read_text()
