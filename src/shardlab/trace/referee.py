"""The referee: it receives the ranks' events, and detects mistakes and hangs.

Its memory is bounded however long the run is. It keeps the calls in flight, some recent calls, and
the first `MAX_RECORDS` records for the trace.
"""

import time
from collections import Counter
from typing import Any

from shardlab.trace import diagnosis
from shardlab.trace.matching import LEAVES_WORLD, Matching, Wait
from shardlab.trace.memory import MAX_SAMPLES
from shardlab.trace.nccl import Replay
from shardlab.trace.record import Call, Line, Span
from shardlab.trace.stopwatch import Stopwatch
from shardlab.trace.trace import Trace
from shardlab.trace.warning_log import WarningLog

MAX_RECORDS = 100_000  # calls and spans in a trace, of all ranks together: about 60 MB
RECENT = 1_000  # calls of each rank that later events can still refer to
STOPPED = "The referee stopped"
# NCCL buffers small messages, so a cycle of waits there is a hang only once it has lasted.
NCCL_HANG_SECONDS = 0.5
MATCHED_HANG_SECONDS = 10.0  # for matched calls, which might only be slow
# Faults that may do no harm, and so do not end a run that is not `strict`.
HARMLESS = ("dropped", "unfinished", "waited twice", "permuted")


