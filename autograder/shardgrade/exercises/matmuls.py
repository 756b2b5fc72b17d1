"""Recording an answer's matmuls in its trace, whichever torch functions it uses."""

from typing import Any

from torch.utils.flop_counter import flop_registry

from shardgrade.exercises.common import mark
from shardlab.torch_private import DispatchMode
from shardlab.trace import Call, Trace


class MarkMatmuls(DispatchMode):
    """Records a span for each matmul, with its number of multiplications in the name."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if count := flop_registry.get(func.overloadpacket):
            mark(f"matmul {count(*args, out_val=result) // 2}")
        return result


def matmuls_of(trace: Trace, rank: int) -> list[tuple[float, int]]:
    """Return the start time and the number of multiplications of each of a rank's matmuls."""
    marks = [each for each in trace.spans[rank] if each.name.startswith("matmul ")]
    return [(each.start, int(each.name.split()[1])) for each in marks]


def longest_chain(trace: Trace) -> int:
    """Return the multiplications on the critical path, if messages took no time.

    A wait lasts until every rank in its call has posted the call. Only the order of each rank's
    events matters, and not their times.
    """
    orders = []
    for rank, calls in enumerate(trace.calls):
        events: list[tuple[float, str, Any]] = [(t, "work", n) for t, n in matmuls_of(trace, rank)]
        events += [(call.start, "post", call) for call in calls]
        events += [(call.waited, "wait", call) for call in calls if call.waited is not None]
        orders.append(sorted(events, key=lambda event: event[:2]))
    posted: dict[Call | None, int] = {}  # the work that lies behind each call
    longest = 0
    for _ in range(1 + sum(map(len, trace.calls))):  # each pass follows the chain one call further
        before = dict(posted)
        for events in orders:
            done = 0
            for _, kind, what in events:
                if kind == "work":
                    done += what
                elif kind == "post":
                    posted[what] = done
                else:
                    peers = what.matched_calls or [what.partner]
                    done = max(done, *(posted.get(c, 0) for c in peers))
            longest = max(longest, done)
        if posted == before:
            break
    return longest
