"""The two results of a run: a `Run` if it succeeded, and a `RankError` if it failed."""

import pickle
import traceback
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from shardlab.trace import Trace, lines
from shardlab.trace.record import Line
from shardlab.trace.stopwatch import RankTime

ErrorKind = Literal[
    "exception",  # a rank raised
    "misuse",  # the referee found a call that is wrong in itself, or two that disagree
    "hang",  # the referee found a wait that can never end
    "crash",  # a rank's process exited, or died of a signal other than SIGKILL
    "killed",  # by SIGKILL, as when the machine runs out of memory
    "time limit",
    "resource limit",  # a limit on memory or on the number of processes
    "launcher",  # the ranks could not be started, or what started them has died
]


@dataclass(frozen=True)
class Run:
    """The result of `launch` or `torchrun`. Each list except `warnings` has one entry per rank."""

    results: list[Any]  # each rank's return value
    trace: Trace = field(repr=False)  # the ranks' calls, spans and memory; empty without a referee
    warnings: list[str]  # broken NCCL rules, and other likely bugs that did not stop the run
    referee_stopped: str = field(default="", repr=False)  # why the referee stopped early, if it did
    trace_is_cut: bool = field(default=False, repr=False)  # whether the trace hit its size limit
    times: list[RankTime] = field(default_factory=list, repr=False)  # compute and waiting times


class Raised(NamedTuple):
    """An exception on a rank, as plain data."""

    type: str  # with its module, such as "builtins.KeyError"; empty if the rank did not name one
    text: str  # the last line of the traceback, such as "KeyError: 'key'"
    frames: tuple[Line, ...]  # the user's own code, outermost first

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        frames = tuple(lines.shown(traceback.walk_tb(error.__traceback__)))
        text = "".join(traceback.format_exception_only(error)).strip()
        return cls(f"{type(error).__module__}.{type(error).__qualname__}", text[:4000], frames[-6:])


def format_traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))[-20_000:]


class RankError(RuntimeError):
    """A rank raised an exception, crashed or hung. `trace` has the run up to the failure.

    The message explains the cause, and its wording may change. In code, test `kind` instead: it is
    "exception", "misuse", "hang", "crash", "killed", "time limit", "resource limit" or "launcher".
    """

    def __init__(
        self,
        diagnosis: str,
        trace: Trace | None = None,
        details: str = "",
        *,
        kind: ErrorKind = "exception",
        raised: Raised | None = None,
    ) -> None:
        super().__init__(diagnosis)
        self.trace = trace
        self.details = details  # the full traceback, if a rank raised an exception
        self.kind: ErrorKind = kind
        self.raised = raised  # the exception that the diagnosis is about, if it is about one

    def _render_traceback_(self) -> list[str]:
        # IPython's hook. The launcher's own frames would only bury the rank's.
        return [f"RankError: {self}"]


def unpickled(run: Run) -> Run:
    """Unpickle the results. `supervise` does not, because the ranks may run untrusted code."""
    return replace(run, results=[pickle.loads(result) for result in run.results])
