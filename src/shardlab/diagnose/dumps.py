"""One rank's flight-recorder dump, reduced to the calls that it had not finished.

What torch writes is easy to misread:

- On NCCL, `retired` can also be true for a call that timed out. On gloo, `state` is always
  "scheduled", a call that failed is `retired`, and sends and receives are not recorded.
- The sends and receives of a batch stay "scheduled". Only the "coalesced" entry after them changes.
  That entry is not marked `is_p2p`, and has the number of the group's previous collective.
- A dump may hold only the unfinished entries, and its ring buffer may have dropped old ones.
- The peers in "nccl:send 0->3" are ranks within the group.
- `pg_status` is keyed by a number that differs between ranks. Groups of a split share one name.
"""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from shardlab.diagnose.frames import printable, source_of
from shardlab.trace.record import Line

MAX_RANKS = 2**20
KEPT = 8  # calls of each group, which bounds the memory however far a host has run ahead
DEFAULT_GROUP = "0"

Record = dict[str, Any]

_MESSAGE = re.compile(r"(send|recv) \d+(?:->|<-)(\d{1,6})")
_KINDS = (  # a name that contains another comes before it
    *("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"),
    *("broadcast", "reduce", "gather", "scatter"),
)
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}


class Entry(NamedTuple):
    """One call of a rank."""

    record: int  # its position among all the rank's calls
    group: str
    number: int  # among the group's collectives, or among the rank's messages in the group
    kind: str
    peer: int | None  # a global rank
    numel: int  # 0 where the ranks may differ
    dtype: str
    line: Line
    origin: str
    is_finished: bool
    created: float  # seconds, by the rank's own clock
    timeout: float

    @property
    def is_message(self) -> bool:
        return self.kind in ("send", "recv")


@dataclass
class Dump:
    rank: int
    on_gloo: bool = False
    # Each group's first unfinished calls. If it has none, its last finished calls.
    entries: list[Entry] = field(default_factory=list)
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)  # where the dump says
    # By group, the number of the last collective that the rank issued, and that it finished.
    issued: dict[str, int] = field(default_factory=dict)
    finished: dict[str, int] = field(default_factory=dict)
    recorded_all: bool = True  # the ring buffer has not dropped an entry
    may_hide_messages: bool = False  # there are signs of sends and receives that were not recorded


@lru_cache(maxsize=256)
def _parse_members(text: str) -> tuple[int, ...]:
    members = tuple(map(int, json.loads(text)))
    if members and not 0 <= min(members) <= max(members) < MAX_RANKS:
        raise ValueError(f"a group has a rank outside 0 to {MAX_RANKS - 1:,}")
    return members


def _statuses(data: Record, by_name: dict[str, list[Record]]) -> dict[str, Record]:
    """Return `pg_status` by each group's name, for the groups whose `pg_id` can be told."""
    statuses = {int(key): status for key, status in data.get("pg_status", {}).items()}
    ids = {name: entries[0].get("pg_id") for name, entries in by_name.items()}
    names = list(data.get("pg_config", {}))
    # Names and ids both count up as groups are created, so equally long lists correspond.
    if len(names) == len(statuses) and all(name.isdecimal() for name in names):
        in_order = dict(zip(sorted(names, key=int), sorted(statuses)))
        if ids.items() <= in_order.items():
            ids = dict(in_order)
    return {name: statuses[key] for name, key in ids.items() if key in statuses}


def summarize(data: Record, rank: int) -> Dump:
    """Reduce a parsed dump. One that is malformed raises a built-in exception."""
    records: list[Record] = data.get("entries") or []
    by_name: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        by_name[record["process_group"][0]].append(record)
    dump = Dump(rank, on_gloo=bool(records) and records[-1]["profiling_name"].startswith("gloo"))
    dump.recorded_all = not records or records[0]["record_id"] == 0
    statuses, configs = _statuses(data, by_name), data.get("pg_config", {})
    for name in dict.fromkeys([*by_name, *configs]):
        ranks = configs.get(name, {}).get("ranks", "[]")
        members = _parse_members(ranks if isinstance(ranks, str) else json.dumps(ranks))
        group = printable(name)
        if members:
            group += f" of {len(members)} from {members[0]}"
            dump.members[group] = members
        if members or name in by_name:
            _add_group(dump, group, by_name.get(name, []), statuses.get(name))
    dump.entries.sort(key=lambda entry: entry.record)
    if dump.on_gloo:  # a group with no collective is for messages, and they count in the status
        ids = sorted(map(int, data.get("pg_status", {})))
        dump.may_hide_messages = ids != list(range(len(ids))) or any(
            int(statuses[name]["last_enqueued_collective"]) > own[-1]["collective_seq_id"]
            for name, own in by_name.items()
            if name in statuses
        )
    return dump


def _add_group(dump: Dump, group: str, records: list[Record], status: Record | None) -> None:
    messages = [record for record in records if record.get("is_p2p")]
    after_a_message = {record["record_id"] + 1 for record in messages}
    collectives = [
        record
        for record in records
        if not record.get("is_p2p")
        and not (record["record_id"] in after_a_message and _is_end_of_batch(record))
    ]
    last_finished = next((r for r in reversed(collectives) if _is_finished(r, dump)), None)
    finished = int(last_finished["collective_seq_id"]) if last_finished else 0
    if collectives:
        dump.issued[group] = int(collectives[-1]["collective_seq_id"])
        finished = max(finished, int(collectives[0]["collective_seq_id"]) - 1)
    elif status and not messages:  # The status has one count for messages and collectives.
        dump.issued[group] = int(status["last_enqueued_collective"])
        finished = int(status["last_completed_collective"])
    dump.finished[group] = finished

    by_number: dict[int, Record] = {}  # the calls of a coalesced collective share a number
    for record in collectives:
        if record["collective_seq_id"] > finished - KEPT and len(by_number) < 2 * KEPT:
            by_number.setdefault(record["collective_seq_id"], record)
    numbers = list(by_number) if dump.on_gloo else [n for n in by_number if n > finished][:KEPT]
    for number in numbers or list(by_number)[-1:]:
        dump.entries.append(_entry(dump, group, by_number[number], number, number <= finished))

    first_by_peer: dict[str, Record] = {}
    for record in _unfinished_messages(messages, records, status):
        first_by_peer.setdefault(record["profiling_name"], record)
    for record in list(first_by_peer.values())[: 4 * KEPT]:
        dump.entries.append(_entry(dump, group, record, int(record["p2p_seq_id"]), False))


def _is_end_of_batch(record: Record) -> bool:
    return record["profiling_name"].endswith(":coalesced")


def _is_finished(record: Record, dump: Dump) -> bool:
    return record["retired"] if dump.on_gloo else record["state"] == "completed"


def _unfinished_messages(
    messages: list[Record], records: list[Record], status: Record | None
) -> list[Record]:
    """Return a group's unfinished sends and receives. `records` has all the group's entries."""
    if not messages:
        return []
    ends = {r["record_id"] - 1: r for r in records if _is_end_of_batch(r)}
    batches: dict[int, list[Record]] = defaultdict(list)  # an unbatched call is a batch of one
    for record in messages:
        if record["state"] != "completed" and not _is_end_of_batch(record):
            batches[record["p2p_seq_id"]].append(record)
    # A dump of only the unfinished entries drops the end of a finished batch, but not its calls.
    is_filtered = all(record["state"] != "completed" for record in records)
    last_finished = int(status["last_completed_collective"]) if status else -1
    # Unbatched calls to different peers finish in any order, so the status says little about them.
    has_batches = ends or last_finished in batches or any(len(b) > 1 for b in batches.values())
    if not (is_filtered and has_batches):
        last_finished = -1
    unfinished: list[Record] = []
    connected: set[str] = set()
    for number, batch in batches.items():
        names = {record["profiling_name"] for record in batch}
        if end := ends.get(batch[-1]["record_id"]):
            unfinished += batch * (end["state"] != "completed")
        elif is_filtered and len(batch) > 1 and names <= connected:
            pass  # its end was dropped: only a batch that connects to a new peer blocks before it
        elif number > last_finished:
            unfinished += batch
        connected |= names
    return unfinished


def _entry(dump: Dump, group: str, record: Record, number: int, is_finished: bool) -> Entry:
    name, peer = record["profiling_name"].partition(":")[2], None
    if message := _MESSAGE.fullmatch(name):
        kind, members = message[1], dump.members.get(group)
        if members or group == DEFAULT_GROUP:
            peer = members[int(message[2])] if members else int(message[2])
    else:
        letters = name.lower().replace("_", "")
        kind = next((kind for kind in _KINDS if kind.replace("_", "") in letters), printable(name))
    sizes = record["output_sizes" if kind in ("all_gather", "scatter") else "input_sizes"]
    may_differ = kind in ("all_to_all", "barrier") or (kind not in _KINDS and not message)
    numel = 0 if may_differ else sum(math.prod(map(int, shape)) for shape in sizes)
    dtype = printable([*record.get("input_dtypes", ()), *record.get("output_dtypes", ()), ""][0])
    return Entry(
        *(int(record["record_id"]), group, int(number), kind, peer, numel),
        "" if kind == "barrier" else _DTYPES.get(dtype, dtype.lower()),
        *source_of(record.get("frames", [])),
        is_finished=is_finished,
        created=record.get("time_created_ns", 0) / 1e9,
        timeout=record.get("timeout_ms", math.inf) / 1e3,
    )
