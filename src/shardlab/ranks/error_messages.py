"""Error messages for a run that raised an exception, crashed or exceeded a limit."""

import re
import signal
from collections.abc import Iterable, Sequence

from shardlab.trace import referee
from shardlab.trace.diagnosis import GLOBAL_RANKS, name_ranks, table
from shardlab.trace.record import Line
from shardlab.trace.threads import BusyThread

_GROUP_EXISTS = (
    "The default group exists already; `launch` makes it before it calls your function. To watch "
    "a script that makes its own, use `shardlab run`."
)


def exception(ranks: Iterable[int], text: str, frames: Sequence[Line]) -> str:
    return with_frames(f"{name_ranks(ranks).capitalize()} raised {text}", frames)


def with_frames(text: str, frames: Sequence[Line]) -> str:
    """Format an exception's text, followed by the source lines that led to it."""
    width = max((len(frame.place) for frame in frames), default=0)
    rows = [f"  {frame.place:{width}}   {frame.code}" for frame in dict.fromkeys(frames)]
    if re.search(r"is not part of group|Invalid destination rank|Invalid source rank", text):
        rows.append(GLOBAL_RANKS)  # torch raises a plain ValueError or RuntimeError for these
    if "default process group twice" in text:
        rows.append(_GROUP_EXISTS)
    return "\n".join([text, *rows])


def failed_in_a_cycle(cycle: str, ranks: Iterable[int], error: str) -> str:
    cause = error.strip().splitlines()[-1]
    return f"{cycle}\nOn {name_ranks(ranks)}, NCCL raised an error instead of hanging: {cause}"


def is_a_lost_peer(text: str) -> bool:
    """Recognize gloo's error for a closed connection by its text, since it has no class."""
    return bool(re.search(r"gloo.*(Connection (closed|reset) by peer|Broken pipe)", text, re.S))


def is_a_time_out(text: str) -> bool:
    return bool(re.search(r"Timed out|[Ww]ait timeout|failed to pass monitoredBarrier", text))


def crash(rank: int, code: int | None) -> str:
    how = "" if code is None else f" with exit code {code}"
    if code is not None and -code in set(signal.Signals):
        how = f" by {signal.Signals(-code).name}"
    text = f"Rank {rank} crashed: its process was ended{how}."
    if code == -signal.SIGKILL:
        text += " That usually means the machine ran out of memory: try smaller sizes."
    return text


def reported_by_torchrun(log: str) -> tuple[int, int] | None:
    """Find the first failure in torchrun's log. Return its local rank and exit code."""
    found = re.search(r"exitcode: (-?\d+)\) local_rank: (\d+)", log)
    return (int(found[2]), int(found[1])) if found else None


def never_started(log: str) -> str:
    """Explain a failed start by quoting the last error in the log, or else the log's end."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if re.match(r"[\w.]+(Error|Exception): |\w+: error", line)]
    quoted = "\n".join(f"  {line[:500]}" for line in errors[-1:] or lines[-3:])
    return f"The ranks could not be started, or were stopped:\n{quoted}"


def overrun(limit: str, places: str) -> str:
    return f"Stopped at {limit}. The ranks were here:\n{places}"


def silent_threads(busy: Sequence[tuple[int, BusyThread]], seconds: float) -> str:
    rows = table((rank, Line.innermost(thread.lines)) for rank, thread in busy)
    return f"\nOther threads were busy, but made no call in {seconds:g} s:\n{rows}"


def trace_is_cut() -> str:
    limit = referee.MAX_RECORDS
    return f"The trace ends at its limit of {limit:,} calls and spans. The referee kept checking."
