import re

import pytest

from shardlab.cli import main
from shardlab.doctor import numerics


@pytest.mark.parametrize(
    "names", [["data"], pytest.param(list(numerics.CASES), marks=pytest.mark.extended)]
)
def test_the_strategies_pass_and_the_report_names_no_path(names, monkeypatch, capsys):
    monkeypatch.setattr(numerics, "CASES", {name: numerics.CASES[name] for name in names})
    assert main(["doctor", "--cpu"]) == 0
    report = capsys.readouterr().out
    assert report.count("| ok ") == len(numerics.CASES) and "GB/s" in report
    assert " /" not in report


@pytest.mark.extended
def test_a_strategy_that_differs_from_one_process_is_reported(monkeypatch, capsys):
    right = numerics.baseline(numerics.DENSE)
    nudged = right._replace(history=[value * 1.001 for value in right.history])
    monkeypatch.setattr(numerics, "baseline", lambda config: nudged)
    monkeypatch.setattr(numerics, "CASES", {"data": numerics.CASES["data"]})
    assert main(["doctor", "--cpu"]) == 1
    assert re.search(r"error 1.0e-03 .*\| FAILED", capsys.readouterr().out)
