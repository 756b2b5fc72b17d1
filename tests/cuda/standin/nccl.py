"""NCCL between processes, through files, keeping no more than it promises.

Every call is letters to some ranks and letters from some. It returns when its own have been read
and the others' have come, and only the calls of one group progress together.
"""

import ctypes
import itertools
import os
import pickle
import socket
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.cuda.standin import is_computed, on_host

SUCCESS, INVALID_USAGE, NO_COLOR = 0, 5, -1
DTYPES = [  # in the order of ncclDataType_t, and below of ncclRedOp_t
    *(torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64),
    *(torch.float16, torch.float32, torch.float64, torch.bfloat16),
]
REDUCTIONS = [torch.sum, torch.prod, torch.amax, torch.amin, torch.mean]


class Call(ctypes.Structure):
    _fields_ = [
        ("kind", ctypes.c_char_p),
        *((name, ctypes.c_void_p) for name in ("comm", "source", "target")),
        ("count", ctypes.c_size_t),
        *((name, ctypes.c_int) for name in ("dtype", "op", "peer", "in_group")),
    ]


@dataclass
class Communicator:
    name: str
    rank: int
    size: int
    letters: Counter = field(default_factory=Counter)

    def _next_letter(self, box, channel, sender, receiver):
        self.letters[key := (box, channel, sender, receiver)] += 1
        name = f"{self.name}-{channel}-{sender}-{receiver}-{self.letters[key]}"
        return Path(os.environ["STANDIN_MAIL"], name)

    def exchange(self, channel, label, outgoing, senders):
        """Yields while it waits, and returns what `senders` sent. Both ends' labels must agree."""
        sent = [self._next_letter("out", channel, self.rank, peer) for peer in outgoing]
        awaited = [self._next_letter("in", channel, peer, self.rank) for peer in senders]
        for path, content in zip(sent, outgoing.values()):
            path.with_suffix(".draft").write_bytes(pickle.dumps((label, content)))
            path.with_suffix(".draft").rename(path)
        received = []
        for path in awaited:
            while not path.exists():
                yield
            their_label, content = pickle.loads(path.read_bytes())
            path.unlink()
            if their_label != label:
                raise ValueError(f"this rank's call is {label}, and its peer's {their_label}")
            received.append(content)
        while any(path.exists() for path in sent):
            yield
        return received

    def meet(self, label, content):
        """Every rank's content, on every rank."""
        everyone = range(self.size)
        return (yield from self.exchange("all", label, dict.fromkeys(everyone, content), everyone))


communicators = {}
numbers = itertools.count(1)


def _give_out(communicator, call):
    communicators[number := next(numbers)] = communicator
    ctypes.c_void_p.from_address(call.target).value = number


def _init(call):
    made = Communicator(ctypes.string_at(call.source, 8).hex(), call.peer, call.count)
    host = os.environ.get("NCCL_HOSTID") or os.environ.get("SLURMD_NODENAME", socket.gethostname())
    device = ctypes.c_int()
    ctypes.CDLL(None).cudaGetDevice(ctypes.byref(device))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu = int(visible.split(",")[device.value]) if visible else device.value
    _give_out(made, call)
    places = yield from made.meet("init", (host, gpu))
    if len(set(places)) < len(places):
        raise ValueError(f"Duplicate GPU detected: the ranks' hosts and GPUs are {places}")


def _split(call, parent):
    color, key = call.op, call.peer
    requests = yield from parent.meet("split", (color, key, parent.rank, os.urandom(8).hex()))
    members = sorted(request for request in requests if request[0] == color)
    if color == NO_COLOR:
        ctypes.c_void_p.from_address(call.target).value = None
    else:
        rank = [member[2] for member in members].index(parent.rank)
        _give_out(Communicator(members[0][3], rank, len(members)), call)


def _transfer(call, comm):
    kind, dtype, everyone = call.kind.decode(), DTYPES[call.dtype], range(comm.size)
    nbytes = call.count * dtype.itemsize  # of a piece
    has_values = nbytes and is_computed(call.count)

    def piece(index):
        return ctypes.string_at(call.source + index * nbytes, nbytes) if has_values else b""

    receivers = {"send": [call.peer], "recv": [], "reduce": [call.peer], "gather": [call.peer]}
    senders = {"send": [], "recv": [call.peer], "broadcast": [call.peer]}
    if comm.rank != call.peer:
        receivers["broadcast"] = senders["reduce"] = senders["gather"] = []
    scattered = kind in ("reduce_scatter", "all_to_all")  # each rank gets its own piece
    outgoing = {to: piece(to if scattered else 0) for to in receivers.get(kind, everyone)}
    if kind in ("send", "recv"):
        channel, label = "pair", ("message", call.count, dtype)
    else:
        channel, label = "all", (kind, call.count, dtype, call.op, call.peer)
    pieces = yield from comm.exchange(channel, label, outgoing, senders.get(kind, everyone))
    if not has_values or not pieces:
        return
    data = bytearray().join(pieces)
    result = torch.frombuffer(data, dtype=dtype)
    if "reduce" in kind:
        result = REDUCTIONS[call.op](result.view(comm.size, -1), 0).to(dtype)
    torch.empty(0, dtype=dtype, device="cpu").set_(on_host(call.target, result.nbytes)).copy_(
        result
    )


class Group(threading.local):
    def __init__(self):
        self.calls = []

    def finish(self):
        calls, self.calls = self.calls, []
        pause = 0.0005
        while calls := [call for call in calls if next(call, "finished") != "finished"]:
            time.sleep(pause := min(1.5 * pause, 0.01))


group = Group()


def _answer(call):
    kind, comm = call.kind.decode(), communicators.get(call.comm)
    if kind in ("size", "rank"):
        ctypes.c_int.from_address(call.target).value = getattr(comm, kind)
    elif kind == "init":
        group.calls.append(_init(call))
    elif kind != "group_end":
        group.calls.append((_split if kind == "split" else _transfer)(call, comm))
    if not call.in_group:
        group.finish()


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Call))
def _entry(pointer):
    try:
        with _disable_current_modes():
            _answer(Call.from_buffer_copy(pointer.contents))
    except Exception:
        traceback.print_exc()
        return INVALID_USAGE
    return SUCCESS


def install():
    slot = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "standin_nccl")
    slot.value = ctypes.cast(_entry, ctypes.c_void_p).value
