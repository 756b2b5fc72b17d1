"""Warnings about code that finishes but is probably wrong. Each place is reported once."""

from shardlab.trace.diagnosis import describe, explain_origins, fault, table
from shardlab.trace.origins import ORIGINS
from shardlab.trace.record import Call, Line

MAX_COMPARISONS = 32  # weight checksums kept until the other ranks reach the same step


class WarningLog:
    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.found: dict[object, str] = {}
        self._latest: dict[tuple[int, str], Call] = {}  # the last collective, by rank and group
        # By model and step, from the first rank to report.
        self._weights: dict[tuple[str, int], tuple[int, dict[str, str]]] = {}

    def fault(self, name: str, call: Call, line: Line) -> None:
        if (name, call.line) not in self.found:
            self.found[name, call.line] = fault(name, call, line, self.ranks)

    def on_collective(self, call: Call) -> None:
        """Warn if two threads of one rank use the same group at the same time."""
        previous = self._latest.get((call.rank, call.group), call)
        self._latest[call.rank, call.group] = call
        if previous.thread == call.thread or previous.waited is None or previous.end is not None:
            return
        # A backend's own threads run the callbacks of a future, and so come after its call.
        if not any(one.thread.startswith("Dummy-") for one in (previous, call)):
            self.found.setdefault(
                ("threads", call.group),
                f"Two threads of rank {call.rank} use one group at once, which works only by luck: "
                f"its {describe(previous, self.ranks)} and its {describe(call, self.ranks)}.\n"
                + table((one.rank, one.line) for one in (previous, call))
                + explain_origins(one for one in (previous, call) if one.thread),
            )

    def on_match(self, calls: tuple[Call, ...]) -> None:
        """Warn if FSDP has matched the collectives of two different modules."""
        if not calls[0].fsdp_module or "modules" in self.found:
            return
        a, *others = sorted(calls, key=lambda call: call.rank)
        differing = (call for call in others if call.fsdp_module not in ("", a.fsdp_module))
        if b := next(differing, None):
            self.found["modules"] = (
                f"FSDP has mixed up two modules of one size: rank {a.rank}'s {a.kind} for "
                f"{a.fsdp_module} was matched with rank {b.rank}'s for {b.fsdp_module}, so each "
                "got a shard of the other.\n"
                f"{table((c.rank, c.line) for c in (a, b))}\n{ORIGINS[b.origin].fix}"
            )

    def unreduced(self, rank: int, how: str, line: Line, parameters: list[str]) -> None:
        if how == "bypassed":
            why = "DDP did not see the last backward before this step"
            fix = (
                "Call the DDP model itself, and not model.module or one of its methods, once for "
                "each backward."
            )
        else:
            why = f"this DDP model still waits for the gradient of {_name_parameters(parameters)}"
            fix = "Use every parameter in the loss, freeze it, or pass find_unused_parameters=True."
        what = f"Rank {rank}'s gradients were never reduced, so they differ between ranks: {why}."
        self.found.setdefault(line, f"{what}\n{table([(rank, line)])}\n{fix}")

    def weights(self, rank: int, model: str, step: int, sums: dict[str, str], line: Line) -> None:
        first, theirs = self._weights.setdefault((model, step), (rank, sums))
        if len(self._weights) > MAX_COMPARISONS:
            del self._weights[next(iter(self._weights))]
        if differing := [name for name in sums if sums[name] != theirs.get(name)]:
            a, b = sorted((first, rank))
            self.found.setdefault(
                line,
                f"DDP's replicas have diverged: after step {step}, ranks {a} and {b} differ in "
                f"{_name_parameters(differing)}.\n{table([(a, line), (b, line)])}\n"
                "Every rank must make the same update. Look for a last microbatch under no_sync(), "
                "a parameter added or unfrozen after wrapping, or a learning rate, a skipped "
                "step or a clip that depends on one rank's own loss.",
            )


def _name_parameters(parameters: list[str]) -> str:
    more = f" and {len(parameters) - 3} more" if len(parameters) > 3 else ""
    return ", ".join(f"`{name}`" for name in parameters[:3]) + more or "a parameter"
