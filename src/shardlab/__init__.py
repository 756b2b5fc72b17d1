"""Train one model across many devices, on real processes whose hangs are explained to you."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardlab.emulator import emulate
    from shardlab.ranks import RankError, Run, clock, init, launch, pick_ranks, usable_gpus

__all__ = ["RankError", "Run", "clock", "emulate", "init", "launch", "pick_ranks", "usable_gpus"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `shardlab schedule` has no use for it.
    if name in __all__:
        module = "shardlab.emulator" if name == "emulate" else "shardlab.ranks"
        return getattr(import_module(module), name)
    raise AttributeError(f"module 'shardlab' has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext shardlab`."""
    import_module("shardlab.notebook.kernel").load_ipython_extension(shell)
    import_module("shardlab.notebook.magic").register(shell)
