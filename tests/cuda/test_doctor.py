"""`shardlab doctor` on the stand-in. Its times mean nothing here; its verdicts do."""

import os
import re
from dataclasses import replace
from functools import partial

from shardlab.cli import main
from shardlab.doctor import lesson_cells, numerics, self_tests
from shardlab.doctor.nccl_rules import RULES
from shardlab.doctor.self_tests import SelfTest


def without_values(work):
    os.environ["STANDIN_ELEMENTS"] = str(2**17)
    try:
        return work()
    finally:
        del os.environ["STANDIN_ELEMENTS"]


def test_the_full_report_on_one_gpu(machine, monkeypatch, capsys):
    def at_gpu_sizes(section):
        return section._replace(
            tests=lambda setup: [
                SelfTest(replace(task, work=partial(without_values, task.work)), judge)
                for task, judge in section.tests(setup)
            ]
        )

    machine(gpus=1, sm=80)
    *others, speed, lessons = self_tests.SECTIONS
    monkeypatch.setattr(self_tests, "SECTIONS", [*others, *map(at_gpu_sizes, [speed, lessons])])
    monkeypatch.setattr(self_tests, "FULL_SECONDS", 1500)
    status, report = main(["doctor", "--full"]), capsys.readouterr().out
    print(report)
    assert status == 0 and " /" not in report and "correctness and not speed" in report
    assert re.search(r"ring attention, bf16 .*\), FlashAttention +\| ok", report)
    assert (report.count("ms against"), report.count("| peak ")) == (2, len(lesson_cells.solved()))
    broken = dict(
        zip(RULES, re.findall(r"followed: finishes; broken: (.*?) +\|", report), strict=True)
    )
    assert broken["a rank's calls run in order"] == "hangs"
    assert broken["tags are ignored"] == "gives wrong data"
    assert broken["no receive from any source"].startswith("raises")


def test_the_short_report_shares_a_gpu_only_when_asked(machine, monkeypatch, capsys):
    machine(gpus=1)
    monkeypatch.setattr(numerics, "CASES", {"data": numerics.CASES["data"]})
    for flags, backend in ([], "gloo"), (["--share-gpu"], "nccl"):
        assert main(["doctor", *flags]) == 0
        assert re.search(rf"\| data, fp32 +\| 2 +\| {backend} .*\| ok", capsys.readouterr().out)
