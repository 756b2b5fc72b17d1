"""Let a script that names `nccl` and `cuda` run unchanged on a machine without GPUs.

NCCL becomes gloo, every GPU becomes the CPU, and streams and events do nothing. torch still reports
that CUDA is not available, so a script that checks for it takes its own CPU branch.
"""

import inspect
import os
import re
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import FrameType
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from shardlab.ranks import fake_cuda
from shardlab.ranks.fake_cuda import NCCL_ONLY_ARGUMENTS, Answers, NoOp
from shardlab.torch_private import NEW_GROUP
from shardlab.trace import lines
from shardlab.trace.patching import around

_NOTICE = (
    "{why}, so this script's `cuda` is the CPU and its `nccl` is gloo. Its calls are the same, and "
    "are checked against NCCL's rules. Its times are the CPU's, and its GPU memory reads 0."
)
_NEEDS_GPU = (
    "{why}, and this needs a real one. `shardlab run` moves tensors and groups to the CPU, but "
    "torch.cuda.is_available() stays False: do this only where it is True, or use GPUs."
)
_NEEDS_NCCL = (
    "{why}, so gloo replaces NCCL. It lacks some of NCCL's features, such as lists of tensors "
    "of unequal sizes. If the script relies on that, pad them, or use GPUs."
)
_MEMORY_STATS = "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"


class Event:
    """A CUDA event for the CPU, where work has finished by the time that its call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.time = time.perf_counter()

    def record(self, stream: object = None) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1e3 * (end.time - self.time)

    def query(self) -> bool:
        return True

    def wait(self, *_: object) -> None:
        pass

    synchronize = wait


class Stream(Event, nullcontext):
    wait_event = wait_stream = Event.wait
    enter_result = None

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event


def explain(error: BaseException, why: str) -> None:
    """If the error was caused by having no GPU, add a note on what to change."""
    modules = [lines.module_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
    if re.search(r"cuda|nccl|accelerator|\bgpu", f"{error} {modules[-1]}", re.I):
        error.add_note(_NEEDS_GPU.format(why=why))
    elif re.search(r"Gloo.*(invalid tensor size|does not support)", str(error)):
        error.add_note(_NEEDS_NCCL.format(why=why))


def install(why: str, notify: Callable[[str], object]) -> None:
    """Patch torch. `notify` gets a notice, which starts with `why`, when a GPU is first named."""

    @cache
    def on_first_use() -> None:
        notify(_NOTICE.format(why=why))
        # These are replaced for every caller, torch included, so not before they are needed.
        fake_cuda.keep_generators_on_cpu()
        vars(torch.cuda).update(
            Event=Event,
            Stream=Stream,
            device=NoOp,
            get_rng_state=lambda device=None: torch.get_rng_state(),
            set_rng_state=lambda state, device=None: None,  # callers restore the CPU's state too
        )

    def over_gloo(original: Any, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        given = bound.arguments
        if "nccl" in str(given.get("backend")).lower() or given.get("device_id") is not None:
            on_first_use()
            given.update(dict.fromkeys(NCCL_ONLY_ARGUMENTS & given.keys()), backend="gloo")
        return original(*bound.args, **bound.kwargs)

    fake_cuda.install("cpu", _answers(), _gets_answer, on_first_use)
    for name in "init_process_group", NEW_GROUP:
        around(c10d, name)(over_gloo)
    dist.init_process_group = c10d.init_process_group


def _gets_answer(caller: FrameType, function: str) -> bool:
    """Only the user's own code sees a GPU. Libraries, shardlab included, see none."""
    if not lines.is_shown(caller) or lines.module_of(caller).startswith("shardlab."):
        return False
    # A script that tests is_available() has a branch for the CPU. One that asserts it has none.
    return function != "is_available" or lines.current(caller).code.startswith("assert torch")


def _answers() -> dict[Any, Answers]:
    local_rank, ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    memory = psutil.virtual_memory().total
    for_both = {"device_count": ranks, "synchronize": None, "current_stream": Stream()}
    return {
        torch.cuda: {
            **fake_cuda.describe_gpu("CPU", memory, has_bf16=True),
            **for_both,
            **dict.fromkeys(_MEMORY_STATS, 0),
            "memory_summary": "No GPU is in use.",
            "mem_get_info": (memory, memory),
            "current_device": local_rank,
            "default_stream": Stream(),
            "stream": NoOp,
        },
        torch.cuda.nvtx: {"range": NoOp, "range_push": 0, "range_pop": 0, "mark": None},
        torch.accelerator: for_both
        | {"set_device_index": None, "current_device_index": local_rank},
    }
