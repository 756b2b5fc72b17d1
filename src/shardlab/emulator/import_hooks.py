"""Patch optional libraries without importing them."""

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def patch_on_import(patches: dict[str, Callable[[Any], None]]) -> None:
    """Call each function on the module of that name, now or as soon as it has been imported."""
    sys.meta_path.insert(0, _AfterImport(patches))


class _AfterImport(MetaPathFinder):
    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self._patches = patches
        for name in patches.keys() & sys.modules.keys():
            patches.pop(name)(sys.modules[name])

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> Any:
        if not (patch := self._patches.pop(name, None)):
            return None
        spec: Any = find_spec(name)  # the other finders' answer, since ours is now None
        self._patches[name] = patch
        if spec and spec.origin:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec
