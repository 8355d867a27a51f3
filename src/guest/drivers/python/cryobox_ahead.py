"""Imports the usual libraries before the first cell, and sees that this changes no result."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.machinery
import io
import os
import re
import sys

from cryobox_imports import imported_by, stamp, user_site
from cryobox_random import reseed

SETTINGS = ("/etc/matplotlibrc", os.environ.get("MPLCONFIGDIR", "/"))
# A first cell with one of these may mean to prepare for its own imports.
PREPARING = re.compile(
    r"install|environ|putenv|dotenv|sys\.path|addsitedir|chdir|setrlimit|exec\(|%(env|cd|run)"
)


def load() -> None:
    """Imports the libraries and uses them once, since they defer much work until then."""
    with contextlib.suppress(Exception):
        importlib.import_module("numpy.random")
        frame = importlib.import_module("pandas").DataFrame({"a": [1.0, 2.0]})
        repr(frame.describe())
    with contextlib.suppress(Exception):
        pyplot = importlib.import_module("matplotlib.pyplot")
        pyplot.plot([1, 2])
        pyplot.savefig(io.BytesIO(), format="png", bbox_inches="tight")
    with contextlib.suppress(Exception):
        sys.modules["matplotlib.pyplot"].close("all")


class Preloaded:
    def __init__(self, libraries: bool) -> None:
        before = set(sys.modules)
        if libraries:
            load()
        self.names = {name.partition(".")[0] for name in set(sys.modules) - before}
        self.names.add("matplotlibrc")
        folders = [*filter(None, sys.path), *user_site(), sys.executable, *SETTINGS]
        # Looking for what is not there is slow, so these are checked only with the files.
        others = ["/etc/localtime", *(f"{folder}/python3" for folder in os.get_exec_path())]
        files = (getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.values())
        self.folders = {path: stamp(path) for path in folders}
        self.files = {path: stamp(path) for path in [*files, *others] if isinstance(path, str)}
        self.home = stamp(".")
        # Or else each collection would go through all of it.
        gc.collect()
        getattr(gc, "freeze", bool)()

    def is_stale(self, code: str, doubt: str | None) -> bool:
        """Whether a new interpreter might run the first cell differently.

        `doubt` says what may have changed, if anything: "folders", or "files" too.
        """
        if PREPARING.search(code):
            return True
        if doubt is None:
            return False
        if stamp(".") != self.home and self.is_shadowed():
            return True
        stamps = {**self.folders, **self.files} if doubt == "files" else self.folders
        return any(stamp(path) != known for path, known in stamps.items())

    def is_shadowed(self) -> bool:
        try:
            return os.stat(".").st_nlink == 0 or any(
                name.partition(".")[0] in self.names for name in os.listdir(os.getcwd())
            )
        except OSError:
            return True

    def changed(self, code: str) -> set[str]:
        """What the cell imports that was loaded ahead, and has been replaced since."""
        changed = set()
        for name in self.names.intersection(imported_by(code)):
            loaded = getattr(sys.modules.get(name), "__file__", None)
            spec = importlib.machinery.PathFinder.find_spec(name) if loaded in self.files else None
            if spec and spec.origin and stamp(spec.origin) != self.files.get(spec.origin):
                changed.add(name)
        self.names.difference_update(changed)
        return changed


def make_unique() -> None:
    """Every copy of a template has the same state."""
    reseed(int.from_bytes(os.urandom(8), "little"))
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["_name_sequence"] = None
    if "multiprocessing.process" in sys.modules:
        sys.modules["multiprocessing.process"].current_process().authkey = os.urandom(32)
