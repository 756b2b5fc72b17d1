"""The records in a trace. Times are seconds from the start of the run, and ranks are global."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple


class _SourceLine(NamedTuple):
    place: str  # "cell 7, line 4"
    code: str


class Line(_SourceLine):
    callers: tuple["Line", ...] = ()  # the user's lines that led to this one, innermost first

    @staticmethod
    def innermost(stack: Iterable[Iterable[str]]) -> "Line":
        """Build a line from a stack that a rank has sent, innermost frame first."""
        return _innermost(tuple(map(tuple, stack)))


@lru_cache(maxsize=4096)  # a run makes its calls from the same few places
def _innermost(stack: tuple[tuple[str, ...], ...]) -> Line:
    line, *callers = [Line(*quote) for quote in stack] or [Line("", "")]
    line.callers = tuple(callers)
    return line


@dataclass(eq=False, slots=True)
class Call:
    """One rank's part in one communication."""

    rank: int
    index: int  # among this rank's calls
    kind: str  # "send", "recv", "all_reduce", ...
    group: str
    members: tuple[int, ...]
    line: Line
    start: float
    peer: int | None = None  # the other end of a message, or the root of a collective
    numel: int = 0  # of the full tensor: an all-gather's output, a reduce-scatter's input
    dtype: str = ""
    nbytes: int = 0
    sent: int = 0  # bytes that leave this rank; for a collective, by the ring formula
    tag: int = 0
    batch: int | None = None  # calls of one `batch_isend_irecv` share a number
    op: str = ""  # of a reduction
    splits: tuple[list[int], list[int]] | None = None  # all-to-all: elements to and from each
    waited: float | None = None  # when the rank began to wait for it
    end: float | None = None  # when that wait returned
    partner: "Call | None" = field(default=None, repr=False)  # the matching send or recv
    matched_calls: "tuple[Call, ...]" = field(default=(), repr=False)  # of all the ranks
    finished: float | None = None  # when the backend was done with it, where the backend says
    on_nccl: bool = False
    beside_nccl: bool = False  # on gloo, in a program that has NCCL too
    thread: str = ""  # the name of the thread that made it, unless that is the main one
    origin: str = ""  # the part of torch that made the call: a key of `origins.ORIGINS`
    fsdp_module: str = ""  # the module that FSDP2 made it for
    handling: str = ""  # the exception that the rank was handling, as in a `finally`
    library: str = ""  # the functions of another library that it came through
    transfer_start: float | None = None  # when its bytes began to move, if it was emulated

    @property
    def is_message(self) -> bool:
        return self.kind in ("send", "recv")

    @property
    def makes_a_group(self) -> bool:
        return self.kind in ("new_group", "init_process_group")


@dataclass(frozen=True, slots=True)
class Span:
    """An interval that `with span(name)` marked on one rank. Memory is in bytes."""

    name: str
    start: float
    end: float
    memory_before: int
    memory_after: int
    peak_memory: int


class Pause(NamedTuple):
    """An interval in which an emulated GPU did not compute."""

    start: float
    end: float
    for_host: bool  # it waited for the host to launch a kernel, and not for communication


class Emulated(NamedTuple):
    """Extra data of an emulated trace. A rank that was not run shares its role's records."""

    cluster: str  # such as "1,024 × H100"
    roles: dict[int, list[int]]  # for each role, its first rank and all its ranks
    pauses: dict[int, list[Pause]]  # by those first ranks
    per_node: int
    window: tuple[float, float]  # the times at which the trace begins and ends
