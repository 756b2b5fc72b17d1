"""Synthetic flight-recorder dumps and profiler traces, for large jobs and for GPUs.

Tests compare their fields with those that torch writes on gloo, and with those recorded on a GPU.
"""

import random
from dataclasses import dataclass
from typing import Any, NamedTuple

Record = dict[str, Any]


def mesh(rows: int, columns: int) -> dict[str, list[int]]:
    """Return the groups of a 2-D mesh, rows first, with the names that torch would give them."""
    ranks = range(rows * columns)
    groups = [ranks[row * columns :][:columns] for row in range(rows)]
    groups += [ranks[column::columns] for column in range(columns)]
    return {str(number): list(group) for number, group in enumerate(groups, 1)}


class Collective(NamedTuple):
    group: str
    number: int  # in its group, from 1
    kind: str  # "coalesced" is a batch with a send and a receive, in a group of two
    size: int
    dtype: str = "Float"


def _entry(call: Collective, record: int, own_id: int, backend: str, finished: int) -> Record:
    """Make a flight-recorder entry. The rank's first `finished` calls are done."""
    on_nccl, is_done = backend == "nccl", record < finished
    return {
        "record_id": record,
        "pg_id": own_id,  # a rank counts only the groups that it is in
        "process_group": (call.group, "undefined"),
        "thread_name": "python",
        "thread_id": "1",
        "collective_seq_id": call.number,
        "p2p_seq_id": 0,
        "op_id": call.number,
        "profiling_name": f"{backend}:{call.kind}",
        "time_created_ns": 1_000_000 * record,
        "input_sizes": [[call.size]],
        "input_dtypes": [call.dtype],
        "output_sizes": [[call.size]],
        "output_dtypes": [call.dtype],
        "state": "completed" if on_nccl and is_done else "scheduled",
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": None,
        "retired": is_done or (on_nccl and record == finished),  # NCCL gave up on that one
        "timeout_ms": 600_000,
        "is_p2p": False,
        "frames": [],
    }


def _entries(call: Collective, entry: Record, rank: int, members: list[int]) -> list[Record]:
    """Return what torch records for a call: one entry, or several for a batch of messages."""
    if call.kind == "all_to_all":  # each rank sends another number of tokens
        return [entry | {"input_sizes": [[call.size + rank]]}]
    if call.kind != "coalesced":
        return [entry]
    me = members.index(rank)
    end = entry | {"p2p_seq_id": call.number, "collective_seq_id": 0}
    never_updated = {"state": "scheduled", "retired": False}
    names = f"nccl:send {me}->{1 - me}", f"nccl:recv {me}<-{1 - me}"
    messages = [end | never_updated | {"profiling_name": name, "is_p2p": True} for name in names]
    return [*messages, end | {"input_sizes": [], "input_dtypes": []}]


def dumps_of(
    programs: dict[int, list[Collective]],
    members: dict[str, list[int]],
    backend: str,
    rng: random.Random,
) -> dict[int, Record]:
    """Simulate each rank's calls until all are stuck, and return each rank's dump."""
    done = dict.fromkeys(programs, 0)

    def current(rank: int) -> Collective | None:
        return programs[rank][done[rank]] if done[rank] < len(programs[rank]) else None

    def can_end(call: Collective | None) -> bool:
        return call is not None and all(current(rank) == call for rank in members[call.group])

    while ending := [rank for rank in programs if can_end(current(rank))]:
        for rank in ending:
            done[rank] += 1
    dumps = {}
    for rank in rng.sample(list(programs), len(programs)):  # as a folder might list them
        posted = programs[rank][: done[rank] + (rng.randint(2, 4) if backend == "nccl" else 1)]
        own = [group for group in members if rank in members[group]]
        entries = []
        for index, call in list(enumerate(posted))[-6:]:  # the older ones are overwritten
            entry = _entry(call, index, own.index(call.group) + 1, backend, done[rank])
            entries += _entries(call, entry, rank, members[call.group])
        entries = [entry | {"record_id": number} for number, entry in enumerate(entries)]
        dumps[rank] = {"version": "2.10", "entries": entries}
    return dumps


