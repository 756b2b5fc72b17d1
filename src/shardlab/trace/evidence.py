"""Export what a real cluster would leave behind, in torch's own formats."""

import pickle
from typing import Any

from shardlab.errors import InputError
from shardlab.torch_private import dump_flight_recorder
from shardlab.trace.trace import Trace

_COMPUTE_STREAM = 7  # the ID that CUDA gives torch's default stream; NCCL's streams follow it


def flight_recorder() -> dict[str, Any]:
    """Return torch's flight recorder dump: this rank's most recent collectives on gloo."""
    return pickle.loads(dump_flight_recorder())


def _event(category: str, name: str, thread: int, start: float, end: float) -> dict[str, Any]:
    times = {"ts": 1e6 * start, "dur": 1e6 * (end - start)}
    return {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": thread, **times}


def as_profile(trace: Trace, rank: int) -> dict[str, Any]:
    """Convert an emulated rank's kernels and "step" spans to torch.profiler's JSON format.

    Kernels that run without a pause between them are merged into one event.
    """
    if trace.emulated is None:
        raise InputError(
            "Only an emulated trace records kernels: for a real run, use torch.profiler."
        )
    role = next((role for role, ranks in trace.emulated.roles.items() if rank in ranks), None)
    if role is None:
        raise InputError(f"The ranks are 0 to {len(trace.calls) - 1}, so there is no rank {rank}.")
    steps = [span for span in trace.spans[role] if span.name == "step"]
    events = [
        _event("user_annotation", f"ProfilerStep#{number}", 0, step.start, step.end)
        for number, step in enumerate(steps)
    ]
    now, end = trace.emulated.window
    for start, resumed, _ in [*sorted(trace.emulated.pauses[role]), (end, end, False)]:
        if start > now:
            events.append(_event("kernel", "emulated kernels", _COMPUTE_STREAM, now, start))
        now = max(now, resumed)
    free: dict[str, float] = {}  # when each group's stream has done its last call
    for call in trace.calls[role]:
        if call.finished is not None:
            kind = "SendRecv" if call.is_message else call.kind.title().replace("_", "")
            began = max(call.start, free.setdefault(call.group, 0.0))
            stream = _COMPUTE_STREAM + 1 + list(free).index(call.group)
            free[call.group] = ended = max(began, call.finished)
            events.append(_event("kernel", f"ncclDevKernel_{kind}", stream, began, ended))
    return {"emulated on": trace.emulated.cluster, "traceEvents": events}
