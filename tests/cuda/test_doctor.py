"""`shardlab doctor` on the stand-in. Its times mean nothing here; its verdicts do."""

import os
import re
from dataclasses import replace
from functools import partial

from shardlab.cli import main
from shardlab.doctor import cells, full, schemes
from shardlab.doctor.rules import RULES


def without_values(work):
    os.environ["STANDIN_ELEMENTS"] = str(2**17)
    try:
        return work()
    finally:
        del os.environ["STANDIN_ELEMENTS"]


def test_the_full_report_on_one_gpu(machine, monkeypatch, capsys):
    def at_gpu_sizes(checks):
        return lambda *args: [
            (replace(task, work=partial(without_values, task.work)), judge)
            for task, judge in checks(*args)
        ]

    machine(gpus=1, sm=80)
    for name in "_speed_checks", "_cell_checks":
        monkeypatch.setattr(full, name, at_gpu_sizes(getattr(full, name)))
    monkeypatch.setattr(full, "SECONDS", 1500)
    status, report = main(["doctor", "--full"]), capsys.readouterr().out
    print(report)
    assert status == 0 and " /" not in report and "correctness and not speed" in report
    assert re.search(r"ring attention, bf16 .*\), FlashAttention +\| ok", report)
    assert (report.count("ms beside"), report.count("| peak ")) == (2, len(cells.solved()))
    broken = dict(zip(RULES, re.findall(r"kept: finishes; broken: (.*?) +\|", report), strict=True))
    assert broken["a rank's calls run in order"] == "hangs"
    assert broken["tags are ignored"] == "gives wrong data"
    assert broken["no receive from any source"].startswith("raises")


def test_the_short_report_shares_a_gpu_only_when_asked(machine, monkeypatch, capsys):
    machine(gpus=1)
    monkeypatch.setattr(schemes, "CASES", {"data": schemes.CASES["data"]})
    for flags, backend in ([], "gloo"), (["--share-gpu"], "nccl"):
        assert main(["doctor", *flags]) == 0
        assert re.search(rf"\| data +\| 2 +\| {backend} .*\| ok", capsys.readouterr().out)
