"""Find out which GPUs this torch can use, and why it cannot use the others.

`torch.cuda.device_count()` also counts GPUs whose driver is too old, and GPUs that torch has no
kernels for. The test initializes CUDA, after which a process ignores `CUDA_VISIBLE_DEVICES`, so a
launcher runs the test in a subprocess.
"""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardlab.ranks.fork_client import python_environment

_INSTALL_HINT = "pytorch.org/get-started has the command"
_CPU_BUILD = (
    "This machine has a GPU, but this torch is a CPU-only build: install a CUDA build "
    f"({_INSTALL_HINT})."
)
_NO_NCCL = "This torch was built without NCCL: use Linux, or WSL2 on Windows."
# Distinguishes the probe's report from anything that the driver or srun prints.
_REPORT_PREFIX = "gpus "


class GpuReport(NamedTuple):
    usable: tuple[int, ...] = ()  # torch's device numbers
    problem: str = ""  # why the other GPUs of this machine are not usable


def probe() -> GpuReport:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "":
        return GpuReport()
    if "RANK" in os.environ or not torch.cuda.device_count():
        return _inspect()
    return probe_in_subprocess((), visible)


@cache
def probe_in_subprocess(launcher: tuple[str, ...], key: str | None) -> GpuReport:
    """Probe in a process started by the `launcher` command. Results are cached by `key`."""
    command = [*launcher, sys.executable, "-P", "-c", f"import {__name__} as m; m.print_report()"]
    try:
        done = subprocess.run(
            command,
            env=python_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=300,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return GpuReport(problem=f"The GPUs could not be examined ({error}).")
    for line in done.stdout.splitlines():
        if line.startswith(_REPORT_PREFIX):
            usable, problem = json.loads(line.removeprefix(_REPORT_PREFIX))
            return GpuReport(tuple(usable), problem)
    last = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    return GpuReport(problem=f"The GPUs could not be examined ({last}).")


def print_report() -> None:
    print(_REPORT_PREFIX + json.dumps(_inspect()))


def _inspect() -> GpuReport:
    if not (torch.version.cuda or torch.version.hip):
        return GpuReport(problem=_CPU_BUILD if _driver_lists_a_gpu() else "")
    if not (count := torch.cuda.device_count()):
        return GpuReport()
    if not dist.is_nccl_available():
        return GpuReport(problem=_NO_NCCL)
    # Catch torch's warnings about a GPU: each is a page long.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            return GpuReport(problem=_why_cuda_fails([str(each.message) for each in caught]))
        built = torch.cuda.get_arch_list()
        found = [torch.cuda.get_device_properties(index) for index in range(count)]
    usable, problem = [], ""
    for index, gpu in enumerate(found):
        if torch.version.hip or has_kernels(built, architecture := 10 * gpu.major + gpu.minor):
            usable.append(index)
        else:
            problem = _lacks_kernels(f"GPU {index}, a {gpu.name},", architecture, built)
    return GpuReport(tuple(usable), problem)


@cache
def _driver_lists_a_gpu() -> bool:
    if not (tool := shutil.which("nvidia-smi")):
        return False
    try:
        return b"GPU" in subprocess.run([tool, "-L"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False


def has_kernels(built: Sequence[str], architecture: int) -> bool:
    """CUDA's rule: sm_80 runs on 8.0 to 8.9, compute_80 on anything newer, sm_90a on 9.0 alone."""
    for name in built:
        kind, number, suffix = re.findall(r"(sm|compute)_(\d+)(\w?)", name)[0]
        if suffix == "a":
            fits = architecture == int(number)
        else:
            same_generation = architecture // 10 == int(number) // 10
            fits = architecture >= int(number) and (same_generation or kind == "compute")
        if fits:
            return True
    return False


def _lacks_kernels(gpu: str, architecture: int, built: Sequence[str]) -> str:
    is_old = architecture < min(int(re.findall(r"\d+", name)[0]) for name in built)
    wanted = "CUDA 12.6, which has sm_50 to sm_90" if is_old else "a newer CUDA"
    return (
        f"{gpu} is sm_{architecture}, and this torch has kernels only for {', '.join(built)}: "
        f"install a build for {wanted} ({_INSTALL_HINT})."
    )


def _why_cuda_fails(messages: list[str]) -> str:
    version = ctypes.c_int()  # such as 12020, for 12.2
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    if 0 < major < int((torch.version.cuda or "0").split(".")[0]):
        return (
            f"The NVIDIA driver supports CUDA {major}.{minor}, and this torch needs "
            f"{torch.version.cuda}: update the driver, or install a build of torch for CUDA "
            f"{major} ({_INSTALL_HINT})."
        )
    cause = messages[0].split(" (Triggered internally")[0] if messages else "torch gives no reason"
    return f"This machine has a GPU, but CUDA does not start ({cause}): see if nvidia-smi works."
