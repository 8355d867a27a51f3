"""Runs the driver's modules, which come in one file, each after a form feed and its name."""

import os
import sys


def without_annotations(source: str) -> object:
    """Python 3.6 would evaluate them, and knows none of their newer forms."""
    import ast

    tree = ast.parse(source.replace("from __future__ import annotations", ""))
    for node in ast.walk(tree):
        for field in ("annotation", "returns"):
            if getattr(node, field, None):
                setattr(node, field, ast.parse("0", mode="eval").body)
    return tree


# The user's folder, which must not shadow the standard library while the driver starts.
sys.path[:] = [entry for entry in sys.path if entry]
for part in os.pread(60, os.fstat(60).st_size, 0).decode().split("\f")[1:]:
    name, source = part.split("\n", 1)
    module = sys.modules[name] = type(sys)(name)
    code = without_annotations(source) if sys.hexversion < 0x3070000 else source
    exec(compile(code, f"<{name}>", "exec"), vars(module))  # type: ignore[call-overload]
