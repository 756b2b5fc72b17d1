"""The autograder: it checks answers to shardlab's exercises, for one learner or for a class."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardgrade.report import Report

if TYPE_CHECKING:
    from shardgrade.earlier_answers import bring
    from shardgrade.judge import attempted, check

__all__ = ["Report", "attempted", "bring", "check"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `shardgrade import` has no use for it.
    if name in __all__:
        module = "earlier_answers" if name == "bring" else "judge"
        return getattr(import_module(f"shardgrade.{module}"), name)
    raise AttributeError(f"module 'shardgrade' has no attribute {name!r}")
