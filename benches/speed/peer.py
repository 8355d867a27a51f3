"""Times another Python package that drives gVisor. Usage: peer.py gvisor|temenos ROOT.

For each line of input, prints the seconds from asking for a sandbox to a first Python result, and
then those that a second result takes.
"""

import contextlib
import ctypes
import logging
import os
import signal
import sys
import time

COMMAND = ["python3", "-c", "print(1)"]


@contextlib.contextmanager
def with_gvisor(root):
    import gvisor

    folders = ["/bin", "/usr", "/lib", "/lib64", "/etc/alternatives"]
    mounts = [gvisor.Mount.bind(root + folder, folder, readonly=True) for folder in folders]
    with gvisor.Sandbox(mounts=mounts) as sandbox:
        yield lambda: sandbox.exec(*COMMAND)[0]


@contextlib.contextmanager
def with_temenos(_root):
    """It runs the host's own Python."""
    from temenos import Box, Policy
    from temenos.backends.gvisor import GVisorBackend

    # It would try the KVM platform first, which hangs on some virtual machines.
    GVisorBackend._platform_cache = "systrap"
    backend = GVisorBackend(runsc=os.environ["RUNSC_PATH"])
    with Box(f"peer-{os.getpid()}", Policy(network=False), backend=backend) as box:
        yield lambda: box.exec(COMMAND).stdout


start = {"gvisor": with_gvisor, "temenos": with_temenos}[sys.argv[1]]
logging.disable(logging.WARNING)
# runsc waits for its orphans to be reaped, which some hosts are slow to do.
PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
# runsc would inherit our stdin.
requests = os.fdopen(os.dup(0))
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
for _ in requests:
    times = [time.perf_counter()]
    with start(sys.argv[2]) as run:
        for _ in range(2):
            assert run() == "1\n"
            times.append(time.perf_counter())
    print(times[1] - times[0], times[2] - times[1], flush=True)
