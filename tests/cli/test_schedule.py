import json
import os
import subprocess
import sys

import pytest
from PIL import Image

from shardlab.cli import main


def schedule(capsys, *arguments):
    status = main(["schedule", *map(str, arguments)])
    return status, *capsys.readouterr()


def test_a_generator_is_printed_saved_drawn_and_read_back(capsys, tmp_path):
    rows, plot = tmp_path / "rows.csv", tmp_path / "rows.png"
    shape = "--ranks", 2, "--microbatches", 3
    status, out, _ = schedule(capsys, "1f1b", *shape, "--csv", rows, "--plot", plot)
    assert status == 0 and "rank 0: 0F0 0F1 0B0 0F2 0B1 0B2" in out and "makespan   12" in out
    assert Image.open(plot).width > 500
    report = json.loads(schedule(capsys, rows, "--json", "--costs", "F=2:2,B=4")[1])
    assert report["order"][1] == ["1F0", "1B0", "1F1", "1B1", "1F2", "1B2"]
    assert (report["makespan"], report["peak_in_flight"]) == (24, [2, 1])
    assert report["bubble"] == pytest.approx(1 / 3)


def test_a_search_says_whether_it_proved_its_result(capsys):
    pytest.importorskip("ortools")
    search = "search --ranks 3 --microbatches 6 --costs F=11,I=16,W=19,p2p=2 --max-in-flight 3"
    report = json.loads(schedule(capsys, *search.split(), "--json")[1])
    assert (report["makespan"], report["proved"]) == (316, True)
    assert "not proved optimal" in schedule(capsys, *search.split(), "--time-limit", 0)[1]


def test_a_deadlock_is_explained_and_still_drawn(capsys, tmp_path):
    (rows := tmp_path / "$rows^$.csv").write_text("0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1\n")
    status, out, err = schedule(capsys, rows, "--plot", tmp_path / "stuck.svg")
    assert (status, out) == (2, "") and "rank 0 is at 0B0, which needs 1B0 from rank 1" in err
    assert "1F1 needs 0F1 from rank 0" in (tmp_path / "stuck.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("1f1b", "give both"),
        ("search --ranks 2", "give both"),
        ("search --ranks 2 --microbatches 2 --chunks 2", "one stage on each rank"),
        ("2f2b --ranks 2 --microbatches 2", "choose from"),
        ("absent.csv", "cannot read absent.csv"),
        ("dualpipe --ranks 4 --microbatches 4", "4 ranks and 8 microbatches"),
        ("gpipe --ranks 2 --microbatches 8 --max-in-flight 2", "holds 8 activations"),
        ("gpipe --ranks 2 --microbatches 2 --costs F=1:2:3", "3 costs and the schedule has 2"),
        ("gpipe --ranks 2 --microbatches 2 --plot rows.doc", ".png, .svg or .pdf"),
        ("gpipe --ranks 2 --microbatches 2 --csv absent/rows.csv", "a folder that exists"),
        ("interleaved --ranks 1000 --microbatches 100000", "the limit is 1,000,000"),
    ],
)
def test_bad_input_gets_one_line(capsys, arguments, says):
    status, out, err = schedule(capsys, *arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and says in err


def test_a_command_whose_reader_has_gone_ends_without_a_traceback():
    command = [sys.executable, "-m", "shardlab", "schedule", "1f1b", "--ranks", "2"]
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*command, "--microbatches", "4"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
