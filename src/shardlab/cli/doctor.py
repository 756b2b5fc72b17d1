"""`shardlab doctor`: print a Markdown report, with no user names or paths, for a bug report."""

import argparse
import re
import sys
import time
from collections import Counter

from tabulate import tabulate

from shardlab.cli import device_flags
from shardlab.doctor import machine, self_tests
from shardlab.doctor.runner import Outcome
from shardlab.ranks import RankError

_COLUMNS = ("test", "ranks", "backend", "finding", "result")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--full",
        action="store_true",
        help="within 8 minutes, also try 16 bits, a checkpoint, the lessons' last cells, NCCL's "
        "rules and the trainer's speed; ranks share GPUs where there are too few",
    )
    device_flags.add(parser)


def run(args: argparse.Namespace) -> int:
    start = time.monotonic()
    devices = machine.choose_devices(device_flags.device_request(args), args.full)
    gpus = machine.gpu_count(devices)
    for name, value in machine.describe().items():
        print(f"- {name}: {value}")
    errors = _print_all_reduce(max(2, gpus), "nccl" if gpus > 1 else "gloo")
    if devices.share_gpu:
        print("- where ranks outnumber GPUs they share them, which shows correctness and not speed")
    elif gpus == 1:
        print("- several ranks run on the CPU: --share-gpu tries them on the GPU, over NCCL")
    sys.stdout.flush()

    def print_progress(outcome: Outcome) -> None:
        print(f"{time.monotonic() - start:4.0f} s  {outcome.task.name}", file=sys.stderr)

    results: Counter[str] = Counter()
    for title, rows in self_tests.run(devices, args.full, start, print_progress).items():
        cells = [row[: len(_COLUMNS)] for row in rows]
        print(f"\n**{title}**\n\n{tabulate(cells, _COLUMNS, 'github', disable_numparse=True)}")
        errors |= {row.name: row.details for row in rows if row.details}
        results.update(row.result for row in rows)
    counts = ", ".join(f"{count} {result}" for result, count in results.items())
    print(f"\n{counts}, in {time.monotonic() - start:.0f} s.")
    for name, error in errors.items():
        without_paths = re.sub(r"(?<![\w/])/(?:[^\s/]+/)+", "", error)
        print(f"\n{name}:\n```\n{without_paths}\n```")
    return int(bool(errors or results[self_tests.FAILED] or results[self_tests.LATE]))


def _print_all_reduce(ranks: int, backend: str) -> dict[str, str]:
    """Print the latency and the bandwidth. Return the error, if there was one."""
    errors = {}
    try:
        latency, bandwidth = machine.measure_all_reduce(ranks, backend)
        speed = f"latency {1e6 * latency:,.0f} µs, bandwidth {bandwidth / 1e9:,.1f} GB/s"
    except RankError as error:
        speed, errors["all-reduce"] = "FAILED", str(error)
    print(f"- all-reduce on {ranks} ranks over {backend}: {speed}")
    return errors
