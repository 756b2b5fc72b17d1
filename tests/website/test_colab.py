"""The copies for Colab. No test here reaches Colab or GitHub."""

import json
import os
import re
import subprocess
import sys

import nbformat
import pytest

from shardgrade import markup, submission
from shardgrade.grading import released_lessons
from shardlab.notebook import lessons
from tests import kernels
from tests.support import ROOT
from website import colab, outputs

REPOSITORY = colab.Repository("school/course", "abc123")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git clone")
@pytest.mark.parametrize(
    "address",
    ["https://github.com/a-b/c.d", "https://github.com/a-b/c.d.git/", "git@github.com:a-b/c.d.git"],
)
def test_an_address_may_be_written_as_github_shows_it(address):
    url = colab.Repository.at(address).colab_url("00_ranks")
    assert url == "https://colab.research.google.com/github/a-b/c.d/blob/site-colab/00_ranks.ipynb"


def test_the_workflow_pushes_the_branch_that_the_links_name():
    workflow = (ROOT / ".github" / "workflows" / "site.yml").read_text()
    assert f"HEAD:refs/heads/{colab.BRANCH}\n" in workflow


def test_no_figure_or_link_of_a_copy_needs_a_file_beside_it():
    targets = {
        target.partition("#")[0]
        for name in lessons.shipped()
        for cell in colab.copy_of(name, REPOSITORY)["cells"]
        if cell["cell_type"] == "markdown"
        for target in re.findall(r"\]\(([^)#][^)]*)\)", "".join(cell["source"]))
    }
    assert [target for target in targets if not target.startswith(("https:", "data:image"))] == []
    assert REPOSITORY.colab_url("06_1f1b") in targets
    assert "https://github.com/school/course/blob/abc123/docs/start.md" in targets


def test_a_copy_is_a_valid_notebook_that_can_be_handed_in(tmp_path):
    copy = colab.copy_of("00_ranks", REPOSITORY)
    nbformat.validate(nbformat.from_dict(copy))
    assert "--no-deps git+https://github.com/school/course@abc123 " in copy["cells"][0]["source"]
    (tmp_path / "mine.ipynb").write_bytes(lessons.as_file(copy))
    handed_in = submission.read(tmp_path / "mine.ipynb", released_lessons())
    assert "ring_shift" in handed_in.exercises and not handed_in.answered("ring_shift")


@pytest.mark.slow
def test_the_first_cell_installs_the_course_beside_colabs_versions(tmp_path, monkeypatch):
    colabs = [*(ROOT / ".venv").resolve().parent.glob(".venv-oldest/lib/*/site-packages")]
    if not colabs:
        pytest.skip("needs the environment that `make test-versions` creates")
    # A new environment borrows those packages, so that nothing is installed among them.
    python = tmp_path / "env" / "bin" / "python"
    subprocess.run(
        [colabs[0].parents[2] / "bin/python", "-m", "venv", tmp_path / "env"], check=True
    )
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(colabs[0]))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(sys, "executable", str(python))  # which the kernel is started with
    monkeypatch.setenv("PATH", f"{python.parent}:{os.environ['PATH']}")
    # The cell runs as it is published, and git reads this checkout in place of GitHub.
    repository = colab.Repository.at("https://github.com/school/course")
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{ROOT.as_uri()}.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", repository.url)

    notebook = nbformat.reads(json.dumps(colab.copy_of("00_ranks", repository)), 4)
    answers = {cell.id: cell.source for cell in outputs.solution("00_ranks").cells}
    for cell in filter(markup.is_answer, notebook.cells):
        cell.source = answers[cell.id]
    probe = "import IPython; print(torch.__version__, IPython.__version__, shardlab.__file__)"
    notebook.cells.append(nbformat.v4.new_code_cell(probe))
    kernels.execute(notebook, tmp_path, timeout=600)

    torch, ipython, shardlab = notebook.cells[-1].outputs[0].text.split()
    assert (torch[:6], ipython) == ("2.11.0", "7.34.0") and shardlab.startswith(str(packages))
    for check in filter(markup.is_test, notebook.cells):
        assert float(check.outputs[-1].data["text/plain"]) == check.metadata.nbgrader.points
