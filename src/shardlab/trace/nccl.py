"""Replay a run under NCCL's rules, which are stricter than gloo's (see docs/referee.md).

We assume only what NCCL guarantees: each rank has one queue, nothing is buffered, and a call or
batch starts only when the previous one has finished.
"""

from dataclasses import replace

from shardlab.trace.diagnosis import EVERY_GROUP, describe, positions, table, wait_cycle
from shardlab.trace.matching import Matching, Wait
from shardlab.trace.record import Call

REPLAY_AFTER = 4_000  # calls, so that a short run is replayed only once it is over
MAX_BACKLOG = 100_000  # steps that may queue up behind an unmatched call


class Replay:
    """Receives each rank's calls in order, and keeps only those that it has not replayed."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self._waiting: list[list[Call]] = [[] for _ in range(ranks)]
        self._count = 0
        self._queues = _Queues(ranks, connect=False), _Queues(ranks, connect=True)
        # The last receive, by group, sender and receiver.
        self._latest: dict[tuple[str, int, int], Call] = {}
        self._violations: dict[str, str] = {}  # a warning for each rule that one call can break
        self._on_nccl = False

    def add(self, call: Call) -> None:
        if not call.beside_nccl and call.kind != "init_process_group":
            self._waiting[call.rank].append(call)
            self._count += 1
            self._on_nccl |= call.on_nccl

    def indexed(self, call: Call) -> None:
        why = "NCCL returns one handle for a whole batch. Wait on the handles in a loop."
        self._report_violation([call], "has no handle of its own", why)

    def keep_up(self) -> None:
        if self._count >= REPLAY_AFTER:
            self._play(is_over=False)

    def _play(self, is_over: bool) -> None:
        for row in self._waiting:
            end = len(row)
            if row and row[-1].batch is not None and row[-1].waited is None and not is_over:
                end -= sum(call.batch == row[-1].batch for call in row)  # more of it may come
            calls, row[:end] = row[:end], []
            for call in calls:
                if call.kind == "recv" and call.partner:
                    self._check(call, call.partner)
            for queues in self._queues:
                queues.add(calls)
        self._count = 0
        for queues in self._queues:
            queues.play()

    def _check(self, receive: Call, send: Call) -> None:
        if receive.peer is None:
            why = "NCCL cannot receive from any source: name src."
            self._report_violation([receive], "fails", why)
        channel = receive.group, send.rank, receive.rank
        before, self._latest[channel] = self._latest.get(channel), receive
        if before and before.partner and before.partner.index > send.index:
            why = "NCCL ignores tags: messages arrive in the order sent. Receive in that order."
            self._report_violation([before, send], "gets the wrong message", why)
        if (receive.batch is None) != (send.batch is None):
            why = (
                "One end is in a batch_isend_irecv and the other is not, so they may use different "
                "communicators. Use the same form at both ends; a batch of one is fine."
            )
            self._report_violation([receive, send], "may never be matched with its send", why)

    def _report_violation(self, calls: list[Call], effect: str, why: str) -> None:
        if effect not in self._violations:
            who = f"rank {calls[0].rank}'s {describe(calls[0], self.ranks)}"
            rows = table((call.rank, call.line) for call in calls)
            self._violations[effect] = f"On NCCL, {who} {effect}.\n{rows}\n{why}"

    def hang_now(self) -> str | None:
        """Explain why a run on NCCL has stalled, if its open calls are in an unsafe order."""
        self._play(is_over=False)
        blocked = self._queues[0].blocked
        if not blocked or any(call.end is not None for call in blocked):
            return None
        return f"The GPUs are blocked in calls that cannot finish.{_explain(blocked, self.ranks)}"

    def warnings(self) -> list[str]:
        """Return one warning for each rule that the finished run broke."""
        self._play(is_over=True)
        for queues in self._queues:
            queues.finish()
        ran = "finished, but may hang" if self._on_nccl else "finished on gloo, but may hang"
        in_order, connecting = self._queues
        warnings = list(self._violations.values())
        if in_order.blocked and "fails" not in self._violations:
            warnings.append(f"This {ran} on NCCL.{_explain(in_order.blocked, self.ranks)}")
        if connecting.blocked and not warnings:  # any other fault would trip this too
            warnings.append(f"This {ran} on NCCL.{_explain(connecting.blocked, self.ranks, True)}")
        if in_order.is_abandoned:
            warnings.append(
                f"A call stayed unmatched for {MAX_BACKLOG:,} others, so from there on the order "
                "of calls was not checked against NCCL's rules."
            )
        return warnings


class _Queues:
    """With `connect`, a group's first batch waits for all of the group, as NCCL's set-up does."""

    def __init__(self, ranks: int, connect: bool) -> None:
        self.connect = connect
        self.blocked: list[Call] = []  # the first calls found that wait for each other
        self.is_abandoned = False
        self._matching: Matching | None = Matching(ranks, tags=False)
        self._connected: set[tuple[int, str]] = set()

    def add(self, calls: list[Call]) -> None:
        """Append the next calls of one rank."""
        matching = self._matching
        if matching is None:
            return
        unit: list[Call] = []
        for call, following in zip(calls, [*calls[1:], None]):
            steps = matching.steps[call.rank]
            if call.group.endswith("groups"):  # with `device_id`, the whole world takes part
                call = replace(call, members=tuple(range(len(matching.steps))))
            elif self.connect and (call.batch is not None or not call.is_message):
                self._set_up(matching, call)
            matching.add(call, immediately=bool(call.thread))
            if not call.thread:
                unit.append(call)
            if unit and (following is None or call.batch is None or following.batch != call.batch):
                steps.append(Wait(unit, unit[0].line))
                unit = []

    def _set_up(self, matching: Matching, call: Call) -> None:
        if (call.rank, call.group) not in self._connected:
            self._connected.add((call.rank, call.group))
            set_up = Call(call.rank, -1, "set-up", call.group, call.members, call.line, 0)
            matching.add(set_up, immediately=bool(call.thread))
            if not call.thread:
                matching.steps[call.rank].append(Wait([set_up], call.line))

    def finish(self) -> None:
        for steps in self._matching.steps if self._matching else ():
            steps.append(None)
        self.play()

    def play(self) -> None:
        matching = self._matching
        if matching is None:
            return
        matching.advance()
        matching.matched.clear()
        if not matching.disagreement and (stuck := matching.stuck()):  # swapped tags are reported
            self.blocked = wait_cycle(matching, stuck)
        self.is_abandoned = sum(map(len, matching.steps)) > MAX_BACKLOG and not self.blocked
        if self.blocked or self.is_abandoned or matching.disagreement:
            self._matching = None


def _explain(blocked: list[Call], world_size: int, connect: bool = False) -> str:
    kinds = {call.kind for call in blocked}
    if connect:
        why = (
            "When a batch is the first call on a group, every rank of the group must take part. "
            "Begin with a collective on the group, such as dist.barrier(group)."
        )
    elif "new_group" in kinds:
        why = EVERY_GROUP
    elif kinds <= {"send", "recv"}:
        why = (
            "NCCL runs a rank's calls one after another, isend and irecv too, and each may block "
            "until it is matched. Put calls that must progress together in one batch_isend_irecv, "
            "or order them so that the peer is in its receive when you send."
        )
    else:
        why = (
            "NCCL runs a rank's calls one after another, even asynchronous ones. All ranks must "
            "make their collectives, sends and receives in one consistent order, across all groups."
        )
    rows = table((call.rank, call.line) for call in blocked)
    where = "" if "new_group" in kinds else " " + positions(blocked, world_size)
    return f"{where}\n{rows}\n{why}"
