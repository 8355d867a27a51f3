"""The Python driver: IPython's shell, without Jupyter. The protocol is described in mod.rs."""

from __future__ import annotations

import ast
import binascii
import contextlib
import importlib
import importlib.machinery
import io
import json
import linecache
import os
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Coroutine, Iterator
from typing import Any

SOURCE_FD, CODE_FD, EVENTS_FD, REQUESTS_FD = 60, 61, 62, 63
MAX_TEXT = 2 << 20
DRIVER_FILE = __file__
OUTPUTS = "/tmp/outputs"
# In order of preference.
PICTURES = {"image/png": "png", "image/jpeg": "jpg", "image/gif": "gif", "image/webp": "webp"}
DOCUMENTS = {
    "image/svg+xml": "svg",
    "application/pdf": "pdf",
    "text/html": "html",
    "text/markdown": "md",
    "text/latex": "tex",
    "application/json": "json",
}


class Cell:
    """What has happened so far in the cell that is running."""

    running: Cell | None = None

    def __init__(self, number: int) -> None:
        self.name = f"<cell {number}>"
        self.exit_code = 0
        self.value: str | None = None
        self.error: str | None = None
        self.images: list[str] = []
        self.notes: list[str] = []

    def save(self, kind: str, data: bytes) -> None:
        """Keeps rich output in a file, and lists that in the result."""
        path = f"{OUTPUTS}/{os.urandom(4).hex()}.{PICTURES.get(kind) or DOCUMENTS[kind]}"
        try:
            os.makedirs(OUTPUTS, exist_ok=True)
            with open(path, "wb") as file:
                file.write(data)
        except OSError as error:
            self.notes.append(f"{kind} output could not be saved: {error.strerror}")
        else:
            if kind in PICTURES:
                self.images.append(path)
            else:
                self.notes.append(f"{kind} output was saved to {path}")

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, SystemExit):
            self.exit_code, self.error = 1, describe(error)
        elif error.code is None or isinstance(error.code, int):
            self.exit_code = int(error.code or 0) & 0xFF
        else:
            self.exit_code, self.error = 1, f"SystemExit: {error.code}"


def describe(error: BaseException) -> str:
    """The traceback, with only the frames that the user wrote."""
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:
        link = pending.pop()
        link.stack[:] = [frame for frame in link.stack if is_users(frame.filename)]
        linked = [link.__cause__, link.__context__, *(getattr(link, "exceptions", None) or [])]
        pending.extend(other for other in linked if other is not None)
    return "".join(report.format()).rstrip()


def is_users(filename: str) -> bool:
    if filename.startswith("<"):
        return not filename.startswith(("<frozen", "<decorator"))
    installed = "/site-packages/" in filename or "/dist-packages/" in filename
    ours = filename == DRIVER_FILE or filename.startswith(os.path.dirname(os.__file__) + "/")
    # Compiled extensions name sources that are not there.
    return not installed and not ours and os.path.exists(filename)


def publish(bundle: dict[str, Any]) -> str | None:
    """Saves the best form of a rich output. Returns its text, unless a picture says it better."""
    text: str | None = bundle.get("text/plain")
    # A table has an HTML form too, but its text is what a model reads best.
    wanted = {**PICTURES, **(DOCUMENTS if text is None or text.startswith("<") else {})}
    kind = next((kind for kind in wanted if bundle.get(kind) is not None), None)
    if kind is None or Cell.running is None:
        return text
    data = bundle[kind]
    if isinstance(data, str) and (kind in PICTURES or kind == "application/pdf"):
        data = binascii.a2b_base64(data)
    elif not isinstance(data, bytes):
        data = (data if isinstance(data, str) else json.dumps(data)).encode(errors="replace")
    Cell.running.save(kind, data)
    return None


def show_figure(figure: Any) -> None:
    """Closes the figure too, so that it is shown once."""
    try:
        if figure.axes or figure.images or figure.texts:
            png = io.BytesIO()
            figure.savefig(png, format="png", bbox_inches="tight")
            publish({"image/png": png.getvalue()})
    finally:
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(figure)


def show_open_figures() -> None:
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is not None:
        for number in pyplot.get_fignums():
            show_figure(pyplot.figure(number))


def adapt_matplotlib(module: Any) -> None:
    module.FigureManagerBase.show = lambda manager: show_figure(manager.canvas.figure)


