"""Error messages for a run that would fail on the cluster."""

import re

from shardlab.emulator.program import Program
from shardlab.emulator.rank import OutOfTime
from shardlab.emulator.replay import Timeline
from shardlab.formatting import format_bytes
from shardlab.hardware import Cluster
from shardlab.ranks import RankError, error_messages
from shardlab.trace import diagnosis


def failure(program: Program, timeout: float | None) -> RankError:
    error, rank = program.error, program.rank
    assert error is not None
    if error.type == "crash":
        text = f"{error.text} Did compiled code read an emulated tensor, which has no memory?"
        return RankError(text, kind="crash")
    if error.type.endswith(OutOfTime.__name__):
        text = error_messages.with_frames(
            f"Stopped at the time limit of {timeout:g} s. Emulate two or three steps, and leave no "
            f"loop to wait for a loss, which is always 1.0. Rank {rank} was here:",
            error.frames,
        )
        return RankError(text, kind="time limit")
    text = re.sub(r"^shardlab\.[\w.]*\.", "", error.text)
    message = error_messages.exception([rank], text, error.frames)
    return RankError(message, details=program.details, raised=error)


def hang(stuck: list[Timeline], cluster: Cluster) -> str:
    waits = {
        each.program.rank: next(c for c in each.stuck_on.calls if c.finished is None)
        for each in stuck
        if each.stuck_on
    }
    first, call = next(iter(waits.items()))
    return (
        f"On NCCL this would hang: rank {first} waits forever for its "
        f"{diagnosis.describe(call, cluster.gpus)}.\n"
        f"{diagnosis.table((rank, call.line) for rank, call in waits.items())}\n"
        "Run it on a few real ranks, without the emulator, and the referee will say why."
    )


def out_of_memory(fullest: Program, programs: dict[int, Program], cluster: Cluster) -> str:
    assert fullest.overflow is not None
    stack, asked, live = fullest.overflow
    cause = (
        f"Emulated on {cluster.label}, rank {fullest.rank} would run out of memory here, asking "
        f"for {format_bytes(asked)} with {format_bytes(live - asked)} in use:"
    )
    others = [rank for rank, each in programs.items() if each.overflow and each is not fullest]
    also = f" It does not fit on {diagnosis.name_ranks(others)} either." if others else ""
    peak, usable = format_bytes(fullest.peak_bytes), format_bytes(cluster.usable_bytes)
    return (
        f"{error_messages.with_frames(cause, stack[::-1])}\nIt needs {peak} at its peak, and "
        f"{usable} of a GPU's {cluster.memory:g} are usable.{also} "
        "Shard more, recompute, or use smaller microbatches."
    )
