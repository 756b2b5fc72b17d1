"""Count the bytes of tensor storage that are alive on a rank."""

import time
import weakref
from functools import partial

from torch import UntypedStorage

MAX_SAMPLES = 4096


class MemoryMeter:
    """Counts the live bytes, and keeps their history in at most `MAX_SAMPLES` (time, bytes) pairs.

    In a long run one sample stands for several changes, and holds the highest of them.
    """

    def __init__(self) -> None:
        self.live = 0
        self.peak = 0  # since the innermost open span began
        self.samples: list[tuple[float, int]] = []
        self._storages: dict[int, tuple[int, weakref.ref[UntypedStorage]]] = {}
        self._stride = 1  # changes that one sample stands for
        self._changes = 0

    def see(self, storage: UntypedStorage) -> None:
        """Count a storage that is new, or has changed its size."""
        key, size = id(storage), storage.nbytes()
        known = self._storages.get(key)
        if known is None:
            # torch keeps a storage's Python object for as long as any tensor uses it.
            self._storages[key] = size, weakref.ref(storage, partial(self._freed, key))
            self.change(size)
        elif known[0] != size:
            self._storages[key] = size, known[1]
            self.change(size - known[0])

    def _freed(self, key: int, _: object) -> None:
        self.change(-self._storages.pop(key)[0])

    def change(self, nbytes: int) -> None:
        self.live = live = self.live + nbytes
        if live > self.peak:
            self.peak = live
        if self._changes % self._stride == 0:
            if len(self.samples) >= MAX_SAMPLES:
                self._thin()
            self.samples.append((time.monotonic(), live))
        elif live > self.samples[-1][1]:
            self.samples[-1] = (time.monotonic(), live)
        self._changes += 1

    def _thin(self) -> None:
        """Halve the samples, keeping the higher of each pair."""
        pairs = zip(self.samples[::2], self.samples[1::2])
        self.samples = [a if a[1] > b[1] else b for a, b in pairs]
        self._stride *= 2
