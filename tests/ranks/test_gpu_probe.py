"""Telling usable GPUs from the others. tests/cuda does it through torch's CUDA build."""

import pytest

import shardlab
from shardlab.errors import InputError
from shardlab.ranks import gpu_probe
from shardlab.ranks.devices import DeviceRequest, choose


@pytest.mark.parametrize(
    ("built", "works", "does_not"),
    [
        (["sm_75", "sm_80", "sm_86", "sm_90"], [75, 80, 86, 89, 90], [61, 70, 100, 120]),
        (["sm_86"], [86, 89], [80, 90]),
        (["sm_70", "compute_90"], [70, 75, 90, 120], [60, 80]),
        (["sm_100a"], [100], [103]),
    ],
)
def test_kernels_run_on_later_gpus_of_their_generation_and_ptx_on_any(built, works, does_not):
    assert [sm for sm in works + does_not if gpu_probe.has_kernels(built, sm)] == works


@pytest.fixture
def has(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return lambda n: monkeypatch.setattr(
        gpu_probe, "probe", lambda: gpu_probe.GpuReport(tuple(range(n)))
    )


@pytest.mark.parametrize(("gpus", "ranks"), [(0, 3), (1, 3), (2, 2), (5, 4), (7, 6), (8, 8)])
def test_a_cell_takes_the_most_gpus_that_fit_and_says_so(gpus, ranks, has, capsys):
    has(gpus)
    assert shardlab.pick_ranks(3, fits=lambda p: 24 % p == 0) == ranks
    assert (f"Taking {ranks} of the {gpus} GPUs" in capsys.readouterr().out) == (gpus > 1)


def test_an_allocation_with_gpus_uses_the_cpu_only_when_asked(has, monkeypatch):
    has(1)
    assert choose(2, DeviceRequest.of()).backend == "gloo"
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0", "SLURMD_NODENAME": "a"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="Slurm gave this job: use fewer ranks, or --share-gpu"):
        choose(2, DeviceRequest.of())
    assert choose(2, DeviceRequest.of("gloo")) == ("gloo", "")
    monkeypatch.setenv("SHARDLAB_SHARE_GPU", "1")
    assert (
        choose(2, DeviceRequest.of()).backend == "nccl"
        and choose(2, DeviceRequest.of("gloo")).backend == "gloo"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose(2, DeviceRequest.of()) == ("gloo", "")
