"""The list of self-tests, and how each outcome is judged. The quick run is a subset of the list."""

import math
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardlab.doctor import lesson_cells, machine, numerics, speed, timeline
from shardlab.doctor.nccl_rules import RULES
from shardlab.doctor.runner import Outcome, Task, run_tasks
from shardlab.parallel.precision import DTYPES
from shardlab.ranks.devices import DeviceRequest

FULL_SECONDS = 450  # leaves 30 s of the promised 8 minutes for starting and exiting
HANG_SECONDS = 5  # a broken rule hangs if it takes this long plus 3 times the correct program
OK, FAILED, LATE, NOT_RUN = "ok", "FAILED", "OUT OF TIME", "not run"


class Row(NamedTuple):
    """One row of the report."""

    name: str
    ranks: int | str
    backend: str
    finding: str
    result: str
    details: str = ""  # the full error message


class SelfTest(NamedTuple):
    task: Task
    judge: Callable[[Outcome], tuple[str, str]]  # returns the row's finding and result


class Setup(NamedTuple):
    on_gpu: bool
    half: str  # the 16-bit format that the devices compute in
    folder: Path  # for temporary files


def _judge_error(limit: float, outcome: Outcome) -> tuple[str, str]:
    worst = max(outcome.results.values())
    return f"error {worst:.1e} (limit {limit:g})", OK if worst <= limit else FAILED


def _strategy_test(name: str, precision: str) -> SelfTest:
    dtype, (config, layout) = DTYPES[precision], numerics.CASES[name]
    work = partial(numerics.strategy_error, config, layout, dtype, numerics.baseline(config))
    limit = numerics.tolerance(dtype, experts=bool(config.experts))
    return SelfTest(Task(f"{name}, {precision}", layout.ranks, work), partial(_judge_error, limit))


def _fp32_tests(setup: Setup) -> Iterator[SelfTest]:
    return (_strategy_test(name, "fp32") for name in numerics.CASES)


def _half_precision_tests(setup: Setup) -> Iterator[SelfTest]:
    yield from (_strategy_test(name, setup.half) for name in numerics.CASES)
    if setup.half != "fp16":  # only fp16 scales the loss
        yield _strategy_test("ZeRO-2", "fp16")


def _ring_attention_tests(setup: Setup) -> Iterator[SelfTest]:
    def judge(limit: float, outcome: Outcome) -> tuple[str, str]:
        errors = {rank: error for rank, (error, _) in outcome.results.items()}
        finding, result = _judge_error(limit, replace(outcome, results=errors))
        kernel = "FlashAttention" if outcome.results[0][1] == "flash" else "not FlashAttention"
        return f"{finding}, {kernel}", result

    for precision in "fp32", setup.half:
        dtype = DTYPES[precision]
        work = partial(numerics.ring_attention_error, dtype)
        task = Task(f"ring attention, {precision}", 3, work)
        yield SelfTest(task, partial(judge, numerics.tolerance(dtype)))


def _checkpoint_test(setup: Setup) -> Iterator[SelfTest]:
    work = partial(numerics.checkpoint_error, setup.folder, numerics.baseline(numerics.DENSE))
    judge = partial(_judge_error, numerics.tolerance(torch.float32))
    yield SelfTest(Task("checkpoint, ZeRO-3 to pipeline", 2, work), judge)


def _timeline_test(setup: Setup) -> Iterator[SelfTest]:
    def judge(outcome: Outcome) -> tuple[str, str]:
        assert outcome.trace
        problem = timeline.find_problem(outcome.trace)
        return (problem, FAILED) if problem else ("ends, waits and arrows", OK)

    yield SelfTest(Task("timeline", 2, timeline.program, 60, referee=True), judge)


def _speed_tests(setup: Setup) -> Iterator[SelfTest]:
    def judge(outcome: Outcome) -> tuple[str, str]:
        ours, plain = outcome.results[0]
        finding = f"{1e3 * ours:,.0f} ms against {1e3 * plain:,.0f} ms, {ours / plain - 1:+.1%}"
        return finding, OK if ours / plain - 1 <= speed.MAX_OVERHEAD else "goal missed"

    batch, seq, _ = speed.sizes(setup.on_gpu)
    for precision in ["fp32", setup.half] if setup.on_gpu else ["fp32"]:
        work = partial(speed.step_times, DTYPES[precision])
        yield SelfTest(Task(f"GPT-2, {batch} × {seq:,} tokens, {precision}", 1, work), judge)


def _lesson_tests(setup: Setup) -> Iterator[SelfTest]:
    def judge(outcome: Outcome) -> tuple[str, str]:
        peak = max(outcome.results.values())
        return f"peak {peak / 2**30:.1f} GiB" if peak else "the CPU's sizes", OK

    for cell in map(lesson_cells.LastCell, lesson_cells.solved()):
        yield SelfTest(Task(cell.name, cell.ranks(), cell.run_offline), judge)


