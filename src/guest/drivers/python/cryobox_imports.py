"""Hooks into the import system."""

from __future__ import annotations

import contextlib
import importlib.machinery
import sys
import types
from collections.abc import Callable
from typing import Any


class Adapter:
    """Adjusts a library when the user imports it, so that nobody else pays for the import."""

    def __init__(self, adapters: dict[str, Callable[[Any], None]]) -> None:
        self.adapters = adapters
        for name in adapters.keys() & sys.modules.keys():
            self.adapt(name, sys.modules[name])

    def adapt(self, name: str, module: types.ModuleType) -> None:
        with contextlib.suppress(AttributeError):
            self.adapters[name](module)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        wanted = name in self.adapters
        spec = importlib.machinery.PathFinder.find_spec(name, path) if wanted else None
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_adapt(module: types.ModuleType) -> None:
            load(module)
            self.adapt(name, module)

        spec.loader.exec_module = load_and_adapt  # type: ignore[method-assign]
        return spec
