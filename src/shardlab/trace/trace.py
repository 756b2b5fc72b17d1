"""The trace of a run. Times are seconds from the start of the run, and ranks are global."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardlab.errors import InputError
from shardlab.trace.record import Call, Emulated, Pause, Span


def _per_rank(function: Callable[..., Any], *columns: list[Any]) -> list[Any]:
    """Apply `function` to each rank's lists, only once for ranks that share the same lists."""
    found: dict[tuple[int, ...], Any] = {}
    keys = [tuple(map(id, lists)) for lists in zip(*columns)]
    for key, lists in zip(keys, zip(*columns)):
        if key not in found:
            found[key] = function(*lists)
    return [found[key] for key in keys]


@dataclass(frozen=True, repr=False)
class Trace:
    """The calls, spans and memory of a run. Every list has one entry per rank."""

    calls: list[list[Call]]  # the sends, receives and collectives, in the order they were made
    spans: list[list[Span]]  # the intervals that `span` marked
    memory: list[list[tuple[float, int]]]  # samples of (time, tensor bytes), which keep the peaks
    peak_memory: list[int]  # the most bytes of tensor memory in use at one time
    emulated: Emulated | None = None  # None for a real run

    @property
    def roles(self) -> list[int]:
        """The ranks to display. If emulated, one rank per set of ranks that do the same work."""
        return list(self.emulated.roles if self.emulated else range(len(self.calls)))

    @property
    def bytes_sent(self) -> list[int]:
        return _per_rank(lambda calls: sum(call.sent for call in calls), self.calls)

    @property
    def messages_sent(self) -> list[int]:
        """Per rank, the number of sends plus the number of collectives in which it sent data."""
        return _per_rank(lambda own: sum(c.kind == "send" or c.sent > 0 for c in own), self.calls)

    @property
    def rounds(self) -> int:
        """The number of rounds, if a rank can send one message and receive one per round."""
        sends = [call for rank in self.roles for call in self.calls[rank] if call.kind == "send"]
        moments = [(send.start, False, send) for send in sends]
        moments += [(s.partner.end, True, s) for s in sends if s.partner and s.partner.end]
        clock: Counter[int | None] = Counter()  # by rank, the last round that it has seen end
        round_of: dict[Call, int] = {}
        for _, arrives, send in sorted(moments, key=lambda moment: moment[:2]):
            if arrives:
                clock[send.peer] = max(clock[send.peer], round_of[send])
            else:
                clock[send.rank] = round_of[send] = clock[send.rank] + 1
        received = Counter(send.peer for send in sends)
        return max([0, *round_of.values(), *received.values()])

    def within(self, name: str) -> "Trace":
        """Return the part of the trace inside the spans called `name`."""
        marked = _per_rank(lambda spans: [span for span in spans if span.name == name], self.spans)
        if not any(marked):
            raise InputError(f"No rank marked a span {name!r}: use `with span({name!r}):`.")
        return self._inside(marked)

    def between(self, start: float, end: float) -> "Trace":
        """Return the part of the trace between two times, in seconds."""

        def as_span(samples: list[tuple[float, int]]) -> list[Span]:
            before = [live for time, live in samples if time < start][-1:]
            during = [live for time, live in samples if start <= time <= end]
            return [Span("", start, end, 0, 0, max([0, *before, *during]))]

        def trimmed(spans: list[Span]) -> list[Span]:
            return [replace(s, start=start) if s.start < start < s.end else s for s in spans]

        trimmed_trace = replace(self, spans=_per_rank(trimmed, self.spans))
        return trimmed_trace._inside(_per_rank(as_span, self.memory))

    def _inside(self, marked: list[list[Span]]) -> "Trace":
        def inside(time: float, marks: list[Span]) -> bool:
            return any(span.start <= time <= span.end for span in marks)

        def starting_inside(items: list[Any], marks: list[Span]) -> list[Any]:
            return [item for item in items if inside(item.start, marks)]

        emulated = self.emulated
        if emulated:
            marks = [span for rank in emulated.roles for span in marked[rank]]
            marks = marks or max(marked, key=len)
            start, end = min(span.start for span in marks), max(span.end for span in marks)
            pauses = {
                rank: [
                    Pause(max(start, pause.start), min(end, pause.end), pause.for_host)
                    for pause in row
                    if pause.end > start and pause.start < end
                ]
                for rank, row in emulated.pauses.items()
            }
            emulated = emulated._replace(pauses=pauses, window=(start, end))
        return Trace(
            _per_rank(starting_inside, self.calls, marked),
            _per_rank(starting_inside, self.spans, marked),
            _per_rank(
                lambda row, marks: [m for m in row if inside(m[0], marks)], self.memory, marked
            ),
            [max((span.peak_memory for span in spans), default=0) for spans in marked],
            emulated,
        )

    @property
    def duration(self) -> float:
        if self.emulated:
            return self.emulated.window[1]
        ends = [c.end or c.waited or c.start for rank in self.roles for c in self.calls[rank]]
        return max([0.0, *ends, *(span.end for rank in self.roles for span in self.spans[rank])])

    def to_perfetto(self, path: str | Path) -> None:
        """Write the Trace Event JSON that ui.perfetto.dev opens."""
        end = self.duration
        events = [event for rank in self.roles for event in _perfetto_events(self, rank, end)]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def __repr__(self) -> str:
        messages, sent, peaks = self.messages_sent, self.bytes_sent, self.peak_memory
        emulated = self.emulated
        label = [f"emulated on {emulated.cluster}, one rank of each role"] if emulated else []
        rows = [f"{r:4}{messages[r]:10,} {sent[r]:13,} {peaks[r]:13,}" for r in self.roles]
        return "\n".join([*label, "rank  messages    bytes sent   peak memory", *rows])


