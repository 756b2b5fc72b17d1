"""Which device the ranks get, and what the user is told."""

import os
import subprocess
import sys

import nbformat
import pytest
import torch
import torch.distributed as dist

import shardlab
from shardlab import RankError, launch
from shardlab.errors import InputError
from shardlab.ranks import torchrun
from shardlab.show.trace import timeline
from tests import kernels
from tests.system import free_port, running


def where():
    x = torch.ones(1, device=shardlab.init())
    dist.all_reduce(x)
    return dist.get_backend(), str(x.device), x.item()


def test_spawned_ranks_get_a_gpu_each(monkeypatch, capsys):
    monkeypatch.delenv("SHARDLAB_START")
    assert launch(where, ranks=2).results == [("nccl", "cuda:0", 2), ("nccl", "cuda:1", 2)]
    assert capsys.readouterr().out == ""


def test_one_gpu_is_offered_and_then_shared(machine, capsys):
    machine(gpus=1)
    assert launch(where, ranks=2).results == [("gloo", "cpu", 2)] * 2
    assert "add --share-gpu" in capsys.readouterr().out
    assert launch(where, ranks=3, share_gpu=True).results == [("nccl", "cuda:0", 3)] * 3
    (said,) = capsys.readouterr().out.splitlines()
    assert "3 ranks share 1 GPU" in said and "correctness and not speed" in said


@pytest.mark.parametrize(
    ("hardware", "says"),
    [
        ({"driver": 12020}, "driver supports CUDA 12.2, .* update the driver, or .* for CUDA 12 "),
        ({"sm": 70}, "V100.* is sm_70, .* only for sm_75.* install a build for CUDA 12.6"),
    ],
    ids=["an old driver", "an old architecture"],
)
def test_unusable_gpus_are_explained_and_left_alone(hardware, says, machine, capsys):
    machine(gpus=4, **hardware)
    assert shardlab.pick_ranks(2) == 2
    assert torchrun(where, ranks=2).results == [("gloo", "cpu", 2)] * 2
    (said,) = capsys.readouterr().out.splitlines()
    assert said.endswith("run on the CPU, over gloo.")
    with pytest.raises(InputError, match=says) as refusal:
        launch(where, ranks=2, share_gpu=True)
    assert said.startswith(str(refusal.value)[:80])


def test_a_cell_says_how_many_gpus_it_takes_and_shares_them_when_asked(machine):
    machine(gpus=3)
    sources = [
        "%load_ext shardlab\nimport shardlab, torch.distributed as dist\n"
        "ranks = shardlab.pick_ranks(fits=lambda p: p % 2 == 0)",
        "%%torchrun --nproc-per-node {ranks} --save-as a\nstr(shardlab.init())",
        "%%torchrun --nproc-per-node 4 --share-gpu --save-as b\nstr(shardlab.init())",
        "%%torchrun --nproc-per-node 1 --cpu --save-as c\nstr(shardlab.init())",
        "print(*a.results, '|', *b.results, '|', *c.results)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    kernels.execute(notebook, timeout=600)
    shown = ["".join(output.text for output in cell.outputs) for cell in notebook.cells]
    assert shown[0] == "Taking 2 of the 3 GPUs, the most that fit this cell's sizes.\n"
    assert shown[1] == shown[3] == "" and shown[2].startswith("4 ranks share 3 GPUs")
    assert shown[4] == "cuda:0 cuda:1 | cuda:0 cuda:1 cuda:2 cuda:0 | cpu\n"


def test_a_run_that_hangs_on_nccl_still_has_its_trace(usable):
    def work():
        x = torch.ones(1, device=shardlab.init())
        dist.all_reduce(x)
        dist.recv(x, 1 - dist.get_rank())

    usable(2)
    with pytest.raises(RankError, match="Deadlock") as hang:
        launch(work, ranks=2, timeout=120)
    for finished, stuck in hang.value.trace.calls:
        assert finished.end and (stuck.kind, stuck.end) == ("recv", None)
    timeline(hang.value.trace)


@pytest.mark.parametrize(
    ("second", "share", "says"),
    [
        (1, "0", "nccl cuda:0"),
        (0, "0", "gloo cpu"),
        (0, "1", "On node b: 1 rank needs a GPU and torch can use 0"),
    ],
    ids=["both have a GPU", "one has none", "one has none, and GPUs were asked for"],
)
def test_nodes_agree_on_one_backend(second, share, says):
    script = (
        "import shardlab, torch; d = shardlab.init(); print(torch.distributed.get_backend(), d)"
    )
    world = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    world |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    world |= {"GLOO_SOCKET_IFNAME": "lo", "SHARDLAB_SHARE_GPU": share}

    def node(rank, name, gpus):
        own = {"RANK": str(rank), "SLURMD_NODENAME": name, "STANDIN_GPUS": str(gpus)}
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return running(sys.executable, "-c", script, env=os.environ | world | own, **piped)

    with node(0, "a", 1) as a, node(1, "b", second) as b:
        said = [process.communicate(timeout=200)[0] for process in (a, b)]
    assert says in said[0] and says in said[1]
    assert ("Node b cannot use GPUs, so all run on the CPU" in said[0]) == (says == "gloo cpu")
