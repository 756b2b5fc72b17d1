"""Jobs on two nodes, which are two launchers on loopback. tests/system has separate hosts."""

import os
import pickle
import re

import pytest

from shardlab.cli import main
from shardlab.ranks import RankError
from shardlab.ranks.dump_report import NodeDumps
from tests.nodes import culprits, dump_folder, run_on_two_nodes

# The last rank stalls after one all-reduce, and never gets an exception.
STALLS = """import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.new_group([0])
group = dist.new_group([0, dist.get_world_size() - 1])
dist.all_reduce(torch.ones(2))
try:
    if dist.get_rank() == dist.get_world_size() - 1:
        time.sleep(600)
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(3), group=group)
    dist.barrier()
finally:
    dist.destroy_process_group()
"""
# What torch does after a timeout on NCCL, until it aborts the ranks that waited.
DUMPS = """import os, time
time.sleep(1 + 4 * int(os.environ["RANK"]))
open(os.environ["TORCH_FR_DUMP_TEMP_FILE"] + os.environ["RANK"], "w").close()
time.sleep(600)
"""
ADDS = """import os, sys, torch, torch.distributed as dist
dist.init_process_group("nccl")
x = torch.ones(1, device="cuda")
dist.all_reduce(x)
nccl_folder = os.path.dirname(os.environ["TORCH_FR_DUMP_TEMP_FILE"])
print(__name__, sys.argv[1:], x.item(), os.path.isdir(nccl_folder))
"""
SAVES = """import os, pathlib, signal, sys, time
def save(*_):
    time.sleep(1)
    pathlib.Path("saved" + os.environ["RANK"]).touch()
    sys.exit()
signal.signal(signal.SIGTERM, save)
pathlib.Path("ready" + os.environ["RANK"]).touch()
time.sleep(600)
"""


@pytest.mark.extended
def test_a_timeout_stops_both_nodes_and_leaves_dumps_that_name_the_stalled_rank(tmp_path):
    (home := tmp_path / "my job").mkdir()
    codes, (waiting, stalled) = run_on_two_nodes(home, STALLS)
    assert codes == [1, 1] and "The referee does not watch" in waiting, (waiting, stalled)
    assert "rank 0 raised" in stalled and "time.sleep(600)" in stalled
    assert re.search(r'last\):\n  File ".*job.py"', waiting)
    folder = dump_folder(waiting)
    assert folder == dump_folder(stalled) and folder.stat().st_mode & 0o077 == 0
    dump = pickle.loads((folder / "node_1" / "rank_1").read_bytes())
    assert [group["ranks"] for group in dump["pg_config"].values()] == ["[0, 1]"] * 2
    assert culprits(folder) == [1]


@pytest.mark.extended
def test_both_nodes_stop_once_torch_has_written_every_ranks_nccl_dump(tmp_path):
    codes, outputs = run_on_two_nodes(tmp_path, DUMPS)
    assert codes == [1, 1] and all("an NCCL call timed out" in text for text in outputs), outputs
    assert sorted(path.name for path in dump_folder(outputs[0]).glob("*/*")) == ["rank_0", "rank_1"]


@pytest.mark.extended
def test_a_script_runs_on_two_nodes_and_leaves_nothing(tmp_path):
    codes, outputs = run_on_two_nodes(tmp_path, ADDS, "--cpu", c10d=True)
    assert codes == [0, 0], outputs
    for rank in 0, 1:
        assert f"[rank {rank}] __main__ ['--cpu'] 2.0 True" in "".join(outputs)
    assert [path.name for path in tmp_path.iterdir()] == ["job.py"]


@pytest.mark.parametrize("value", ["soon", "0", "nan", "1e99"])
def test_a_bad_timeout_is_refused_before_any_rank_starts(value, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SHARDLAB_COLLECTIVE_TIMEOUT", value)
    (script := tmp_path / "job.py").touch()
    assert main(["run", "--nnodes=2", "--master-addr=127.0.0.1", str(script)]) == 2
    assert "SHARDLAB_COLLECTIVE_TIMEOUT must be a number" in capsys.readouterr().err


def test_only_new_dumps_under_the_users_own_prefix_are_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "trace_"))
    dumps, path = NodeDumps(), tmp_path / "trace_3"
    path.touch()
    os.utime(path, (0, 0))
    assert dumps.instructions() == ""
    os.utime(path, (2**32, 2**32))
    expected = r"crashed\n.*\n  shardlab diagnose .*trace_\[0-9]\*"
    with pytest.raises(RankError, match=expected), dumps.reporting():
        raise RankError("crashed")
