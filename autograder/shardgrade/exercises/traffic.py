"""Measuring communication in a trace: bytes between nodes, and overlap with compute."""

from collections.abc import Iterable

from shardlab.trace import Call, Span, Trace


def _crossing(call: Call, per_node: int) -> int:
    """Return the bytes that a call sent to other nodes. A collective is assumed to use a ring."""

    def is_away(other: int | None) -> bool:
        return other is not None and other // per_node != call.rank // per_node

    if call.is_message:
        return call.sent if is_away(call.peer) else 0
    if call.splits:
        outgoing = dict(zip(call.members, call.splits[0]))
        away = sum(count for other, count in outgoing.items() if is_away(other))
        return away and call.sent * away // (sum(outgoing.values()) - outgoing[call.rank])
    following = call.members[(call.members.index(call.rank) + 1) % len(call.members)]
    return call.sent if is_away(following) else 0


def bytes_between_nodes(trace: Trace, per_node: int) -> list[int]:
    """Return the bytes that each node of `per_node` consecutive ranks sent to other nodes."""
    by_rank = [sum(_crossing(call, per_node) for call in calls) for calls in trace.calls]
    return [sum(by_rank[first : first + per_node]) for first in range(0, len(by_rank), per_node)]


def exposed(calls: Iterable[Call], work: Iterable[Span]) -> list[Call]:
    """Return the calls for which none of `work` started between posting and waiting.

    Only the order of one rank's events matters, so the result does not depend on the machine's
    speed.
    """
    starts = [span.start for span in work]
    return [
        call
        for call in calls
        if not any(call.start <= start <= (call.waited or call.start) for start in starts)
    ]
