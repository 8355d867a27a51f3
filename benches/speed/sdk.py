"""Does what each line of its stdin names through E2B's SDK, and prints the seconds that it took."""

import sys
import time

from e2b import Sandbox

sandbox = None
for line in sys.stdin:
    verb, _, argument = line.strip().partition(" ")
    began = time.perf_counter()
    if verb == "create":
        sandbox = Sandbox.create()
    assert sandbox is not None
    if verb == "kill":
        sandbox.kill()
    else:
        sandbox.commands.run(argument, retain_output=False)
    print(time.perf_counter() - began, flush=True)
