"""Simulating the death of one rank at a chosen point of a checkpoint save, deterministically.

The victim's process stays alive, but from that point it cannot change any file. The other ranks
continue until their next collective, which would never finish. Between collectives the ranks run
one at a time, so a race always has the same winner. An all-reduce, the "roll call", passes the turn
to the next rank and tells every rank whether the victim has died.
"""

import io
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

_CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink", "os.link"}
_COLLECTIVES = (
    *("barrier", "all_reduce", "reduce", "broadcast", "all_gather", "all_gather_single", "gather"),
    *("all_gather_object", "gather_object", "broadcast_object_list", "monitored_barrier"),
)


def shared_folder() -> Path:
    """Make a temporary folder, and return its path on every rank."""
    path = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
    dist.broadcast_object_list(path)
    return Path(path[0])


def remove_shared_folder(folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)


class Dead(BaseException):
    """Ends a rank's save. It is not an `Exception`, so the answer does not catch it."""


class Killer:
    """Injects the faults. Create only one per process, because an audit hook cannot be removed."""

    def __init__(self) -> None:
        self._points_left: float | None = None  # None while no save is being watched
        self._is_dead = self._has_heard = False
        self._place = 0  # in the order of turns
        self._save, self._all_reduce = torch.save, dist.all_reduce
        self._moment = ""  # when this rank was last killed
        sys.addaudithook(self._audit)
        vars(torch).update(save=self._save_in_halves)
        for name in _COLLECTIVES:
            setattr(dist, name, partial(self._collective, getattr(dist, name)))

    def run(self, save: Callable[[], object], victim: int, point: float = math.inf) -> bool:
        """Run `save`, and kill `victim` at the given point of it. Return whether it died."""
        self._place = (dist.get_rank() - victim) % dist.get_world_size()
        self._is_dead = self._has_heard = False
        self._moment = ""
        self._wait_for_turn()
        self._points_left = math.inf if self._place else point
        try:
            save()
        except Dead:
            pass
        finally:
            self._points_left = None
        return self._has_heard or self._end_turn()

    def describe_kill(self, victim: int) -> str:
        """Say when `victim` was killed in the last `run`. Every rank must call this."""
        moment = [self._moment]
        dist.broadcast_object_list(moment, src=victim)
        return f"Rank {victim} was killed {moment[0]}"

    def _roll_call(self) -> bool:
        dead = torch.tensor(int(self._is_dead))
        self._all_reduce(dead)
        return bool(dead)

    def _wait_for_turn(self) -> None:
        for _ in range(self._place):
            self._roll_call()

    def _end_turn(self) -> bool:
        """Wait for the remaining ranks' turns, and return whether the victim is dead."""
        return [self._roll_call() for _ in range(dist.get_world_size() - self._place)][-1]

    def _collective(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._points_left is None:
            return collective(*args, **kwargs)
        groups = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, dist.ProcessGroup))
        if any(1 < group.size() < dist.get_world_size() for group in groups):
            raise RuntimeError("during a save, use only collectives over all the ranks")
        if not self._is_dead and self._end_turn():
            self._is_dead = self._has_heard = True
        if self._is_dead:
            raise Dead
        result = collective(*args, **kwargs)
        self._wait_for_turn()
        return result

    def _pass(self, moment: str, last_act: Callable[[], object] = int) -> None:
        """Pass a point at which the victim may die. If it dies here, it does `last_act` first."""
        if self._points_left is None:
            return
        if not self._is_dead and self._points_left == 0:
            self._points_left = None  # so that the last act is not watched
            try:
                last_act()
            finally:
                self._points_left, self._is_dead, self._moment = 0, True, moment
        if self._is_dead:
            raise Dead
        self._points_left -= 1

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if self._points_left is None:
            return
        if event in _CHANGES:
            self._pass(f"before {event.removeprefix('os.')} of {os.path.basename(args[0])}")
        elif event == "open" and args[2] & os.O_TRUNC and not isinstance(args[0], int):
            name = os.path.basename(args[0])
            self._pass(f"before opening {name}")
            self._pass(f"on opening {name}, which empties it", lambda: open(args[0], "wb").close())

    def _save_in_halves(self, state: Any, file: Any, **options: Any) -> None:
        if isinstance(file, io.BytesIO):  # as when a tensor is pickled
            return self._save(state, file, **options)
        if isinstance(file, (str, os.PathLike)):
            with open(file, "wb") as opened:
                return self._save_in_halves(state, opened, **options)
        self._save(state, buffer := io.BytesIO(), **options)
        data, name = buffer.getvalue(), os.path.basename(str(file.name))
        self._pass(f"halfway through writing {name}", lambda: file.write(data[: len(data) // 2]))
        file.write(data)
