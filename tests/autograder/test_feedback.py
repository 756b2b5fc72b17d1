"""A report points at the learner's own code, and refuses no right answer for its style."""

import json
import re

import pytest

from shardgrade import attempted, check, markup, submission
from shardgrade.catalogue import find
from shardgrade.grading import released_lessons
from shardlab.ranks.packing import register_cell
from tests.answers import as_in_a_kernel, right, solved
from tests.autograder import cell
from tests.support import mostly_extended, needs_torchscript

HELPERS = """\
import torch, torch.distributed as dist, warnings
def pass_on(tensor):
    dist.send(tensor, (dist.get_rank() + 1) % dist.get_world_size())
def count_for_ever():
    while True: pass
"""
STUB = f"    {markup.STUB}\n"


def notebook(*cells):
    namespace = {"__name__": "__main__"}
    for number, source in enumerate(cells, 1):
        register_cell(f"<cell {number}>", f"cell {number}", source)
        exec(compile(source, f"<cell {number}>", "exec"), namespace)
    return namespace


def report_on(source, name="ring_shift"):
    return str(check(name, notebook(HELPERS, source)[name]))


def test_a_hang_in_a_given_helper_quotes_the_line_that_called_it():
    report = report_on("def ring_shift(tensor):\n    pass_on(tensor)")
    assert re.search(r"cell 1, line 3 +dist.send.*\n +called at +cell 2, line 2 +pass_on", report)


@pytest.mark.extended
def test_a_loop_in_a_given_helper_quotes_the_line_that_called_it(monkeypatch):
    monkeypatch.setattr(find("ring_shift"), "seconds", 2)
    report = report_on("def ring_shift(tensor):\n    count_for_ever()")
    assert re.search(r"cell 1, line \d.*\n +called at +cell 2, line 2 +count_for_ever", report)


@pytest.mark.parametrize(
    ("body", "line"), [("    tensor += 1\n" + STUB, 3), (STUB + "    return tensor\n", 2)]
)
def test_a_stub_left_beside_an_answer_is_named_by_its_line(body, line, capsys):
    source = "def ring_shift(tensor):\n" + body
    report = report_on(source)
    assert f"`raise`, at cell 2, line {line}: delete" in report and "not attempted" not in report
    assert not attempted(notebook(HELPERS, source)["ring_shift"])
    assert f"cell 2, line {line}" in capsys.readouterr().out
    later = notebook(HELPERS, source, "def running_total(x): return ring_shift(x)")
    assert f"cell 2, line {line}" in str(check("running_total", later["running_total"]))


def test_a_class_that_is_half_written_is_told_which_method_is_left():
    source = f"class Recompute:\n  def forward(): return 1\n  def backward():\n{STUB}"
    assert "not attempted: Recompute.backward (cell 2, line 4)" in report_on(source, "Recompute")


def test_a_warning_is_shown_once_for_all_ranks_and_launches():
    solution = markup.source(cell(solved("00_ranks"), "ring_shift"))
    report = report_on(solution.replace("### BEGIN SOLUTION", "warnings.warn('mind\\nthe gap')"))
    assert "5 of 5" in report and report.count("mind") == 1
    assert "UserWarning at cell 2, line 3: mind the gap" in report


ONCE = "    @staticmethod\n    @torch.autograd.function.once_differentiable\n    def backward"
MERGE = "def merge("
STYLES = [
    ("03", right("Recompute", "once", edit=("    @staticmethod\n    def backward", ONCE))),
    ("12", right("merge", "compiled", edit=(MERGE, f"@torch.compile(fullgraph=True)\n{MERGE}"))),
    ("00", right("ring_shift", "compiled", edit=("def ring", "@torch.compile\ndef ring"))),
]
SCRIPT = [(MERGE, f"@torch.jit.script\n{MERGE}"), ("m(0)", "m(0.0)")]
SCRIPTED = pytest.param("12", right("merge", "scripted", edit=SCRIPT), marks=needs_torchscript)


@pytest.mark.quick_cases("title-scripted")
@pytest.mark.parametrize(
    ("number", "variant"),
    [*mostly_extended(STYLES), SCRIPTED],
    ids=lambda v: getattr(v, "title", v),
)
def test_a_decorated_answer_gets_full_marks_in_notebook_and_class(
    number, variant, tmp_path, grader
):
    (lesson,) = (name for name in released_lessons() if name.startswith(number))
    written, name = solved(lesson, variant), variant.exercise
    report = check(name, as_in_a_kernel(written, name))
    assert report.passed, str(report)
    (tmp_path / "work.ipynb").write_text(json.dumps(written))
    handed_in = submission.read(tmp_path / "work.ipynb", released_lessons())
    report = grader.grade(handed_in, secret=1, only=name).reports[name]
    assert report.passed, str(report)
