"""The parts of `shardlab doctor --self_tests` that need no GPU. tests/cuda has the rest."""

from functools import partial

import pytest
import torch

from shardlab import launch
from shardlab.cli import main
from shardlab.doctor import lesson_cells, numerics, self_tests, timeline
from shardlab.doctor.nccl_rules import RULES
from shardlab.notebook import lessons
from shardlab.train import trainer
from tests.support import ROOT


@pytest.mark.quick_cases("a rank's calls run in order", "several groups need one order")
@pytest.mark.parametrize("name", RULES)
def test_the_referee_warns_of_each_rules_broken_form_and_not_of_its_kept_one(name):
    for keep in True, False:
        run = launch(RULES[name].program, keep, ranks=RULES[name].ranks, backend="gloo")
        assert all(run.results) and len(run.warnings) == (0 if keep else 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.extended
def test_one_lost_reduction_is_past_the_tolerance(dtype):
    config, layout = numerics.CASES["sequence"]
    expected = numerics.baseline(config)

    def work(broken):
        if broken:  # the norms' gradients, a small part of the whole
            trainer.sum_marked = lambda params: None
        return numerics.strategy_error(config, layout, dtype, expected)

    right, wrong = (max(launch(work, b, ranks=2, backend="gloo").results) for b in (False, True))
    assert right < numerics.tolerance(dtype) < wrong


def test_a_trace_without_ends_is_a_fault():
    trace = launch(timeline.program, ranks=2, backend="gloo").trace
    assert timeline.find_problem(trace) == ""
    trace.calls[1][0].end = None
    assert timeline.find_problem(trace) == "Rank 1's all_reduce has no end."


def test_a_last_cell_runs_for_two_steps_after_only_what_it_needs(capsys):
    cell = lesson_cells.LastCell(ROOT / "solutions" / "05_gpipe.ipynb")
    launch(cell, ranks=cell.ranks(), backend="gloo", referee=False)
    said = capsys.readouterr().out.splitlines()
    assert len(said) == 2 and all("after 2 steps" in line for line in said)


def test_the_report_says_what_did_not_run_and_fails_when_out_of_time(monkeypatch, capsys):
    monkeypatch.setattr(self_tests, "FULL_SECONDS", 0)
    monkeypatch.setattr(lesson_cells, "solved", partial(list))
    assert main(["doctor", "--full", "--cpu"]) == 1
    report = capsys.readouterr().out
    assert "| ok" not in report and report.count("| OUT OF TIME") > 2 * len(numerics.CASES)
    assert "only in a checkout" in report and "they need a GPU" in report


@pytest.mark.slow
def test_the_whole_report_passes_on_the_cpu(capsys):
    assert main(["doctor", "--full", "--cpu"]) == 0
    report = capsys.readouterr().out
    assert report.count("the CPU's sizes") == len(lessons.shipped()) and " /" not in report
