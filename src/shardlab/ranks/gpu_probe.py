"""Which of a machine's GPUs this torch can use, and what is wrong with the others.

`torch.cuda.device_count()` also counts GPUs whose driver is too old, and those that torch has no
kernels for. Finding out starts CUDA, after which a process ignores `CUDA_VISIBLE_DEVICES`, so a
launcher runs this module in a process of its own.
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

from shardlab.ranks.starter import python_environment

_HOW = "pytorch.org/get-started has the command"
_CPU_BUILD = (
    f"This machine has a GPU, but this torch is a CPU-only build: install a CUDA build ({_HOW})."
)
# Starts the probe's own line, to tell it from whatever the driver or srun prints.
_MARK = "cards "


class Cards(NamedTuple):
    usable: tuple[int, ...] = ()  # torch's device numbers
    problem: str = ""  # a sentence or two on the GPUs that are here and not usable


def here() -> Cards:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "":
        return Cards()
    if "RANK" in os.environ or not torch.cuda.device_count():
        return _inspect()
    return ask((), visible)


@cache
def ask(launcher: tuple[str, ...], key: str | None) -> Cards:
    """What a process started by `launcher` finds. It is asked again only for another `key`."""
    command = [*launcher, sys.executable, "-P", "-c", f"import {__name__} as c; c.report()"]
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
        return Cards(problem=f"The GPUs could not be examined ({error}).")
    for line in done.stdout.splitlines():
        if line.startswith(_MARK):
            usable, problem = json.loads(line.removeprefix(_MARK))
            return Cards(tuple(usable), problem)
    last = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    return Cards(problem=f"The GPUs could not be examined ({last}).")


def report() -> None:
    print(_MARK + json.dumps(_inspect()))


def _inspect() -> Cards:
    if not (torch.version.cuda or torch.version.hip):
        return Cards(problem=_CPU_BUILD if _driver_lists_a_gpu() else "")
    if not (count := torch.cuda.device_count()):
        return Cards()
    if not dist.is_nccl_available():
        return Cards(problem="This torch was built without NCCL: use Linux, or WSL2 on Windows.")
    # Catch torch's warnings about a GPU: each is a page long.
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            return Cards(problem=_why_cuda_fails([str(warning.message) for warning in said]))
        built = torch.cuda.get_arch_list()
        found = [torch.cuda.get_device_properties(index) for index in range(count)]
    usable, problem = [], ""
    for index, card in enumerate(found):
        if torch.version.hip or has_kernels(built, architecture := 10 * card.major + card.minor):
            usable.append(index)
        else:
            problem = _lacks_kernels(f"GPU {index}, a {card.name},", architecture, built)
    return Cards(tuple(usable), problem)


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
        f"install a build for {wanted} ({_HOW})."
    )


def _why_cuda_fails(said: list[str]) -> str:
    version = ctypes.c_int()  # such as 12020, for 12.2
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    if 0 < major < int((torch.version.cuda or "0").split(".")[0]):
        return (
            f"The NVIDIA driver supports CUDA {major}.{minor}, and this torch needs "
            f"{torch.version.cuda}: update the driver, or install a build of torch for CUDA "
            f"{major} ({_HOW})."
        )
    cause = said[0].split(" (Triggered internally")[0] if said else "torch gives no reason"
    return f"This machine has a GPU, but CUDA does not start ({cause}): see if nvidia-smi works."
