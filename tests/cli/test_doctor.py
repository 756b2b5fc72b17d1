from shardlab.cli import main
from shardlab.doctor import schemes


def test_every_scheme_passes_here_and_the_report_names_no_path(capsys):
    assert main(["doctor", "--cpu"]) == 0
    report = capsys.readouterr().out
    assert report.count("| ok ") == len(schemes.CASES) and "GB/s" in report
    assert " /" not in report


def test_a_scheme_that_differs_from_one_process_is_reported(monkeypatch, capsys):
    nudged = [value * 1.001 for value in schemes._one_process(schemes.DENSE)]
    monkeypatch.setattr(schemes, "_one_process", lambda config: nudged)
    monkeypatch.setattr(schemes, "CASES", {"data": schemes.CASES["data"]})
    assert main(["doctor", "--cpu"]) == 1
    assert "| 1.0e-03  | FAILED |" in capsys.readouterr().out