def adapt_pillow(module: Any) -> None:
    module.show = lambda image, *_, **__: publish({"image/png": image._repr_png_()})


def adapt_pandas(module: Any) -> None:
    # Left alone, it fits tables to an 80-column terminal by leaving out columns.
    module.options.display.max_columns = 30
    module.options.display.width = 200


class Adapter:
    """Adjusts a library when the user imports it, so that nobody else pays for the import."""

    def __init__(self) -> None:
        self.waiting = {
            "matplotlib.backend_bases": adapt_matplotlib,
            "PIL.ImageShow": adapt_pillow,
            "pandas": adapt_pandas,
        }

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        adapt = self.waiting.get(name)
        spec = importlib.machinery.PathFinder.find_spec(name, path) if adapt else None
        if adapt is None or spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_adapt(module: types.ModuleType) -> None:
            load(module)
            with contextlib.suppress(AttributeError):
                adapt(module)

        spec.loader.exec_module = load_and_adapt  # type: ignore[method-assign]
        return spec


class Loop:
    """Runs top-level awaits on one event loop, so that tasks outlive their cell."""

    loop: Any = None

    def __call__(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        import asyncio

        if self.loop is None or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        task = self.loop.create_task(coroutine)
        try:
            return self.loop.run_until_complete(task)
        except KeyboardInterrupt:
            # Left pending, the task would carry on during some later cell.
            task.cancel()
            with contextlib.suppress(BaseException):
                self.loop.run_until_complete(task)
            raise


class Plain:
    """Runs cells on the standard library alone."""

    def __init__(self) -> None:
        self.module = sys.modules["__main__"] = types.ModuleType("__main__")
        self.loop = Loop()

    def run(self, cell: Cell, code: str) -> None:
        linecache.cache[cell.name] = (len(code), None, code.splitlines(True), cell.name)
        tree = ast.parse(code, cell.name)
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr):
            self.evaluate(cell, tree, "exec")
            return
        tree.body.pop()
        self.evaluate(cell, tree, "exec")
        value = self.evaluate(cell, ast.Expression(last.value), "eval")
        if value is not None and not code.rstrip().endswith(";"):
            vars(self.module)["_"] = value
            cell.value = repr(value)

    def evaluate(self, cell: Cell, tree: ast.Module | ast.Expression, mode: str) -> Any:
        import inspect

        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        compiled = compile(tree, cell.name, mode, flags, dont_inherit=True)
        result = eval(compiled, vars(self.module))
        return self.loop(result) if compiled.co_flags & inspect.CO_COROUTINE else result


