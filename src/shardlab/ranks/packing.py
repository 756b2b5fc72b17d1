"""Pickle functions for the ranks, together with the source of the cells that defined them."""

import dis
import io
import linecache
import marshal
import pickle
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from shardlab.errors import InputError
from shardlab.ranks import decorators
from shardlab.torch_private import storage_on_cpu
from shardlab.trace.lines import CELL_NAMES

PACKING_ERRORS = (TypeError, RuntimeError, pickle.PicklingError)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.functions: list[FunctionType] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle would drop the file name
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:  # torch's `config` modules
            return import_module, (obj.__name__,)
        if isinstance(obj, type) and _was_renamed(obj):
            return getattr, (sys.modules[obj.__module__], obj.__name__)
        if wrapper := decorators.reduce(obj):
            return wrapper
        reduced = super().reducer_override(obj)
        if isinstance(obj, FunctionType) and reduced is not NotImplemented:
            self.functions.append(obj)
        return reduced


def _was_renamed(cls: type) -> bool:
    """Whether its module has it under another name than pickle looks for, as with `SDPBackend`."""
    if cls.__name__ == cls.__qualname__ or cls.__module__ == "__main__":
        return False
    return getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls


def register_cell(file: str, name: str, source: str) -> None:
    """Register a cell's source, so that diagnoses can quote it and call it `name`."""
    CELL_NAMES[file] = name
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file


def current_shell() -> Any:
    """Return the IPython shell that runs this code, or None. IPython need not be installed."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def cell_name(file: str) -> str | None:
    """The cell's name, such as "cell 7", if a cell was compiled under that file name."""
    shell = current_shell()
    if file in CELL_NAMES or not shell:
        return CELL_NAMES.get(file)
    if hasattr(shell.compile, "format_code_name"):
        label = shell.compile.format_code_name(file)  # ("Cell", "In[7]")
        return label and f"cell {label[1].strip('In[ ]')}"
    # IPython 7, which Colab has, keeps the text of each file but not its number.
    if file not in vars(linecache)["_ipython_cache"]:
        return None
    text = "".join(linecache.getlines(file)).strip()
    history = enumerate(shell.history_manager.input_hist_parsed)
    numbers = [number for number, cell in history if cell.strip() == text]
    return f"cell {numbers[-1]}" if numbers else "a cell"


def pack(value: Any) -> bytes:
    """Pickle `value` by cloudpickle, preceded by the cells that its functions come from."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.dump(value)
    files = {function.__code__.co_filename for function in pickler.functions}
    cells = [(f, name, "".join(linecache.getlines(f))) for f in files if (name := cell_name(f))]
    return pickle.dumps(cells) + buffer.getvalue()


def pack_call(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    if not callable(fn):
        raise InputError(f"The ranks need a function, not {type(fn).__name__}: pass fn, not fn().")
    try:
        return pack((fn, args))
    except PACKING_ERRORS as error:
        raise InputError(
            f"The function uses a value that cannot be sent to the ranks ({error}). "
            "Make that value inside the function."
        ) from None


def _reduce_to_cpu(value: Any) -> Any:
    if isinstance(value, torch.TypedStorage) and (on_cpu := storage_on_cpu(value)) is not value:
        return on_cpu.__reduce__()
    return None


def pack_result(value: Any, reduce: Callable[[Any], Any] = _reduce_to_cpu) -> bytes:
    """Pickle a rank's result. By default tensors move to the CPU, as the caller may have no GPU."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            return reduce(obj) or super().reducer_override(obj)

    Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def unpack(packed: bytes) -> Any:
    stream = io.BytesIO(packed)
    for cell in pickle.load(stream):
        register_cell(*cell)
    return pickle.load(stream)


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of `code` and of everything defined inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def pickled_functions(value: Any) -> list[FunctionType]:
    """Return the functions and methods that pickling `value` would send by value."""
    pickler = _Pickler(io.BytesIO())
    pickler.dump(value)
    return pickler.functions


def top_level_name(function: FunctionType) -> str:
    """Return the function's name, or for a method the name of its top-level class."""
    return function.__qualname__.split(".")[0]
