"""The cell that is running, and how its failure is reported."""

from __future__ import annotations

import os
import traceback

OUTPUTS = "/tmp/outputs"
MAX_TEXT = 2 << 20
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
        path = f"{OUTPUTS}/{os.urandom(8).hex()}.{PICTURES.get(kind) or DOCUMENTS[kind]}"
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


def clip(text: str | None, limit: int = MAX_TEXT) -> str | None:
    if text is None or len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[... {len(text) - limit} characters omitted ...]\n{text[-half:]}"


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
        return not filename.startswith(("<frozen", "<decorator", "<cryobox"))
    installed = "/site-packages/" in filename or "/dist-packages/" in filename
    standard = filename.startswith(os.path.dirname(os.__file__) + "/")
    # Compiled extensions name sources that are not there.
    return not installed and not standard and os.path.exists(filename)
