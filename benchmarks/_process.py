"""The time and memory of a command, with all the processes that it starts."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psutil


class Measured(NamedTuple):
    output: str
    status: int
    seconds: float
    peak_bytes: int  # the sum of the processes' PSS, which counts a shared page once


def measure(command: Sequence[str], **options: Any) -> Measured:
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, stdout=output, stderr=output, **options)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.5)
        seconds = time.perf_counter() - start
        output.seek(0)
        return Measured(output.read(), process.returncode, seconds, peak)