def event(category: str, name: str, start: float, length: float, thread: int = 1) -> Record:
    where = {"pid": 0, "tid": thread}
    return {"ph": "X", "cat": category, "name": name, **where, "ts": start, "dur": length}


def kernel_events(name: str, start: float, length: float) -> list[Record]:
    """Return a kernel's event, and the related events that take no time on the GPU."""
    if not name.startswith("nccl"):
        return [
            event("kernel", name, start, length, 7),
            event("cpu_op", "aten::mm", start - 40, 30),
        ]
    return [
        event("kernel", name, start, length, 20),
        event("gpu_user_annotation", "nccl:all_reduce", start - 1, length + 2, 20),
        event("user_annotation", "nccl:all_reduce", start - 60, 50),
    ]


def profile(events: list[Record], rng: random.Random) -> Record:
    process = {"name": "python"}
    labels = [
        {"ph": "M", "name": "process_name", "ts": 0, "pid": 0, "tid": 0, "args": process},
        {"ph": "i", "s": "g", "name": "Record Window End", "pid": "", "tid": "", "ts": 0},
    ]
    return {"schemaVersion": 1, "traceEvents": rng.sample(events + labels, len(events) + 2)}


MATMUL, ALL_REDUCE = "sm90_xmma_gemm_bf16", "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"


@dataclass
class ProfiledJob:
    """A job whose step is: compute, all-reduce along a row, compute, all-reduce along a column."""

    rows: int
    columns: int
    on_gpus: bool
    unit: float  # the duration of one computation, in microseconds
    link: float  # the duration of an all-reduce, as a multiple of `unit`
    slow: int | None = None
    slow_by: float = 0.0  # as a multiple of `unit`
    slow_in_kernels: bool = False
    pauses: tuple[int, ...] = ()  # the ranks that pause in the last step and in the first

    def profiles(self, steps: int, rng: random.Random) -> list[Record]:
        ranks = range(self.rows * self.columns)
        groups = list(mesh(self.rows, self.columns).values())
        events: list[list[Record]] = [[] for _ in ranks]
        now, pausing = [0.0 for _ in ranks], dict(zip((steps - 1, 0), self.pauses))
        for step in range(steps):
            began = list(now)
            for rank in ranks:
                now[rank] += 30 * self.unit * (rank == pausing.get(step))
            if self.slow is not None:
                delay = self.unit * self.slow_by
                if self.slow_in_kernels:
                    events[self.slow] += self._work(now[self.slow], delay)
                now[self.slow] += delay
            for axis in groups[: self.rows], groups[self.rows :]:
                for group in axis:
                    self._compute_and_reduce(group, now, events, rng)
            now = [max(now)] * len(now)  # they all read the loss
            for rank in ranks:
                mark = f"ProfilerStep#{step + 1}", began[rank], now[rank] - began[rank]
                events[rank].append(event("user_annotation", *mark))
                if self.on_gpus:  # this mark covers only the kernels that the step's own thread ran
                    events[rank].append(event("gpu_user_annotation", *mark[:2], self.unit / 2, 7))
        zeros = [rng.uniform(1e6, 1e9) for _ in ranks]
        return [
            profile([each | {"ts": each["ts"] + zero} for each in own], rng)
            for own, zero in zip(events, zeros)
        ]

    def _work(self, start: float, length: float) -> list[Record]:
        on_cpu = [event("cpu_op", "aten::mm", start, length)]
        return kernel_events(MATMUL, start, length) if self.on_gpus else on_cpu

    def _compute_and_reduce(
        self, group: list[int], now: list[float], events: list[list[Record]], rng: random.Random
    ) -> None:
        for rank in group:
            length = self.unit * rng.uniform(1, 1.015)
            events[rank] += self._work(now[rank], length)
            now[rank] += length
        end = max(now[rank] for rank in group) + self.unit * self.link
        for rank in group:
            if self.on_gpus:
                events[rank] += kernel_events(ALL_REDUCE, now[rank], end - now[rank])
            else:
                events[rank].append(event("cpu_op", "c10d::allreduce_", now[rank] - 20, 20))
                events[rank].append(
                    event("user_annotation", "gloo:all_reduce", now[rank], end - now[rank], 2)
                )
            now[rank] = end