class Rich:
    """Runs cells in IPython, for its magics and its way of showing values."""

    def __init__(self) -> None:
        from IPython.core.compilerop import CachingCompiler
        from IPython.core.displayhook import DisplayHook
        from IPython.core.displaypub import DisplayPublisher
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        rich = self

        class Compiler(CachingCompiler):
            def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
                # A magic such as %%capture runs a cell within the cell.
                rich.parts += 1
                return rich.cell.name if rich.parts == 1 else f"{rich.cell.name[:-1]}.{rich.parts}>"

        class Hook(DisplayHook):
            def __call__(self, result: Any = None) -> None:
                quiet = ";" in rich.code and self.semicolon_at_end_of_expression(rich.code)
                if result is not None and not quiet:
                    rich.shell.user_ns["_"] = result
                    rich.cell.value = rich.show(result)

        class Publisher(DisplayPublisher):
            def publish(self, data: dict[str, Any], *args: Any, **kwargs: Any) -> None:
                text = publish(data)
                if text is not None:
                    print(text)

        class Shell(InteractiveShell):
            def showtraceback(self, *args: Any, **kwargs: Any) -> None:
                error = sys.exc_info()[1]
                if error is not None:
                    rich.cell.fail(error)

            showsyntaxerror = showindentationerror = showtraceback

            def show_usage_error(self, error: BaseException) -> None:
                rich.cell.fail(error)

            def system(self, command: str) -> None:
                import subprocess

                line = self.var_expand(command, depth=1)
                code = subprocess.call(line, shell=True, executable=bash)
                self.user_ns["_exit_code"] = code
                if code != 0:
                    rich.cell.notes.append(f"the command {line[:60]!r} exited with code {code}")

            def ask_exit(self) -> None:
                raise SystemExit

        import shutil

        bash = shutil.which("bash", path=os.defpath)
        config = Config()
        config.HistoryManager.enabled = False
        self.cell, self.code, self.parts = Cell(0), "", 0
        self.shell = Shell.instance(
            config=config,
            colors="nocolor",
            compiler_class=Compiler,
            displayhook_class=Hook,
            display_pub_class=Publisher,
            ipython_dir="/var/cache/ipython",
        )
        self.shell.loop_runner = Loop()
        self.shell.register_magic_function(lambda line: None, "line", "matplotlib")
        formatter = self.shell.display_formatter.ipython_display_formatter
        formatter.for_type_by_name("matplotlib.figure", "Figure", show_figure)
        # IPython would advise the user to restart it after an install, and on how to quit it.
        self.shell.register_magic_function(self.pip, "line", "pip")
        importlib.import_module("IPython.core.interactiveshell").warn = lambda *_, **__: None  # type: ignore[attr-defined]
        for name in ("exit", "quit"):
            self.shell.user_ns[name] = sys.exit
        sys.excepthook = sys.__excepthook__

    def run(self, cell: Cell, code: str) -> None:
        self.cell, self.code, self.parts = cell, code, 0
        self.shell.run_cell(code, store_history=False)

    def pip(self, line: str) -> None:
        self.shell.system(f"{sys.executable} -m pip {line}")
        if self.shell.user_ns["_exit_code"] != 0:
            raise RuntimeError("pip failed; see stderr")

    def show(self, value: object) -> str | None:
        if type(value) in (bool, int, str):
            return repr(value)
        formatter = self.shell.display_formatter
        text: str = formatter.formatters["text/plain"](value) or "<>"
        # Anything with a text of its own, a table above all, is spared the making of other forms.
        if not text.startswith("<") and not hasattr(value, "_repr_png_"):
            return text
        return publish(formatter.format(value)[0])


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
    return str(getattr(getattr(target, "__code__", None), "co_filename", DRIVER_FILE))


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


def emit(event: dict[str, Any]) -> None:
    line = (json.dumps(event, ensure_ascii=False) + "\n").encode(errors="replace")
    while line:
        line = line[os.write(EVENTS_FD, line) :]


def clip(text: str | None) -> str | None:
    if text is None or len(text) <= MAX_TEXT:
        return text
    half = MAX_TEXT // 2
    return f"{text[:half]}\n[... {len(text) - MAX_TEXT} characters omitted ...]\n{text[-half:]}"


def execute(shell: Plain | Rich, number: int, envs: dict[str, str]) -> dict[str, Any]:
    cell, threads, pid = Cell(number), users_threads(), os.getpid()
    code = os.pread(CODE_FD, os.fstat(CODE_FD).st_size, 0).decode()
    # An earlier call may have installed a package.
    importlib.invalidate_caches()
    with variables(envs):
        try:
            try:
                Cell.running = cell
                emit({"cell": number})
                shell.run(cell, code)
                while "CRYOBOX_LAST_CELL" in envs and any(not t.daemon for t in users_threads()):
                    time.sleep(0.005)
                show_open_figures()
            finally:
                Cell.running = None
        except BaseException as error:
            cell.fail(error)
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    if os.getpid() != pid:
        # The cell forked, and this is the child.
        os._exit(cell.exit_code)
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
        "images": cell.images,
        "helpers": idle,
        "notes": cell.notes,
    }


def main() -> None:
    for fd in (SOURCE_FD, CODE_FD, EVENTS_FD, REQUESTS_FD):
        os.set_inheritable(fd, False)
    sys.meta_path.insert(0, Adapter())
    signal.signal(signal.SIGINT, interrupt)

    # Replacing __main__ must not empty this module.
    sys.modules["_cryobox_driver"] = sys.modules["__main__"]
    shell: Plain | Rich
    try:
        shell = Rich()
    except ImportError:
        shell = Plain()
    # Only now, so that a user's random.py cannot break the imports above.
    sys.path[:] = ["", *(entry for entry in sys.path if not DRIVER_FILE.startswith(entry + "/"))]
    sys.argv[:] = [""]

    for line in os.fdopen(REQUESTS_FD):
        number, *words = line.split()
        pairs = (word.split("=") for word in words)
        envs = {name: bytes.fromhex(value).decode() for name, value in pairs}
        emit({"cell": int(number), "finished": execute(shell, int(number), envs)})


main()
