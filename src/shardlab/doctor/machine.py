"""Describe this machine: its software, its devices, and the speed of an all-reduce on it."""

import os
import platform
import shutil
import time
import warnings
from dataclasses import replace
from importlib import metadata

import psutil
import torch
import torch.distributed as dist

from shardlab.errors import InputError
from shardlab.formatting import format_bytes
from shardlab.ranks import gpu_probe, init, launch, slurm
from shardlab.ranks.devices import DeviceRequest, choose, gpus


def choose_devices(request: DeviceRequest, full: bool) -> DeviceRequest:
    """Return where the self-tests run. The full run shares GPUs if there are too few."""
    if request.backend == "gloo":
        return request
    if slurm.on_login_node():
        raise InputError("this is the login node: run `srun --nodes=1 --ntasks=1 shardlab doctor`")
    if request.share_gpu or request.backend == "nccl":
        choose(1, request)  # raises if there is no GPU
    if not gpus():
        return DeviceRequest("gloo")
    return replace(request, share_gpu=request.share_gpu or full)


def gpu_count(devices: DeviceRequest) -> int:
    return 0 if devices.backend == "gloo" else gpus()


def half_precision(devices: DeviceRequest) -> str:
    """Return the 16-bit format that the devices compute in."""
    if not gpu_count(devices):
        return "bf16"
    major, _ = torch.cuda.get_device_capability(gpu_probe.probe().usable[0])
    return "bf16" if major >= 8 else "fp16"


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def describe() -> dict[str, str]:
    usable, problem = gpu_probe.probe()
    with warnings.catch_warnings(action="ignore"):  # `problem` already covers the unusable GPUs
        properties = [torch.cuda.get_device_properties(index) for index in usable]
    names = ", ".join(f"{gpu.name} ({format_bytes(gpu.total_memory)})" for gpu in properties)
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if usable else "none"
    packages = "shardlab", "transformers", "nbgrader", "jupyterlab"
    found = [name for name in ("bwrap", "srun") if shutil.which(name)]
    return {
        "system": f"{platform.system()} {platform.release()}, {platform.machine()}",
        "processor": f"{os.cpu_count()} cores, {format_bytes(psutil.virtual_memory().total)}",
        "GPUs": ". ".join(filter(None, [names or "none that torch can use", problem])),
        "Python": platform.python_version(),
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}, NCCL {nccl}",
        "packages": ", ".join(map(_version, packages)),
        "optional": ", ".join([*map(_version, ("ortools", "deepspeed", "jupyterhub")), *found]),
        "Slurm": f"in an allocation of {slurm.nodes()} nodes" if slurm.nodes() else "no allocation",
    }


def _time_all_reduce(sizes: list[int]) -> list[float]:
    device, best = init(), []
    for size in sizes:
        x, times = torch.zeros(size // 4, device=device), []
        for _ in range(20):
            start = time.perf_counter()
            dist.all_reduce(x)
            x[0].item()  # on a GPU, this is what waits
            times.append(time.perf_counter() - start)
        best.append(min(times))
    return best


def measure_all_reduce(ranks: int, backend: str) -> tuple[float, float]:
    """Return the latency of a tiny all-reduce, and the bus bandwidth in bytes per second."""
    large = 2**28 if backend == "nccl" else 2**24
    sizes = [4, large]
    run = launch(_time_all_reduce, sizes, ranks=ranks, backend=backend, referee=False, timeout=60)
    latency, seconds = map(max, zip(*run.results))
    return latency, 2 * (ranks - 1) / ranks * large / seconds