def _nccl_rule_tests(setup: Setup) -> Iterator[SelfTest]:
    """Run the programs that follow the rules. `_break_rule` then runs those that break them."""

    def judge(outcome: Outcome) -> tuple[str, str]:
        return ("", OK) if all(outcome.results.values()) else ("followed: wrong data", FAILED)

    for name, rule in RULES.items() if setup.on_gpu else ():
        yield SelfTest(Task(name, rule.ranks, partial(rule.program, True), 60, rule.lazy), judge)


class Section(NamedTuple):
    title: str  # sections with the same title share a table
    tests: Callable[[Setup], Iterator[SelfTest]]
    is_quick: bool = False
    why_empty: str = ""


_NUMERICS = "Against one process in fp32 on the CPU"
_SPEED = f"A step against a plain PyTorch loop; the goal is {speed.MAX_OVERHEAD:+.0%}"
_LESSONS = f"Each lesson's last cell, for {lesson_cells.STEPS} steps"
_NCCL_RULES = "The referee's rules on NCCL"
SECTIONS = [
    Section(_NUMERICS, _fp32_tests, is_quick=True),
    Section(_NUMERICS, _half_precision_tests),
    Section(_NUMERICS, _ring_attention_tests),
    Section(_NUMERICS, _checkpoint_test),
    Section(_NUMERICS, _timeline_test),
    Section(_NCCL_RULES, _nccl_rule_tests, why_empty="they need a GPU"),
    Section(_SPEED, _speed_tests),
    Section(_LESSONS, _lesson_tests, why_empty="their solutions are only in a checkout"),
]


def run(
    devices: DeviceRequest, full: bool, start: float, on_outcome: Callable[[Outcome], object]
) -> dict[str, list[Row]]:
    """Run the self-tests, and return the report's tables by title. `start` is a monotonic time."""
    deadline = start + FULL_SECONDS if full else math.inf
    run_all = partial(run_tasks, devices=devices, deadline=deadline, on_outcome=on_outcome)
    with tempfile.TemporaryDirectory() as folder:
        on_gpu = machine.gpu_count(devices) > 0
        setup = Setup(on_gpu, machine.half_precision(devices), Path(folder, "checkpoints"))
        tests = {s: list(s.tests(setup)) for s in SECTIONS if full or s.is_quick}
        tasks = [test.task for section in tests.values() for test in section]
        # The quick run has time to start each test under the referee. The full run does not.
        to_run = tasks if full else [replace(task, referee=True, seconds=180) for task in tasks]
        outcomes = dict(zip(tasks, run_all(to_run)))

    tables: dict[str, list[Row]] = {}
    for section, its_tests in tests.items():
        rows = [_row(outcomes[task], judge) for task, judge in its_tests]
        if section.title == _NCCL_RULES:
            passed = [outcomes[test.task] for test, row in zip(its_tests, rows) if row.result == OK]
            broken = {o.task.name: _broken_rule_row(o) for o in run_all(map(_break_rule, passed))}
            rows = [broken.get(row.name, row) for row in rows]
        rows = rows or [Row("all", "", "", section.why_empty, NOT_RUN)]
        tables.setdefault(section.title, []).extend(rows)
    return tables


def _row(outcome: Outcome, judge: Callable[[Outcome], Any]) -> Row:
    row = partial(Row, outcome.task.name, outcome.task.ranks, outcome.backend)
    if outcome.late:
        return row("", LATE)
    if outcome.error:
        return row("hung" if outcome.hung else "stopped", FAILED, outcome.error)
    if outcome.warnings:
        return row("the referee warned", FAILED, "\n".join(outcome.warnings))
    if nan := [line for line in outcome.lines if re.search(r"\bnan\b", line)]:
        return row("not a number", FAILED, nan[0])
    return row(*judge(outcome))


def _break_rule(followed: Outcome) -> Task:
    work = partial(RULES[followed.task.name].program, False)
    return replace(followed.task, work=work, seconds=HANG_SECONDS + 3 * followed.seconds)


def _broken_rule_row(outcome: Outcome) -> Row:
    """Any outcome is ok, because the referee's rules assume only what NCCL guarantees."""
    row = partial(Row, outcome.task.name, outcome.task.ranks, outcome.backend)
    if outcome.late:
        return row("", LATE)
    if outcome.hung:
        finding = "hangs"
    elif outcome.error:
        raised = re.search(r"raised ([\w.]+)", outcome.error)
        finding = f"raises {raised[1].rpartition('.')[2]}" if raised else "crashes"
    else:
        finding = "finishes here" if all(outcome.results.values()) else "gives wrong data"
    return row(f"followed: finishes; broken: {finding}", OK)
