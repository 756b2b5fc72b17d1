import pytest

from shardlab.ranks import gpu_probe
from shardlab.ranks.devices import gpus
from tests.cuda import standin


@pytest.fixture(autouse=True)
def a_gpu(monkeypatch):
    if standin.ACTIVE:
        monkeypatch.setenv("STANDIN_SM", "80")
        monkeypatch.setattr(
            gpu_probe, "probe_in_subprocess", lambda *_: gpu_probe.GpuReport((0, 1))
        )
    if not gpus():
        pytest.skip("needs a GPU")
