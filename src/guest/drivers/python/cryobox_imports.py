"""Hooks into the import system."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import re
import site
import sys
import time
import types
from collections.abc import Callable, Mapping
from typing import Any

from cryobox_cell import is_users

IMPORTED = re.compile(r"\b(?:import|from) +(\w+)")


def stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def user_site() -> list[str]:
    return [site.USER_SITE] if site.USER_SITE and site.ENABLE_USER_SITE else []


def imported_by(code: str) -> list[str]:
    return IMPORTED.findall(code) if "import" in code else []


class Adapter:
    """Adjusts a library when the user imports it, so that nobody else pays for the import."""

    def __init__(self, adapters: Mapping[str, Callable[[Any], None]]) -> None:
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


class PathFiles:
    """Python reads .pth files only as it starts, and `pip install -e` works by writing one."""

    def __init__(self) -> None:
        # An old virtualenv has a `site` of its own, which lacks this.
        shared: list[str] = getattr(site, "getsitepackages", list)()
        self.folders = {folder: stamp(folder) for folder in [*user_site(), *shared]}
        self.files = {path: stamp(path) for it in self.folders for path in self.files_in(it)}

    @staticmethod
    def files_in(folder: str) -> list[str]:
        names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
        return [f"{folder}/{name}" for name in names if name.endswith(".pth")]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if path is not None or target is not None:
            return None
        stamps = {folder: stamp(folder) for folder in self.folders}
        changed = [it for it in stamps if stamps[it] and stamps[it] != self.folders[it]]
        # First, since a .pth file may itself import.
        self.folders = stamps
        for folder in changed:
            self.read(folder)
        if not changed:
            return None
        importlib.invalidate_caches()
        return importlib.util.find_spec(name)

    def read(self, folder: str) -> None:
        if folder not in sys.path:
            # It did not exist at the start. Had it, it would have come before those after it.
            later = list(self.folders)[list(self.folders).index(folder) :]
            places = (place for place, entry in enumerate(sys.path) if entry in later)
            sys.path.insert(next(places, len(sys.path)), folder)
        for path in self.files_in(folder):
            known, self.files[path] = self.files.get(path), stamp(path)
            if known != self.files[path]:
                site.addpackage(folder, os.path.basename(path), None)


class Edits:
    """Notices that a module's file has changed since it was loaded."""

    def __init__(self) -> None:
        # When each module was last looked for, which an import or a reload does.
        self.times: dict[str, int] = {}
        self.recent: set[str] = set()
        self.own: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name not in sys.modules or target is not None:
            self.times[name] = int(time.time() * 1e9)
            self.recent.add(name)

    @staticmethod
    def file_of(name: str) -> str:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        return file if isinstance(file, str) else ""

    def changed(self, code: str) -> set[str]:
        """Of the user's own modules and those that the cell imports. Each change is given once."""
        recent, self.recent = self.recent, set()
        self.own.update(name for name in recent if is_users(self.file_of(name)))
        changed = set()
        for name in self.own.union(self.times.keys() & imported_by(code)):
            with contextlib.suppress(OSError):
                changed_at = os.stat(self.file_of(name)).st_mtime_ns
                if changed_at > self.times[name]:
                    self.times[name] = changed_at
                    changed.add(name)
        return changed
