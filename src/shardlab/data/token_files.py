"""Reading files that are already tokenized: nanoGPT's and llm.c's `.bin`, and numpy's `.npy`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from shardlab.data.compressed import inner_suffix, open_decompressed, reading
from shardlab.encoding import Notify
from shardlab.errors import InputError

_BLOCK_SIZE = 2**22  # bytes
_LLM_C_HEADER, _LLM_C_TYPES = 1024, {20240520: "<u2", 20240801: "<u4"}  # by magic number


def holds_tokens(path: Path) -> bool:
    return inner_suffix(path) in (".bin", ".npy")


def read_tokens(path: Path, vocab: int, notify: Notify) -> Iterator[np.ndarray]:
    """Yield blocks of token IDs. The file names no tokenizer, so we can only check their range."""
    with reading(path), open_decompressed(path, "rb") as file:
        dtype = _npy_dtype(file, path) if inner_suffix(path) == ".npy" else _bin_dtype(file, vocab)
        count, kind = 0, f"{8 * dtype.itemsize}-bit tokens"
        while block := file.read(_BLOCK_SIZE):
            if len(block) % dtype.itemsize:
                raise InputError(f"{path} is cut short, or is not {kind}: text belongs in a .txt")
            ids = np.frombuffer(block, dtype)
            if len(wrong := ids[(ids < 0) | (ids >= vocab)]):
                raise InputError(
                    f"{path}, read as {kind}, has token {wrong[0]}, and the model has only "
                    f"{vocab}: use the model whose tokenizer made it, or give --data the text"
                )
            count += len(ids)
            yield ids
    notify(f"{path}: {count:,} {kind}, taken to be from this model's tokenizer")


def _npy_dtype(file: Any, path: Path) -> np.dtype:
    try:
        major, _ = npy.read_magic(file)
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
    except ValueError as error:
        raise InputError(f"{path} is not numpy's format: write it with numpy.save") from error
    if dtype.kind not in "iu" or (fortran_order and len(shape) > 1):
        raise InputError(f"{path} holds {dtype} of shape {shape}: save one row of whole numbers")
    return dtype


def _bin_dtype(file: Any, vocab: int) -> np.dtype:
    """Detect the dtype of a `.bin` file, and leave the file positioned at the first token."""
    head = file.read(_BLOCK_SIZE)
    if known := _LLM_C_TYPES.get(int.from_bytes(head[:4], "little")):
        file.seek(_LLM_C_HEADER)
        return np.dtype(known)
    file.seek(0)
    # The upper 16 bits of a 32-bit token are below vocab / 2¹⁶. In real text with 16-bit tokens,
    # every second token is never that small.
    upper_halves = np.frombuffer(head[: len(head) // 4 * 4], "<u2")[1::2]
    is_wide = len(upper_halves) and upper_halves.max() <= (vocab - 1) >> 16
    return np.dtype("<u4" if is_wide else "<u2")
