"""Find where a call comes from: the user's lines, and the library code that they called."""

import sys
import threading
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType

from shardlab.torch_private import fsdp_module_name, in_backward
from shardlab.trace import lines, origins
from shardlab.trace.record import Line

MAX_SITES = 4096
# Modules that every call passes through on its way to the backend.
_PASS_THROUGH_MODULES = (
    "shardlab.trace.",
    "shardlab.torch_private.",
    "torch.distributed.distributed_c10d.",
    "torch.distributed.c10d_logger.",
    "torch._ops.",
    "torch.overrides.",
    "contextlib.",
)


@dataclass
class Site:
    """One distinct call stack. Sites are cached, since a run makes its calls from only a few."""

    lines: list[Line]
    is_user_call: bool  # the user's code made the call directly, not through a library
    origin: str
    library: str
    fsdp_depth: int | None  # of the frame whose `self` knows the module
    codes: list[object]  # kept, so that no other code can take their ids
    inspections: int = 0


_sites: dict[tuple[int, ...], Site] = {}


def thread_name() -> str:
    """Empty for the main thread, and for autograd's threads, which work for it on a GPU."""
    thread = threading.current_thread()
    is_from_cpp = type(thread).__name__ == "_DummyThread"
    if thread is threading.main_thread() or (is_from_cpp and in_backward()):
        return ""
    return thread.name


def _frames(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def current_site(thread: str) -> tuple[Site, str]:
    """Return the caller's site, and the name of the module that FSDP2 is working on."""
    frames = _frames(sys._getframe(1))
    main = threading.main_thread().ident or 0
    if not thread and threading.get_ident() != main:
        frames += _frames(sys._current_frames()[main])  # they hold the line of `backward()`
    key = tuple([id(frame.f_code) + (frame.f_lasti << 48) for frame in frames])
    site = _sites.get(key)
    if site is None:
        if len(_sites) >= MAX_SITES:
            _sites.clear()
        site = _sites[key] = _describe(frames)
    if site.fsdp_depth is None:
        return site, ""
    return site, fsdp_module_name(frames[site.fsdp_depth].f_locals["self"])


def _describe(frames: list[FrameType]) -> Site:
    below_user = list(takewhile(lambda frame: not lines.is_shown(frame), frames))
    names = [f"{lines.module_of(frame)}.{frame.f_code.co_qualname}" for frame in below_user]
    between = [
        frame
        for frame, name in zip(below_user, names)
        if not name.startswith((*_PASS_THROUGH_MODULES, "shardlab.", "shardgrade."))
    ]
    installed = [frame for frame in between if lines.is_installed(frame.f_code.co_filename)]
    is_user_call = not between or between[0] not in installed
    origin, fsdp_depth = origins.identify(names)
    outside_torch = [frame for frame in installed if _package(frame) != "torch"]
    others = [f"{_package(frame)}'s {frame.f_code.co_qualname}" for frame in outside_torch]
    library = ", by way of ".join(dict.fromkeys(others[-1:] + others[:1]))
    stack = lines.stack_of((frame, frame.f_lineno) for frame in frames)
    codes: list[object] = [frame.f_code for frame in frames]
    return Site(stack, is_user_call, origin, library, fsdp_depth, codes)


def _package(frame: FrameType) -> str:
    return lines.module_of(frame).partition(".")[0]
