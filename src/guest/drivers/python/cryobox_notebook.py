"""Reports a cell's results and error as they happen, for a cell that asks for that."""

from __future__ import annotations

import contextlib
from typing import Any

from cryobox_bundles import DERIVED
from cryobox_cell import Cell, clip
from cryobox_events import Lines, encode, flush_streams
from cryobox_json import base64, to_json

MAX_LINE = 16 << 20
# Two of these fit in a line, at the six bytes that JSON may need for a character.
MAX_ERROR_TEXT = 1 << 20
TOO_LARGE = f"[this output is omitted: it is larger than {MAX_LINE >> 20} MiB]"


class Notebook(Cell):
    """A cell whose outputs are events."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number
        self.lines = Lines()
        self.failure = ("", "")

    def show(self, bundle: dict[str, Any], is_main: bool = False) -> None:
        given = {str(kind): form for kind, form in bundle.items() if form is not None}
        if not given:
            return
        data = {}
        for kind, form in given.items():
            with contextlib.suppress(ValueError):
                data[kind] = to_json(form, as_text)
        offered = {kind: form for kind, form in data.items() if kind not in DERIVED}
        # A large table is still worth its text, and a crowded chart its picture.
        for forms in filter(None, (data, offered, {"text/plain": TOO_LARGE})):
            line = self.line({"type": "result", "is_main_result": is_main, "data": forms})
            if len(line) <= MAX_LINE:
                break
        self.send(line)

    def fail(self, error: BaseException) -> None:
        super().fail(error)
        self.failure = (type(error).__name__, "")
        with contextlib.suppress(Exception):
            self.failure = (type(error).__name__, str(error))

    def close(self) -> None:
        """Sends the error, if there was one. No output can follow."""
        if self.exit_code:
            name, value = self.failure
            error = {
                "type": "error",
                "name": name[:1000],
                "value": clip(value, MAX_ERROR_TEXT),
                "traceback": clip(self.error or f"{name}: {value}", MAX_ERROR_TEXT),
            }
            self.send(self.line(error))
        self.error = None
        self.lines.close()

    def line(self, output: dict[str, Any]) -> bytes:
        return encode({"cell": self.number, "output": output})

    def send(self, line: bytes) -> None:
        flush_streams()
        self.lines.write(line)


def running_notebook() -> Notebook | None:
    cell = Cell.running
    return cell if isinstance(cell, Notebook) else None


def as_text(value: Any) -> str:
    return base64(bytes(value)) if isinstance(value, (bytes, bytearray, memoryview)) else str(value)
