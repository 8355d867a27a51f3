"""Lets code that was written as a script work in a cell."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import types
from importlib.machinery import ModuleSpec
from typing import Any

# Downloads leave it out, by this name.
SCRIPT = "__script__.py"
# Its `spawns` is set in the thread that sends a pool's tasks, unless the workers were forked.
POOL_THREAD = threading.local()


class Streams:
    """Scripts wrap stdout anew, and a wrapper that is dropped closes what it wrapped."""

    def __init__(self) -> None:
        self.kept: dict[int, object] = {}
        for stream in (sys.stdout, sys.stderr):
            stream.buffer.close = stream.buffer.flush  # type: ignore[method-assign]
        self.keep()

    def keep(self) -> None:
        """A stream that a cell opened on descriptor 1 or 2 would close it if collected."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                if id(stream) not in self.kept and stream.fileno() in (1, 2):
                    self.kept[id(stream)] = stream


def save_as_script(code: str) -> None:
    """Gives a sandbox's only cell a `__file__`, from which a spawned process loads it too."""
    with contextlib.suppress(OSError):
        with open(SCRIPT, "w", encoding="utf-8") as file:
            file.write(code)
        main = sys.modules["__main__"]
        sys.argv[0] = main.__file__ = os.path.abspath(SCRIPT)
        if not is_importable(code):
            # By this name, multiprocessing knows to leave a main module alone.
            main.__spec__ = ModuleSpec("__main__", None)


def is_importable(code: str) -> bool:
    """Whether a spawned process could load it without starting all of its work again."""
    if "__name__" not in code:
        return False
    try:
        compile(code, SCRIPT, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    return True


def adapt_pickler(module: Any) -> None:
    """A spawned worker dies of what it cannot load, and whoever waits for it waits for ever."""

    def refuse_if_in_cell(_pickler: object, value: object) -> object:
        if (
            isinstance(value, (type, types.FunctionType))
            and value.__module__ == "__main__"
            and (
                sys.modules["__main__"].__spec__ or not hasattr(sys.modules["__main__"], "__file__")
            )
            and (module.context.get_spawning_popen() or getattr(POOL_THREAD, "spawns", False))
        ):
            raise module.pickle.PicklingError(
                f"{value.__qualname__} is defined in a cell, which a spawned process cannot "
                "import; move it to a module, or use multiprocessing.get_context('fork')"
            )
        return NotImplemented

    module.ForkingPickler.reducer_override = refuse_if_in_cell


def adapt_pool(module: Any) -> None:
    set_up = module.Pool._setup_queues

    def set_up_and_mark(pool: Any) -> None:
        set_up(pool)
        put, spawns = pool._quick_put, pool._ctx.get_start_method() != "fork"

        def mark_and_put(task: object) -> None:
            POOL_THREAD.spawns = spawns
            put(task)

        pool._quick_put = mark_and_put

    module.Pool._setup_queues = set_up_and_mark


ADAPTERS = {"multiprocessing.reduction": adapt_pickler, "multiprocessing.pool": adapt_pool}
