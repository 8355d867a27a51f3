"""What runs a cell: IPython's shell without Jupyter, or plain Python where there is none."""

from __future__ import annotations

import ast
import collections
import contextlib
import importlib
import linecache
import os
import sys
import types
from collections.abc import Callable, Coroutine
from typing import Any

from cryobox_bundles import bundle_of, is_figure
from cryobox_cell import Cell
from cryobox_display import add_derived_forms, publish, show_figure, text_formatter
from cryobox_notebook import Notebook, running_notebook


def ends_with_semicolon(code: str) -> bool:
    return code.rstrip().endswith(";")


def show_main_result(cell: Notebook, value: object, bundle: Callable[[Any], Any]) -> None:
    if is_figure(value):
        show_figure(value, is_main=True)
    elif type(value) in (bool, int, str):
        cell.show({"text/plain": repr(value)}, is_main=True)
    else:
        cell.show(bundle(value), is_main=True)


class Sources:
    """Lets go of the oldest cells' text, which only tracebacks and `inspect` read."""

    MAX_BYTES = 32 << 20

    def __init__(self) -> None:
        self.kept: collections.deque[tuple[str, int]] = collections.deque()
        self.size = 0

    def add(self, name: str, code: str) -> list[str]:
        """Returns the names of the cells that were dropped."""
        self.kept.append((name, len(code) + 60 * code.count("\n") + 500))
        self.size += self.kept[-1][1]
        gone = []
        while self.size > self.MAX_BYTES and len(self.kept) > 1:
            oldest, size = self.kept.popleft()
            self.size -= size
            linecache.cache.pop(oldest, None)
            gone.append(oldest)
        return gone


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
        self.loop, self.sources = Loop(), Sources()

    def run(self, cell: Cell, code: str) -> None:
        if isinstance(cell, Notebook) and code.lstrip("\n").startswith((" ", "\t")):
            import textwrap

            # As IPython does, so that a cell can be written in an indented string.
            code = textwrap.dedent(code)
        linecache.cache[cell.name] = (len(code), None, code.splitlines(True), cell.name)
        self.sources.add(cell.name, code)
        tree = ast.parse(code, cell.name)
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr):
            self.evaluate(cell, tree, "exec")
            return
        tree.body.pop()
        self.evaluate(cell, tree, "exec")
        value = self.evaluate(cell, ast.Expression(last.value), "eval")
        if value is not None and not ends_with_semicolon(code):
            vars(self.module)["_"] = value
            if isinstance(cell, Notebook):
                show_main_result(cell, value, bundle_of)
            else:
                cell.value = repr(value)

    def evaluate(self, cell: Cell, tree: ast.Module | ast.Expression, mode: str) -> Any:
        import inspect

        flags = getattr(ast, "PyCF_ALLOW_TOP_LEVEL_AWAIT", 0)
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

        if not hasattr(CachingCompiler, "get_code_name"):
            raise ImportError("this IPython is too old")
        rich, sources = self, Sources()

        class Compiler(CachingCompiler):
            def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
                # A magic such as %%capture runs a cell within the cell.
                rich.parts += 1
                name = rich.cell.name if rich.parts == 1 else f"{rich.cell.name[:-1]}.{rich.parts}>"
                for gone in sources.add(name, transformed_code):
                    getattr(self, "_filename_map", {}).pop(gone, None)
                return name

        class Hook(DisplayHook):
            def __call__(self, result: Any = None) -> None:
                is_quiet = getattr(self, "semicolon_at_end_of_expression", ends_with_semicolon)
                quiet = ";" in rich.code and is_quiet(rich.code)
                if result is not None and not quiet:
                    rich.shell.user_ns["_"] = result
                    rich.cell.value = rich.show(result)

        class Publisher(DisplayPublisher):
            def publish(self, data: dict[str, Any], *args: Any, **kwargs: Any) -> None:
                notebook = running_notebook()
                if notebook is None:
                    text = publish(data)
                    if text is not None:
                        print(text)
                # A result that has been sent cannot be changed or cleared.
                elif not kwargs.get("update"):
                    notebook.show(data)

            def clear_output(self, wait: bool = False) -> None:
                if running_notebook() is None:
                    super().clear_output(wait)

        class Shell(InteractiveShell):
            def showtraceback(self, *args: Any, **kwargs: Any) -> None:
                error = sys.exc_info()[1]
                if error is not None:
                    rich.cell.fail(error)

            showsyntaxerror = showindentationerror = showtraceback

            def run_cell(self, *args: Any, **kwargs: Any) -> Any:
                result = super().run_cell(*args, **kwargs)
                # IPython stops at some exceptions without showing them, such as a debugger's.
                if result.error_in_exec is not None and rich.cell.error is None:
                    rich.cell.fail(result.error_in_exec)
                return result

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
        options = {
            "config": config,
            "colors": "nocolor",
            "compiler_class": Compiler,
            "displayhook_class": Hook,
            "display_pub_class": Publisher,
        }
        spare = f"/dev/shm/.ipython-{os.getuid()}"
        try:
            folder = spare if os.getuid() else "/var/cache/ipython"
            self.shell = Shell.instance(ipython_dir=folder, **options)
        except OSError:
            # IPython writes files as it starts, and the disk may be full.
            self.shell = Shell.instance(ipython_dir=spare, **options)
        self.shell.loop_runner = Loop()
        self.shell.register_magic_function(lambda line: None, "line", "matplotlib")
        display = self.shell.display_formatter
        display.formatters["text/plain"] = text_formatter(display)
        add_derived_forms(display)
        formatter = display.ipython_display_formatter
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
        formatter = self.shell.display_formatter
        if isinstance(self.cell, Notebook):
            show_main_result(self.cell, value, lambda it: formatter.format(it)[0])
            return None
        if type(value) in (bool, int, str):
            return repr(value)
        text: str = formatter.formatters["text/plain"](value) or "<>"
        # Anything with a text of its own, a table above all, is spared the making of other forms.
        if not text.startswith("<") and not hasattr(value, "_repr_png_"):
            return text
        return publish(formatter.format(value)[0])
