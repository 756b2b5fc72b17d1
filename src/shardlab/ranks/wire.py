"""The wire format between a rank and its launcher. A frame is a JSON list and a binary payload."""

import json
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import Any

_SIZES = struct.Struct("!IQ")
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode
Frame = tuple[list[Any], bytes]


def head(event: Sequence[Any], payload: bytes = b"") -> bytes:
    """Encode a frame's header and JSON list. The caller sends the payload after it."""
    text = _encode(event).encode()
    return _SIZES.pack(len(text), len(payload)) + text


def send(connection: socket.socket, event: list[Any], payload: bytes = b"") -> None:
    connection.sendall(head(event, payload))
    if payload:
        connection.sendall(payload)


class Reader:
    """Splits a byte stream into frames. A frame larger than `limit` raises `ValueError`."""

    def __init__(self, limit: float = float("inf")) -> None:
        self.limit = limit
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Frame]:
        self._buffer += data
        while len(self._buffer) >= _SIZES.size:
            text, payload = _SIZES.unpack_from(self._buffer)
            if text + payload > self.limit:
                raise ValueError(f"{text + payload:,} bytes at once; the limit is {self.limit:,}")
            payload_start = _SIZES.size + text
            if len(self._buffer) < payload_start + payload:
                return
            event = _decode(self._buffer[_SIZES.size : payload_start].decode())[0]
            body = bytes(self._buffer[payload_start : payload_start + payload])
            del self._buffer[: payload_start + payload]
            yield event, body


def frames(connection: socket.socket) -> Iterator[Frame]:
    reader = Reader()
    while data := connection.recv(1 << 20):
        yield from reader.feed(data)
