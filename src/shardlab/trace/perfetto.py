"""Export a trace as Trace Event JSON, which Perfetto opens. Each rank becomes a process."""

from typing import TYPE_CHECKING, Any

from shardlab.trace.record import Call

if TYPE_CHECKING:
    from shardlab.trace.trace import Trace

Event = dict[str, Any]
_SPANS, _WAITS, _FIRST_LANE = 0, 1, 2  # a rank's tracks


def rank_events(trace: "Trace", rank: int, last: float) -> list[Event]:
    """Return one rank's events. Calls that never finished end at the time `last`."""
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
