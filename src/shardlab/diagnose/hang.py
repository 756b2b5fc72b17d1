"""Which ranks caused a hang, and which only waited for them.

A rank is a culprit only if its dump proves it. Otherwise it is at most a suspect.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardlab.diagnose.dumps import Dump
from shardlab.diagnose.waits import NEEDS_ALL, Waits
from shardlab.trace import diagnosis
from shardlab.trace.diagnosis import name_ranks
from shardlab.trace.matching import difference
from shardlab.trace.record import Call

_SHOWN = 4  # collectives or messages, for each finding


class Edge(NamedTuple):
    """An arrow of the wait-for graph."""

    call: Call  # of the rank that waits
    target: int
    distance: int  # in arrows, to a culprit or a suspect


@dataclass
class Hang:
    ranks: int
    dumps: int
    on_gloo: bool
    culprits: dict[int, str] = field(default_factory=dict)  # each with a word for its cause
    suspects: set[int] = field(default_factory=set)
    findings: list[str] = field(default_factory=list)
    edges: dict[int, Edge] = field(default_factory=dict)  # by the rank that waits

    @property
    def waiting(self) -> list[int]:
        return sorted(self.edges.keys() - self.culprits.keys() - self.suspects)

    def as_json(self) -> dict[str, Any]:
        return {
            "culprits": sorted(self.culprits),
            "causes": {str(rank): cause for rank, cause in sorted(self.culprits.items())},
            "suspects": sorted(self.suspects),
            "waiting": self.waiting,
            "waits_for": {str(rank): edge.target for rank, edge in sorted(self.edges.items())},
        }

    def layers(self) -> list[list[int]]:
        """Group the waiting ranks by their distance from the cause, the nearest first."""
        layers = defaultdict(list)
        for rank in self.waiting:
            layers[self.edges[rank].distance].append(rank)
        return [layers[distance] for distance in sorted(layers)]

    def __str__(self) -> str:
        lines = [f"The flight recorder's dumps of {self.dumps:,} of {self.ranks:,} ranks."]
        if self.culprits:
            lines.append(f"{name_ranks(self.culprits).capitalize()} caused the hang.")
        if self.suspects:
            doubt = "Also suspect" if self.culprits else "The dumps cannot name the cause. Suspects"
            lines.append(f"{doubt}: {name_ranks(self.suspects)}.")
        if not self.findings:
            lines.append("No rank is in an unfinished call, so these dumps show no hang.")
            lines += ["But gloo does not record sends, receives or new groups."] * self.on_gloo
        graph = []
        for ranks in reversed(self.layers()):
            edges = [self.edges[rank] for rank in ranks]
            kinds = ", ".join(sorted({edge.call.kind for edge in edges}))
            graph.append(
                f"  {name_ranks(ranks)} → {name_ranks(e.target for e in edges)} (in {kinds})"
            )
        if graph:
            graph.insert(0, "These ranks only wait (→ means waits for):")
        return "\n\n".join(filter(None, ["\n".join(lines), *self.findings, "\n".join(graph)]))


def explain(dumps: Mapping[int, Dump], members: Mapping[str, tuple[int, ...]]) -> Hang:
    """Diagnose the dumps of a job that had stopped. `members` has the ranks of their groups."""
    return _Search(Waits(dumps, members)).run()


class _Search:
    """Looks for each kind of cause in turn, starting with those that a dump can prove."""

    def __init__(self, waits: Waits) -> None:
        on_gloo = any(dump.on_gloo for dump in waits.dumps.values())
        self.waits, self.hang = waits, Hang(waits.ranks, len(waits.dumps), on_gloo)
        # One call represents all the ranks' calls of a collective.
        messages = [call for calls in waits.calls.values() for call in calls if call.is_message]
        self.distinct = [calls[0] for calls in waits.collectives.values()] + messages
        # The calls that each rank has not made.
        self.awaited: dict[int, list[Call]] = defaultdict(list)
        for call in self.distinct:
            for rank in waits.missing_ranks(call):
                self.awaited[rank].append(call)

    def run(self) -> Hang:
        self._failed_gpus()
        self._disagreements()
        self._idle_ranks()
        self._ranks_without_dumps()
        self._ranks_behind_their_peers(self._follow_waits())
        while unexplained := self._follow_waits():
            self._undecided(unexplained)
        self.hang.suspects -= self.hang.culprits.keys()
        return self.hang

    def _report(self, ranks: Iterable[int], cause: str, text: str, is_proved: bool = True) -> None:
        if is_proved:
            self.hang.culprits = dict.fromkeys(ranks, cause) | self.hang.culprits
        else:
            self.hang.suspects.update(ranks)
        self.hang.findings.append(text)

    def _same_call(self, call: Call) -> list[Call]:
        return [call] if call.is_message else self.waits.collectives[self.waits.key(call)]

    def _calls_that_need(self, ranks: set[int]) -> str:
        """Describe the oldest calls that wait for these ranks, with their lines."""
        waits = self.waits
        oldest: dict[Call, None] = {}
        for rank in sorted(ranks)[:1000]:
            if calls := self.awaited.get(rank):
                first = min(calls, key=lambda call: (not waits.is_first(call), call.is_message))
                oldest[first] = None
        unmatched: dict[Call, list[int]] = {}
        for call in list(oldest)[:_SHOWN]:
            missing = [rank for rank in waits.missing_ranks(call) if rank in ranks]
            unmatched |= dict.fromkeys(self._same_call(call), missing)
        has_lines = any(call.line.place for call in unmatched)
        return diagnosis.describe_unmatched(unmatched, waits.ranks, has_lines)

    def _failed_gpus(self) -> None:
        """Find ranks whose dump has an unfinished collective that their GPU must have finished."""
        waits = self.waits
        failed: dict[int, Call] = {}
        finished: dict[str, set[int]] = defaultdict(set)
        for dump in waits.dumps.values():
            for group, number in dump.finished.items():
                finished[group].add(number)
        # In a group with messages, a rank's count may be of those.
        with_messages = {call.group for call in self.distinct if call.is_message}
        for rank, calls in waits.calls.items():
            dump = waits.dumps[rank]
            first: dict[str, Call] = {}  # by group
            for call in calls if not dump.on_gloo else ():
                if call.group in with_messages or first.setdefault(call.group, call) is call:
                    continue
                number, issued = waits.numbers[call], dump.issued[call.group]
                if call.kind in NEEDS_ALL and any(
                    number <= n <= issued for n in finished[call.group]
                ):
                    failed.setdefault(rank, first[call.group])
        if failed:
            call = failed[min(failed)]
            text = (
                f"On {name_ranks(failed)}, the GPU stopped reporting its progress, as it does "
                f"after a CUDA error.\nRank {call.rank}'s dump has an unfinished "
                f"{diagnosis.describe(call, waits.ranks)}, but its peers finished later "
                "collectives with it.\nLook for the first error in the logs of those ranks."
            )
            self._report(failed, "gpu", text)

    def _disagreements(self) -> None:
        """Find the first collective of each group in which the ranks make different calls."""
        waits, groups, shown = self.waits, set(), 0
        for (group, _), calls in sorted(waits.collectives.items()):
            others = [call for call in calls if difference(call, calls[0])]
            if not others or group in groups:
                continue
            groups.add(group)
            alike = defaultdict(list)
            for call in calls:
                alike[call.kind, call.numel, call.dtype].append(call)
            usual = max(alike.values(), key=len)
            has_majority = 2 * len(usual) > len(calls[0].members)
            odd = [call for each in alike.values() if each is not usual for call in each]
            ranks = [call.rank for call in (odd if has_majority else calls)]
            if set(ranks) <= self.hang.culprits.keys():
                continue
            text = diagnosis.disagreement(usual[0], odd[0], waits.ranks, usual[:8] + odd[:8])
            self._report(ranks, "different", text, has_majority)
            if (shown := shown + 1) > _SHOWN:
                self.hang.findings.pop()

    def _idle_ranks(self) -> None:
        """Find ranks that wait for nobody, and have not made a call that others wait in."""
        waits = self.waits
        idle = {rank for rank in self.awaited if rank in waits.dumps and rank not in waits.calls}
        # Small messages are buffered, so a rank may finish a call before its peer begins it.
        proved = {
            rank
            for rank in idle
            if any(call.kind in NEEDS_ALL or waits.is_first(call) for call in self.awaited[rank])
        }
        others_are_silent = waits.ranks - len(waits.calls) > 1
        if hidden := {r for r in proved if others_are_silent and waits.dumps[r].may_hide_messages}:
            text = (
                f"On {name_ranks(hidden)}, no collective is unfinished. But gloo does not record "
                "sends and receives, so such a rank may be waiting in one."
            )
            self._report(hidden, "", text + self._calls_that_need(hidden), is_proved=False)
        if together := self._mostly_idle_groups(proved - hidden):
            text = (
                f"On {name_ranks(together - waits.calls.keys())}, no NCCL call is unfinished. They "
                "are most of a group, so they may be waiting in a call that is not recorded, such "
                "as a gloo barrier. Any rank of the group may have skipped that call."
            )
            self._report(together, "", text + self._calls_that_need(together), is_proved=False)
        for ranks, is_proved in (proved - hidden - together, True), (idle - proved, False):
            if ranks:
                text = (
                    f"On {name_ranks(ranks)}, no call is unfinished: the rank is stuck in its own "
                    f"code, or it skipped a call, or it has exited.{self._calls_that_need(ranks)}"
                )
                self._report(ranks, "stalled", text, is_proved)

    def _mostly_idle_groups(self, ranks: set[int]) -> set[int]:
        """Return the members of those groups of `ranks` in which most ranks have no NCCL call.

        An NCCL job often has gloo groups with the same members, and its dumps omit their calls.
        """
        waits = self.waits
        idle = set() if self.hang.on_gloo else waits.dumps.keys() - waits.calls.keys()
        return {
            member
            for members in waits.members.values()
            if len(idle.intersection(members)) > max(1, len(members) / 2)
            and not ranks.isdisjoint(members)
            for member in members
        }

    def _ranks_without_dumps(self) -> None:
        """A rank may have died. But it may only be waiting too, with its dump lost."""
        waits, hang = self.waits, self.hang
        absent = {rank for rank in range(waits.ranks) if rank not in waits.dumps}
        if not waits.calls and absent and not hang.findings:
            text = (
                f"No rank is in an unfinished call, but there is no dump of {name_ranks(absent)}."
            )
            self._report(absent, "", text, is_proved=False)
        if not (needed := absent & self.awaited.keys()):
            return
        # It could be waiting for any rank whose state is unknown, or that has stopped.
        others = (waits.dumps.keys() - waits.calls.keys()) | (absent - needed)
        is_only_cause = len(needed) == 1 and not (others or hang.culprits or hang.suspects)
        text = f"There is no dump of {name_ranks(needed)}. "
        text += (
            "Its process or its node has died, or is frozen."
            if is_only_cause
            else "It may have died, or only waited."
        )
        if not (is_only_cause or hang.culprits):
            hang.suspects |= others
        self._report(needed, "dead", text + self._calls_that_need(needed), is_only_cause)

    def _ranks_behind_their_peers(self, unexplained: set[int]) -> None:
        """Find ranks whose unfinished messages cannot be what stopped them.

        A peer in the same position has the same unfinished messages, and its host went further.
        """
        waits = self.waits

        def messages(rank: int) -> set[tuple[str, int, int]]:
            calls = waits.calls[rank]
            return {(c.kind, waits.numbers[c], c.numel) for c in calls if c.is_message}

        behind = {
            rank
            for rank in unexplained
            if all(call.is_message for call in waits.calls[rank])
            for call in self.awaited.get(rank, ())
            if not call.is_message and messages(rank) <= messages(call.rank)
        }
        if behind:
            text = (
                f"On {name_ranks(behind)}, only sends or receives are unfinished. Peers with the "
                "same ones went on, so the rank is stuck in its own code."
                + self._calls_that_need(behind)
            )
            self._report(behind, "stalled", text)

    def _follow_waits(self) -> set[int]:
        """Give each rank its shortest path to a cause, and return the ranks that have none."""
        waits, hang = self.waits, self.hang
        causes = [*sorted(hang.culprits), *sorted(hang.suspects - hang.culprits.keys())]
        distance, queue, followed = dict.fromkeys(causes, 0), deque(causes), set()
        hang.edges = {}
        while queue:
            target = queue.popleft()
            # A call waits for a rank that has not made it, and for one that is stuck before it.
            for call in (*self.awaited.get(target, ()), *self._calls_queued_with(target)):
                if call in followed:
                    continue
                followed.add(call)
                for each in self._same_call(call):
                    if each.rank not in distance:
                        distance[each.rank] = distance[target] + 1
                        hang.edges[each.rank] = Edge(each, target, distance[each.rank])
                        queue.append(each.rank)
        return waits.calls.keys() - distance.keys()

    def _calls_queued_with(self, rank: int) -> Iterable[Call]:
        for call in self.waits.calls.get(rank, ()):
            if call.is_message:
                yield from filter(None, [self.waits.partners.get(call)])
            else:
                yield self._same_call(call)[0]

    def _undecided(self, ranks: set[int]) -> None:
        """Follow the oldest calls to a cycle, or to a call that all its ranks have reached."""
        waits = self.waits

        def matched(call: Call) -> list[Call]:
            return [*self._same_call(call), *filter(None, [waits.partners.get(call)])]

        def late_ranks(call: Call) -> list[int]:
            queued = [each.rank for each in matched(call) if not waits.is_first(each)]
            return waits.missing_ranks(call) or queued

        cycle = diagnosis.follow_waits(min(ranks), waits.calls, late_ranks)
        if not late_ranks(cycle[-1]):
            return self._all_arrived(matched(cycle[-1]))
        rows = [(call.rank, call.line) for call in cycle]
        text = diagnosis.describe_cycle(cycle, rows, waits.ranks, set())
        # The cycle through any other rank of those collectives is as likely to hold the mistake.
        involved = {each.rank for call in cycle for each in self._same_call(call)}
        self._report(
            involved | {r for call in cycle for r in waits.missing_ranks(call)}, "", text, False
        )

    def _all_arrived(self, calls: list[Call]) -> None:
        waits, (call, *others) = self.waits, calls
        if call.is_message and others and difference(call, others[0]):
            text = diagnosis.disagreement(call, others[0], waits.ranks)
        else:
            what = diagnosis.describe(call, waits.ranks)
            rows = diagnosis.table((c.rank, c.line) for c in calls) + "\n"
            text = (
                f"On {name_ranks(c.rank for c in calls)}, the {what} does not finish, although no "
                f"rank is known to be missing from it.\n{rows if call.line.place else ''}"
            )
            if waits.dumps[call.rank].on_gloo:
                text += "gloo's dumps do not list a group's ranks, so one may be missing unnoticed."
                self.hang.suspects |= set(range(waits.ranks)) - waits.calls.keys()
            else:
                text += "Look for a GPU or a link that failed, or for split sizes that differ."
        ranks = {c.rank for c in calls} | set(() if call.is_message else call.members)
        self._report(ranks, "", text, is_proved=False)
