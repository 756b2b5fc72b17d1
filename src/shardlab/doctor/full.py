"""`shardlab doctor --full`: which tasks run, and what each outcome means."""

import io
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardlab.doctor import cells, schemes, speed, timeline, values
from shardlab.doctor.rules import RULES
from shardlab.doctor.series import Outcome, Task, run_series
from shardlab.parallel.precision import DTYPES
from shardlab.ranks import RankError, launch
from shardlab.ranks.devices import DeviceRequest, choose

SECONDS = 450  # for all the tasks, which leaves half a minute of the eight to start and to end
HANG_SECONDS = 5  # that a broken rule gets, beyond three times what its kept form took
OK, FAILED, LATE, NOT_RUN = "ok", "FAILED", "OUT OF TIME", "not run"


class Row(NamedTuple):
    name: str
    ranks: int | str
    found: str
    result: str
    trouble: str = ""  # the whole of what went wrong


Judge = Callable[[list[Any]], tuple[str, str]]  # the ranks' results to `found` and `result`
Check = tuple[Task, Judge]


def _within(limit: float, errors: list[float]) -> tuple[str, str]:
    worst = max(errors)
    return f"error {worst:.1e} (limit {limit:g})", OK if worst <= limit else FAILED


def _ring_within(limit: float, results: list[Any]) -> tuple[str, str]:
    found, result = _within(limit, [error for error, _ in results])
    kernel = {"flash": "FlashAttention"}.get(results[0][1], "not FlashAttention")
    return f"{found}, {kernel}", result


def _value_checks(half: str, folder: Path) -> Iterator[Check]:
    cases = [(name, precision) for precision in ("fp32", half) for name in schemes.CASES]
    if half != "fp16":  # which alone scales the loss
        cases.append(("ZeRO-2", "fp16"))
    for name, precision in cases:
        dtype, (config, layout) = DTYPES[precision], schemes.CASES[name]
        task = Task(f"{name}, {precision}", layout.ranks, partial(values.scheme, name, dtype))
        yield task, partial(_within, values.tolerance(dtype, experts=bool(config.experts)))
    for precision in "fp32", half:
        task = Task(f"ring attention, {precision}", 3, partial(values.ring, DTYPES[precision]))
        yield task, partial(_ring_within, values.tolerance(DTYPES[precision]))
    task = Task("checkpoint, ZeRO-3 to pipeline", 2, partial(values.resumed, folder))
    yield task, partial(_within, values.tolerance(torch.float32))


def _beside_plain(results: list[Any]) -> tuple[str, str]:
    ours, plain = results[0]
    found = f"{1e3 * ours:,.0f} ms beside {1e3 * plain:,.0f} ms, {ours / plain - 1:+.1%}"
    return found, OK if ours / plain - 1 <= speed.GOAL else "goal missed"


def _speed_checks(half: str, on_gpu: bool) -> Iterator[Check]:
    batch, seq, _ = speed.sizes(on_gpu)
    for precision in ["fp32", half] if on_gpu else ["fp32"]:
        work = partial(speed.step_times, DTYPES[precision])
        yield Task(f"GPT-2, {batch} × {seq:,} tokens, {precision}", 1, work), _beside_plain


def _cell_checks() -> Iterator[Check]:
    def judge(peaks: list[int]) -> tuple[str, str]:
        return f"peak {max(peaks) / 2**30:.1f} GiB" if any(peaks) else "the CPU's sizes", OK

    for cell in map(cells.LastCell, cells.solved()):
        yield Task(cell.name, cell.ranks(), partial(_offline, cell)), judge


