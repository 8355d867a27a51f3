"""Runs the driver's modules, which come in one file, each after a form feed and its name."""

import os
import sys

# The user's folder, which must not shadow the standard library while the driver starts.
sys.path[:] = [entry for entry in sys.path if entry]
for part in os.pread(60, os.fstat(60).st_size, 0).decode().split("\f")[1:]:
    name, source = part.split("\n", 1)
    module = sys.modules[name] = type(sys)(name)
    exec(compile(source, f"<{name}>", "exec"), vars(module))