Event = dict[str, Any]
_SPANS, _WAITS, _FIRST_LANE = 0, 1, 2  # a rank's tracks


def _perfetto_events(trace: Trace, rank: int, last: float) -> list[Event]:
    """One rank's Trace Events, as one process. Unfinished calls end at the time `last`."""
    found: list[Event] = []

    def add(phase: str, name: str, track: int, time: float, **more: Any) -> None:
        found.append({"ph": phase, "name": name, "pid": rank, "tid": track, "ts": 1e6 * time})
        found[-1].update(more)

    def add_slice(name: str, track: int, start: float, end: float, **more: Any) -> None:
        add("X", name, track, start, dur=1e6 * (end - start), **more)

    for span in trace.spans[rank]:
        add_slice(span.name, _SPANS, span.start, span.end)
    for time, live in trace.memory[rank]:
        add("C", "live tensors", _SPANS, time, args={"bytes": live})
    lanes: list[float] = []  # slices on one track must nest, and calls in flight do not
    waits: dict[float, Call] = {}  # one wait may be for several calls
    for call in trace.calls[rank]:
        lane = next((i for i, free in enumerate(lanes) if free <= call.start), len(lanes))
        lanes[lane : lane + 1] = [end := call.finished or call.end or last]
        add_slice(call.kind, _FIRST_LANE + lane, call.start, end, args=_details(call))
        if call.waited is not None and not call.thread:
            waits.setdefault(call.waited, call)
        if call.partner and call.end and call.partner.end:
            send = call if call.kind == "send" else call.partner
            phase, time = ("s", call.start) if call is send else ("f", end - 1e-6)
            flow = send.index * len(trace.calls) + send.rank
            add(phase, "message", _FIRST_LANE + lane, time, cat="p2p", id=flow, bp="e")
    for waited, call in waits.items():
        add_slice(f"wait for {call.kind}", _WAITS, waited, call.end or last, args=_details(call))
    where = f", emulated on {trace.emulated.cluster}" if trace.emulated else ""
    add("M", "process_name", _SPANS, 0, args={"name": f"rank {rank}{where}"})
    for track, name in enumerate(["spans", "waiting", *["in flight"] * len(lanes)]):
        add("M", "thread_name", track, 0, args={"name": name})
    return found


def _details(call: Call) -> dict[str, Any]:
    known = {"made by": call.origin, "module": call.fsdp_module, "thread": call.thread}
    about = {"peer": call.peer, "bytes": call.nbytes, "line": " ".join(call.line)}
    return about | {name: value for name, value in known.items() if value}
