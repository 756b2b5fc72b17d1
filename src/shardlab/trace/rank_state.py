"""Data that the recorder shares with its helpers on a rank."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardlab.trace import call_sites
from shardlab.trace.clock import Moment


class RecorderOptions(NamedTuple):
    memory: bool = True  # measure memory, which requires seeing every operator
    # Warn about likely bugs, and turn the inspector off while torch's profiler runs.
    warnings_on: bool = True
    strict: bool = True  # a misused handle ends the run, even where it would do no harm


@dataclass(eq=False)
class PendingCall:
    """A communication call that this rank has started and not yet waited for."""

    index: int
    kind: str
    work: Any = None  # keeps the transfer alive even if the user drops the handle
    reads: list[Tensor] = field(default_factory=list)
    writes: list[Tensor] = field(default_factory=list)
    done: bool = False
    start: Moment | None = None
    gpu: torch.device | None = None  # set if the call runs on NCCL
    site: call_sites.Site | None = None
    is_async: bool = True
    finished: float | None = None  # when gloo was done with it

    @property
    def is_user_call(self) -> bool:
        return self.site is None or self.site.is_user_call
