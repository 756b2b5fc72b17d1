import pytest

from shardlab.ranks import gpu_probe


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """Call it to choose the stand-in's hardware, as in `machine(gpus=4, sm=80)`."""

    def choose(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"STANDIN_{name.upper()}", str(value))
        gpu_probe.probe_in_subprocess.cache_clear()

    choose()
    return choose


@pytest.fixture
def usable(monkeypatch):
    """Call it with a number of GPUs, to spare the launcher the seconds of examining them."""
    return lambda count: monkeypatch.setattr(
        gpu_probe, "probe_in_subprocess", lambda *_: gpu_probe.GpuReport((*range(count),))
    )
