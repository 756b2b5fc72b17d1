"""A safe format for what an answer returns. Unlike a pickle, decoding it never runs code."""

import json
import numbers
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy
import torch


@dataclass(frozen=True)
class Opaque:
    """A placeholder for a value that cannot be encoded, such as a generator."""

    kind: str

    def __repr__(self) -> str:
        return f"<a {self.kind}>"


def encode(value: Any) -> bytes:
    """Return one line of JSON, followed by the raw bytes of the tensors."""
    blob = bytearray()

    def stored(data: bytes) -> list[int]:
        blob.extend(data)
        return [len(blob) - len(data), len(blob)]

    def walk(value: Any) -> Any:
        if value is None or isinstance(value, (bool, str)):
            return value
        if isinstance(value, (numpy.bool_, numpy.ndarray)):
            return walk(value.tolist())
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, bytes):
            return ["bytes", *stored(value)]
        if isinstance(value, torch.dtype):
            return ["dtype", str(value)]
        if isinstance(value, torch.Tensor) and not value.is_meta:
            flat = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()).view(-1)
            data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
            return ["tensor", str(value.dtype), list(value.shape), *stored(data)]
        if isinstance(value, dict):
            return ["dict", *([walk(key), walk(item)] for key, item in value.items())]
        if isinstance(value, (list, range, deque)):
            return ["list", *map(walk, value)]
        if isinstance(value, (tuple, set, frozenset)):
            return ["tuple" if isinstance(value, tuple) else "set", *map(walk, value)]
        return ["opaque", type(value).__name__]

    return json.dumps(walk(value)).encode() + b"\n" + blob


_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_CONTAINERS = {"list": list, "tuple": tuple, "set": set}


def decode(data: bytes) -> Any:
    text, _, blob = data.partition(b"\n")
    taken = 0

    def take(start: int, stop: int) -> bytes:
        nonlocal taken
        if not taken <= start <= stop:  # no byte is read twice, so the result stays small
            raise ValueError("overlapping data")
        taken = stop
        return blob[start:stop]

    def walk(node: Any) -> Any:
        match node:
            case ["bytes", start, stop]:
                return take(start, stop)
            case ["dtype", dtype]:
                return _DTYPES[dtype]
            case ["tensor", dtype, shape, start, stop]:
                raw, dtype = bytearray(take(start, stop)), _DTYPES[dtype]
                flat = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
                return flat.reshape(shape)
            case ["dict", *pairs]:
                return {walk(key): walk(item) for key, item in pairs}
            case ["opaque", kind]:
                return Opaque(str(kind))
            case [kind, *items]:
                return _CONTAINERS[kind](map(walk, items))
        return node

    return walk(json.loads(text))
