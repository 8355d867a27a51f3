"""Writes events for the guest agent."""

from __future__ import annotations

import contextlib
import io
import json
import os
import sys
import threading
from typing import Any

EVENTS_FD = 62
PID = os.getpid()


def encode(event: dict[str, Any]) -> bytes:
    return (json.dumps(event, ensure_ascii=False, allow_nan=False) + "\n").encode(errors="replace")


def emit(event: dict[str, Any]) -> None:
    line = encode(event)
    while line:
        line = line[os.write(EVENTS_FD, line) :]


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


class Lines:
    """Writes whole lines while a cell runs, when threads compete and signal handlers raise."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_open = True
        self.pending: io.BufferedWriter | None = None

    def write(self, line: bytes) -> None:
        # A forked child shares the descriptor, but not the lock.
        if os.getpid() != PID:
            return
        with self.lock:
            if self.is_open:
                self.drain()
                # A buffer that holds the whole line keeps what an interrupt left unwritten.
                file = io.FileIO(EVENTS_FD, "w", closefd=False)
                self.pending = io.BufferedWriter(file, len(line) + 1)
                self.pending.write(line)
                self.drain()

    def drain(self) -> None:
        if self.pending is not None:
            self.pending.flush()
            self.pending = None

    def close(self) -> None:
        with self.lock:
            self.is_open = False
            self.drain()