def _offline(cell: cells.LastCell) -> int:
    """Lessons 06 and 16 use their models if on the disk. A download could take all the time."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    return cell()


def _kept_rule_checks() -> Iterator[Check]:
    def judge(right: list[bool]) -> tuple[str, str]:
        return ("", OK) if all(right) else ("kept: wrong data", FAILED)

    for name, rule in RULES.items():
        yield Task(name, rule.ranks, partial(rule.program, True), 60, rule.lazy), judge


def _row(outcome: Outcome, judge: Judge) -> Row:
    name, ranks = outcome.task.name, outcome.task.ranks
    if outcome.late:
        return Row(name, ranks, "", LATE)
    if outcome.error:
        return Row(name, ranks, "hung" if outcome.hung else "stopped", FAILED, outcome.error)
    if nan := [line for line in outcome.lines if re.search(r"\bnan\b", line)]:
        return Row(name, ranks, "not a number", FAILED, nan[0])
    return Row(name, ranks, *judge(list(outcome.results.values())))


def _broken_row(outcome: Outcome) -> Row:
    """One that finishes is no failure: the referee holds to the least that NCCL promises."""
    name, ranks = outcome.task.name, outcome.task.ranks
    if outcome.late:
        return Row(name, ranks, "", LATE)
    if outcome.hung:
        found = "hangs"
    elif outcome.error:
        raised = re.search(r"raised ([\w.]+)", outcome.error)
        found = f"raises {raised[1].rpartition('.')[2]}" if raised else "crashes"
    else:
        found = "finishes here" if all(outcome.results.values()) else "gives wrong data"
    return Row(name, ranks, f"kept: finishes; broken: {found}", OK)


def _timeline_row(device_request: DeviceRequest, deadline: float) -> Row:
    if (seconds := min(60, deadline - time.monotonic())) <= 0:
        return Row("timeline", 2, "", LATE)
    where: dict[str, Any] = {
        "backend": choose(2, device_request).backend,
        "share_gpu": device_request.share_gpu,
    }
    try:
        with redirect_stdout(io.StringIO()):
            trouble = timeline.fault(
                launch(timeline.program, ranks=2, timeout=seconds, **where).trace
            )
    except RankError as error:
        trouble = str(error)
    return Row("timeline", 2, "ends, waits and arrows", FAILED if trouble else OK, trouble)


def prove(
    device_request: DeviceRequest, half: str, deadline: float, tell: Callable[[Outcome], object]
) -> dict[str, list[Row]]:
    """The report's tables, by title. `half` is the 16-bit format that the devices compute in."""
    on_gpu = choose(1, device_request).backend == "nccl"
    timeline_row = _timeline_row(device_request, deadline)
    with tempfile.TemporaryDirectory() as folder:
        parts = {
            "values": list(_value_checks(half, Path(folder, "checkpoints"))),
            "rules": list(_kept_rule_checks()) if on_gpu else [],
            "speed": list(_speed_checks(half, on_gpu)),
            "cells": list(_cell_checks()),
        }
        tasks = [task for checks in parts.values() for task, _ in checks]
        outcomes = dict(zip(tasks, run_series(tasks, device_request, deadline, tell)))
    rows = {
        part: [_row(outcomes[task], judge) for task, judge in checks]
        for part, checks in parts.items()
    }

    broken = [
        Task(
            task.name,
            task.ranks,
            partial(RULES[task.name].program, False),
            HANG_SECONDS + 3 * outcomes[task].seconds,
            task.lazy,
        )
        for (task, _), row in zip(parts["rules"], rows["rules"])
        if row.result == OK
    ]
    tried = {
        o.task.name: _broken_row(o) for o in run_series(broken, device_request, deadline, tell)
    }
    return {
        "Against one process in fp32 on the CPU": [*rows["values"], timeline_row],
        f"A step beside a plain PyTorch loop; the goal is {speed.GOAL:+.0%}": rows["speed"],
        f"Each lesson's last cell, for {cells.STEPS} steps": rows["cells"]
        or [Row("all", "", "their solutions are only in a checkout", NOT_RUN)],
        "The referee's rules on NCCL": [tried.get(row.name, row) for row in rows["rules"]]
        or [Row("all", "", "they need a GPU", NOT_RUN)],
    }
