"""`shardlab doctor`: a report in Markdown, with no names or paths, to paste into a bug report."""

import argparse
import os
import platform
import re
import shutil
import sys
import time
import warnings
from collections.abc import Iterable
from dataclasses import replace
from importlib import metadata

import psutil
import torch

from shardlab.cli import device_flags
from shardlab.doctor import full, schemes
from shardlab.doctor.series import Outcome
from shardlab.errors import InputError
from shardlab.ranks import RankError, gpu_probe, slurm
from shardlab.ranks.devices import DeviceRequest, choose

_COLUMNS = {"scheme": 22, "ranks": 5, "backend": 7, "error": 8, "result": 6}  # and their widths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--full",
        action="store_true",
        help="within 8 minutes, also try 16 bits, a checkpoint, the lessons' last cells, NCCL's "
        "rules and the trainer's speed; ranks share GPUs where there are too few",
    )
    device_flags.add(parser)


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _machine() -> dict[str, str]:
    usable, problem = gpu_probe.probe()
    with warnings.catch_warnings(action="ignore"):  # of the unusable ones, which `problem` names
        gpus = [torch.cuda.get_device_properties(index) for index in usable]
    names = ", ".join(f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus)
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if gpus else "none"
    found = [name for name in ("bwrap", "srun") if shutil.which(name)]
    return {
        "system": f"{platform.system()} {platform.release()}, {platform.machine()}",
        "processor": f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB",
        "GPUs": ". ".join(filter(None, [names or "none that torch can use", problem])),
        "Python": platform.python_version(),
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}, NCCL {nccl}",
        "packages": ", ".join(
            map(_version, ("shardlab", "transformers", "nbgrader", "jupyterlab"))
        ),
        "optional": ", ".join([*map(_version, ("ortools", "deepspeed", "jupyterhub")), *found]),
        "Slurm": f"in an allocation of {slurm.nodes()} nodes" if slurm.nodes() else "no allocation",
    }


def _row(cells: Iterable[object], widths: Iterable[int]) -> None:
    padded = (f"{cell!s:{width}}" for cell, width in zip(cells, widths))
    print(f"| {' | '.join(padded)} |", flush=True)


def _header(columns: dict[str, int]) -> None:
    _row(columns, columns.values())
    _row(("-" * width for width in columns.values()), columns.values())


def run(args: argparse.Namespace) -> int:
    start, device_request = time.monotonic(), device_flags.device_request(args)
    if device_request.backend != "gloo" and slurm.on_login_node():
        raise InputError("this is the login node: run `srun --nodes=1 --ntasks=1 shardlab doctor`")
    gpus = 0 if device_request.backend == "gloo" else len(gpu_probe.probe().usable)
    if device_request.share_gpu or device_request.backend == "nccl":
        choose(1, device_request)  # refuses where there is no GPU
    device_request = (
        replace(device_request, share_gpu=device_request.share_gpu or args.full)
        if gpus
        else DeviceRequest("gloo")
    )

    for name, value in _machine().items():
        print(f"- {name}: {value}")
    troubles = _report_links(gpus)
    if device_request.share_gpu:
        print("- where ranks outnumber GPUs they share them, which shows correctness and not speed")
    elif gpus == 1:
        print("- several ranks run on the CPU: --share-gpu tries them on the GPU, over NCCL")
    if args.full:
        failed = _report_in_full(device_request, start, troubles)
    else:
        _report_schemes(gpus, device_request.share_gpu, troubles)
        failed = False
    for name, trouble in troubles.items():
        without_paths = re.sub(r"(?<![\w/])/(?:[^\s/]+/)+", "", trouble)
        print(f"\n{name}:\n```\n{without_paths}\n```")
    return int(failed or bool(troubles))


def _report_links(gpus: int) -> dict[str, str]:
    ranks, backend, troubles = max(2, gpus), "nccl" if gpus > 1 else "gloo", {}
    try:
        latency, bandwidth = schemes.measure_links(ranks, backend)
        speed = f"latency {1e6 * latency:,.0f} µs, bandwidth {bandwidth / 1e9:,.1f} GB/s"
    except RankError as error:
        speed, troubles["all-reduce"] = "FAILED", str(error)
    print(f"- all-reduce on {ranks} ranks over {backend}: {speed}")
    return troubles


def _report_schemes(gpus: int, share_gpu: bool, troubles: dict[str, str]) -> None:
    print()
    _header(_COLUMNS)
    for name, (_, layout) in schemes.CASES.items():
        backend = "nccl" if gpus >= layout.ranks or share_gpu else "gloo"
        distance, trouble = schemes.try_case(name, backend, share_gpu)
        shown = "" if distance is None else f"{distance:.1e}"
        _row([name, layout.ranks, backend, shown, "FAILED" if trouble else "ok"], _COLUMNS.values())
        if trouble:
            troubles[name] = trouble
    print(
        f"\nerror: relative to one process, in loss and gradient norm over {schemes.STEPS} steps."
    )


def _report_in_full(device_request: DeviceRequest, start: float, troubles: dict[str, str]) -> bool:
    def progress(outcome: Outcome) -> None:
        print(f"{time.monotonic() - start:4.0f} s  {outcome.task.name}", file=sys.stderr)

    on_gpu = device_request.backend != "gloo"
    has_bf16 = not on_gpu or torch.cuda.get_device_capability(gpu_probe.probe().usable[0])[0] >= 8
    print(f"- everything below ran over {'NCCL' if on_gpu else 'gloo, on the CPU'}", flush=True)
    tables = full.prove(
        device_request, "bf16" if has_bf16 else "fp16", start + full.SECONDS, progress
    )
    for title, rows in tables.items():
        names = ("what", "ranks", "found", "result")
        widths = [max(len(str(cell)) for cell in column) for column in zip(names, *rows)]
        print(f"\n**{title}**\n")
        _header(dict(zip(names, widths)))
        for row in rows:
            _row(row, widths)
        troubles.update({row.name: row.trouble for row in rows if row.trouble})
    results = [row.result for rows in tables.values() for row in rows]
    counts = ", ".join(f"{results.count(result)} {result}" for result in dict.fromkeys(results))
    print(f"\n{counts}, in {time.monotonic() - start:.0f} s.")
    return full.FAILED in results or full.LATE in results
