"""The Python driver. The protocol is described in ../mod.rs."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import cryobox_display
import cryobox_random
import cryobox_script
from cryobox_ahead import Preloaded, make_unique
from cryobox_cell import MAX_TEXT, Cell, clip, is_users
from cryobox_events import EVENTS_FD, PID, emit, flush_streams
from cryobox_imports import Adapter, Edits, PathFiles
from cryobox_notebook import Notebook
from cryobox_shells import Plain, Rich

SOURCE_FD, CODE_FD, REQUESTS_FD = 60, 61, 63
SHORT_CODE = 16 << 10
STALE = "has changed since it was loaded, and the old code still runs; use reset to load it anew"
# Touches the memory that a cell needs, which after a restore is slow, and leaves nothing behind.
WARM_UP_CODE = "print(end=repr(1 + 1)[:0])"


def helpers() -> list[int]:
    """The processes that only wait for more work from this one."""
    found: list[int | None] = []
    modules = sys.modules
    if "multiprocessing.process" in modules:
        for child in modules["multiprocessing.process"].active_children():
            if "PoolWorker" in child.name or "LokyProcess" in child.name:
                found.append(child.pid)
    for manager in list(getattr(modules.get("concurrent.futures.process"), "_threads_wakeups", ())):
        if not manager.pending_work_items:
            found.extend(manager.processes or ())
    for name, module in list(modules.items()) if "multiprocessing" in modules else ():
        if name.endswith(".resource_tracker"):
            found.append(getattr(getattr(module, "_resource_tracker", None), "_pid", None))
        elif name == "multiprocessing.forkserver":
            found.append(module._forkserver._forkserver_pid)
    return sorted({pid for pid in found if pid})


def users_threads() -> set[threading.Thread]:
    return {thread for thread in threading.enumerate() if is_users(source_of(thread))}


def source_of(thread: threading.Thread) -> str:
    target = getattr(thread, "_target", None) or type(thread).run
    return str(getattr(getattr(target, "__code__", None), "co_filename", "<cryobox>"))


@contextlib.contextmanager
def variables(envs: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in envs}
    os.environ.update(envs)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def interrupt(_signal: int, _frame: object) -> None:
    if Cell.running is not None:
        raise KeyboardInterrupt


def read_code() -> str:
    code = os.pread(CODE_FD, SHORT_CODE, 0)
    if len(code) == SHORT_CODE:
        code = os.pread(CODE_FD, os.fstat(CODE_FD).st_size, 0)
    # As Python reads a file. IPython does not know every other way to end a line.
    return code.decode().replace("\r\n", "\n")


def execute(shell: Plain | Rich, number: int, code: str, envs: dict[str, str]) -> dict[str, Any]:
    cell = Cell(number) if envs.pop("CRYOBOX_NOTEBOOK", None) is None else Notebook(number)
    threads = users_threads()
    if "CRYOBOX_RESEED" in envs:
        try:
            cryobox_random.reseed(int(envs.pop("CRYOBOX_RESEED")))
        except Exception as error:
            cell.notes.append(
                f"some generators could not be reseeded ({error!r:.200}), and draw the same "
                "numbers in every copy; seed them yourself"
            )
    # An earlier call may have installed a package.
    importlib.invalidate_caches()
    with variables(envs):
        try:
            try:
                Cell.running = cell
                if number:
                    emit({"cell": number})
                shell.run(cell, code)
                while "CRYOBOX_LAST_CELL" in envs and any(not t.daemon for t in users_threads()):
                    time.sleep(0.005)
                cryobox_display.show_open_figures()
            finally:
                Cell.running = None
        except BaseException as error:
            cell.fail(error)
    flush_streams()
    if os.getpid() != PID:
        # The cell forked, and this is the child.
        os._exit(cell.exit_code)
    if isinstance(cell, Notebook):
        cell.close()
    idle: list[int] = []
    with contextlib.suppress(Exception):
        idle = helpers()
        if users_threads() - threads:
            cell.notes.append(
                "threads run only while the sandbox is awake; "
                "for work between calls, start a process"
            )
    return {
        "exit_code": cell.exit_code,
        "value": clip(cell.value),
        "error": clip(cell.error),
        "cut": max(len(cell.value or ""), len(cell.error or "")) > MAX_TEXT,
        "images": cell.images,
        "helpers": idle,
        "notes": cell.notes,
    }


def main() -> None:
    for fd in (SOURCE_FD, CODE_FD, EVENTS_FD, REQUESTS_FD):
        os.set_inheritable(fd, False)
    adapters = {**cryobox_display.ADAPTERS, **cryobox_random.ADAPTERS, **cryobox_script.ADAPTERS}
    sys.meta_path.insert(0, Adapter(adapters))
    streams = cryobox_script.Streams()
    signal.signal(signal.SIGINT, interrupt)

    shell: Plain | Rich
    try:
        shell = Rich()
    except ImportError:
        shell = Plain()
    # Only now, so that a user's random.py cannot break the imports above.
    sys.path.insert(0, "")
    sys.argv[:] = [""]
    edits = Edits()
    sys.meta_path[:0] = [edits, PathFiles()]

    preloaded: Preloaded | None = None
    warm_ups = 0
    for line in os.fdopen(REQUESTS_FD):
        first, *words = line.split()
        number, pairs = int(first), (word.split("=") for word in words)
        envs = {name: bytes.fromhex(value).decode() for name, value in pairs}
        code = read_code() if number else WARM_UP_CODE
        if number == 0:
            preloaded = preloaded or Preloaded("CRYOBOX_LIBRARIES" in envs)
            warm_ups += 1
        if preloaded and number <= 1:
            if preloaded.is_stale(code, envs.pop("CRYOBOX_DOUBT", None)) and number:
                os._exit(0)
            # A template is saved after one warm-up, so a second was this copy's own.
            if number == 0 or warm_ups < 2:
                make_unique()
        if "CRYOBOX_LAST_CELL" in envs:
            cryobox_script.save_as_script(code)
        finished = execute(shell, number, code, envs)
        streams.keep()
        with contextlib.suppress(Exception):
            changed = edits.changed(code) | (preloaded.changed(code) if preloaded else set())
            finished["notes"] += [f"{name} {STALE}" for name in sorted(changed)]
        emit({"cell": number, "finished": finished})


main()