class Referee:
    def __init__(self, ranks: int, is_checking: bool, strict: bool = True) -> None:
        """Without `is_checking`, the referee only records the trace."""
        self.ranks, self.is_checking, self.strict = ranks, is_checking, strict
        self.stopped = ""  # why, if it can no longer follow the run
        self.trace_is_cut = False
        self.matching = Matching(ranks)
        self.stopwatch = Stopwatch(ranks)
        self.faults: dict[int, tuple[str, str]] = {}  # each rank's first: its name and its text
        self.warning_log = WarningLog(ranks)
        self._replay = Replay(ranks)
        self._recent: list[dict[int, Call]] = [{} for _ in range(ranks)]  # by index
        self._counts: Counter[int] = Counter()
        self._waits: list[dict[int, Wait]] = [{} for _ in range(ranks)]  # that have not ended
        self._calls: list[list[Call]] = [[] for _ in range(ranks)]
        self._spans: list[list[Span]] = [[] for _ in range(ranks)]
        self._memory: list[list[tuple[float, int]]] = [[] for _ in range(ranks)]
        self._peaks = [0] * ranks
        self._groups: dict[tuple[int, ...], tuple[int, ...]] = {}  # one copy of each, for all calls
        self._joined: set[int] = set()
        self._records = 0
        self._origin: float | None = None

    def handle(self, rank: int, event: list[Any]) -> None:
        if self.stopped and event[0] != "memory":
            return
        recent, waits, steps = self._recent[rank], self._waits[rank], self.matching.steps[rank]
        match event:
            case ["call", fields, line, start]:
                self._call(rank, fields, Line.innermost(line), self._since_start(start))
            case ["wait", number, indices, line, thread, start]:
                self._wait(rank, number, indices, line, thread)
                if start is not None:
                    self._reach(waits[number], start)
            case ["done", number, end, finished]:
                self._done(rank, waits.pop(number), end, finished)
            # On NCCL, GPU timestamps arrive later than the host's events, and NCCL may block the
            # host itself ("held") until the other ranks connect ("freed").
            case ["began", index, start] if index in recent:
                recent[index].start = self._since_start(start)
            case ["reached", number, start]:
                self._reach(waits[number], start)
                waits[number].observed_at = time.monotonic()
            case ["side stream", number]:
                waits[number].on_side_stream = True
            case ["stalled", indices, start, end]:  # the default stream waited for a side stream
                calls = [recent[index] for index in indices if index in recent]
                times = self._since_start(start), self._since_start(end)
                self.stopwatch.add(rank, Wait(calls, Line("", ""), "", *times))
            case ["held", number, indices]:
                self._wait(rank, number, indices, None, "")
                waits[number].observed_at = time.monotonic()
            case ["freed", number]:
                waits.pop(number).was_released = True
            case ["begin", start]:
                self.stopwatch.begin(rank, self._since_start(start))
            case ["end", end]:
                self.stopwatch.end(rank, self._since_start(end))
            case ["span", name, start, end, *memory] if self._has_room():
                times = self._since_start(start), self._since_start(end)
                self._spans[rank].append(Span(name[:200], *times, *memory))
            case ["memory", peak, samples]:
                self._peaks[rank] = int(peak)
                self._memory[rank] = [(self._since_start(t), n) for t, n in samples[:MAX_SAMPLES]]
            case ["fault", name, index, line] if index in recent:
                self._fault(name, recent[index], Line.innermost(line))
            case ["unreduced", how, line, parameters]:
                self.warning_log.unreduced(rank, how, Line.innermost(line), parameters)
            case ["weights", model, step, sums, line]:
                self.warning_log.weights(rank, model, step, sums, Line.innermost(line))
            case ["replicas", group, step, samples, line]:
                self.warning_log.replicas(rank, group, step, samples, Line.innermost(line))
            case ["stale optimizer", how, line, parameters]:
                self.warning_log.stale_optimizer(rank, how, Line.innermost(line), parameters)
            case ["state not loaded", line, key]:
                self.warning_log.state_not_loaded(rank, Line.innermost(line), key)
            case ["indexed", index] if index in recent:
                self._replay.indexed(recent[index])
            case ["left"]:
                steps.append(LEAVES_WORLD)
            case ["return"]:
                steps.append(None)
            case ["unseen", what]:
                self.is_checking = False
                self.stopped = f"{STOPPED} when rank {rank} {what}, and saw nothing after that."

    def _call(self, rank: int, fields: dict[str, Any], line: Line, start: float) -> None:
        members = tuple(fields["members"])
        fields["members"] = self._groups.setdefault(members, members)
        call = Call(rank, self._counts[rank], line=line, start=start, **fields)
        self._counts[rank] += 1
        recent = self._recent[rank]
        recent[call.index] = call
        if len(recent) > 3 * RECENT:
            calls = list(recent.values())
            unfinished = [old for old in calls[:-RECENT] if old.end is None]
            for old in {*calls[:-RECENT]} - {*unfinished[-RECENT:]}:
                del recent[old.index]
        if not call.makes_a_group and self._has_room():
            self._calls[rank].append(call)
        if not call.is_message:
            self.warning_log.on_collective(call)
        self.matching.add(call, immediately=bool(call.thread))
        self._replay.add(call)

    def _wait(self, rank: int, number: int, indices: list[int], line: Any, thread: str) -> None:
        """Without a `line`, the wait is where its call was made."""
        recent = self._recent[rank]
        calls = [recent[index] for index in indices if index in recent]
        place = calls[0].line if line is None and calls else Line.innermost(line or ())
        wait = Wait(calls, place, thread)
        self._waits[rank][number] = wait
        if not thread:
            self.matching.steps[rank].append(wait)

    def _reach(self, wait: Wait, start: float) -> None:
        wait.start = self._since_start(start)
        for call in wait.calls:
            call.waited = wait.start

    def _done(self, rank: int, wait: Wait, end: float, finished: list[float | None]) -> None:
        wait.end, wait.was_released = self._since_start(end), wait.observed_at is not None
        for call, moment in zip(wait.calls, finished):
            call.end, call.finished = wait.end, moment and self._since_start(moment)
        if rank not in self._joined and wait.calls and wait.calls[0].kind == "init_process_group":
            self.stopwatch.begin(rank, wait.end)
        else:
            self.stopwatch.add(rank, wait)
        self._joined.add(rank)

    def _fault(self, name: str, call: Call, line: Line) -> None:
        if name == "detached" or (name in HARMLESS and not self.strict):
            self.warning_log.fault(name, call, line)
        elif call.rank not in self.faults:
            self.faults[call.rank] = name, diagnosis.fault(name, call, line, self.ranks)

    def _has_room(self) -> bool:
        self._records += 1
        self.trace_is_cut = self._records > MAX_RECORDS
        return not self.trace_is_cut

    def _since_start(self, time: float) -> float:
        self._origin = time if self._origin is None else self._origin
        return time - self._origin

    def advance(self) -> None:
        """Match the calls that have arrived."""
        matching = self.matching
        matching.advance()
        for calls in matching.matched:
            self.warning_log.on_match(calls)
            first = calls[0]
            for call in calls:
                call.matched_calls = calls
            if first.is_message:
                first.partner, calls[1].partner = calls[1], first
        matching.matched.clear()
        self._replay.keep_up()

    def mistake(self) -> str | None:
        """Describe a wrong call, if there is one. It may be the cause of a later crash or hang."""
        self.advance()
        if not self.is_checking:
            return None
        if self.faults:
            return self.faults[min(self.faults)][1]
        pair = self.matching.disagreement
        return pair and diagnosis.disagreement(*pair, self.ranks, self.matching.mismatched_calls())

    def hang(self) -> str | None:
        """Describe why some rank can never continue, if that is the case."""
        return self.abandoned_call() or self.deadlock()

    def abandoned_call(self) -> str | None:
        """Describe a call that needs a rank that has already finished, if there is one."""
        matching = self.matching
        if not self.is_checking or not (matching.returned or matching.left):
            return None
        abandoned = [call for call in matching.unmatched() if matching.finished_without(call)]
        if not self.strict:  # a call that nobody waits for blocks nobody
            awaited = {c for waits in self._waits for wait in waits.values() for c in wait.calls}
            abandoned = [call for call in abandoned if call in awaited]
        if not abandoned:
            return None
        call, *others = sorted(abandoned, key=lambda call: (call.rank, call.index))
        gone = matching.finished_without(call)
        ended = "returned" if self.strict else "exited"
        ended = ended if gone[0] in matching.returned else "called destroy_process_group"
        alike = [c for c in others if (c.kind, c.line) == (call.kind, call.line)]
        return diagnosis.abandoned(call, gone, set(self._groups), self.ranks, ended, alike)

    def deadlock(self) -> str | None:
        """Describe ranks that wait for each other, if any. Another thread may still free them."""
        if not self.is_checking:
            return None
        matching, stuck = self.matching, self.matching.stuck()
        if not stuck:
            return self.unsafe_order() if self._gpus_have_stopped() else None
        for call in diagnosis.wait_cycle(matching, stuck):
            if call.on_nccl and not _has_lasted(matching.wait_of(call.rank), NCCL_HANG_SECONDS):
                return None
        return diagnosis.deadlock(matching, set(self._groups))

    def unsafe_order(self) -> str | None:
        """Describe unfinished calls that block each other under NCCL's rules, if there are any."""
        return self._replay.hang_now() if self.is_checking else None

    def _gpus_have_stopped(self) -> bool:
        """Return whether two or more GPUs are stuck in calls that are already matched."""
        oldest = [next(iter(waits.values())) for waits in self._waits if waits]
        reached = [wait for wait in oldest if wait.start is not None]
        stopped = [wait for wait in reached if _has_lasted(wait, MATCHED_HANG_SECONDS)]
        return len(stopped) > 1 and not any(map(self.matching.waits_for, range(self.ranks)))

    def blocked_threads(self, rank: int) -> set[str]:
        """Return the names of a rank's other threads that wait for a stuck rank."""
        stuck = self.matching.stuck().keys()
        return {
            wait.thread
            for wait in self._waits[rank].values()
            if any(stuck & set(self.matching.missing_ranks(call)) for call in wait.calls)
        }

    def unmatched_calls(self) -> dict[Call, list[int]]:
        """Return the unmatched calls, each with the ranks that have not made it yet."""
        self.advance()
        calls = sorted(self.matching.unmatched(), key=lambda call: (call.rank, call.index))
        return {call: missing for call in calls if (missing := self.matching.missing_ranks(call))}

    def trace(self) -> Trace:
        self.advance()
        return Trace(self._calls, self._spans, self._memory, self._peaks)

    def warnings(self) -> list[str]:
        """For a finished run, return likely bugs and the NCCL rules that it broke."""
        if self.stopped:
            return [self.stopped]
        if not self.is_checking:
            return []
        self.advance()
        return [*self.warning_log.found.values(), *self._replay.warnings()]


def _has_lasted(wait: Wait | None, seconds: float) -> bool:
    since = wait.observed_at if wait else None
    return since is not None and time.monotonic() - since > seconds
