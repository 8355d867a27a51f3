"""Fixtures for a daemon that `cryobox` reaches, and that the E2B_* variables point to."""

import json
import os
import select
import signal
import subprocess
from pathlib import Path

import pytest
from e2b_code_interpreter import Sandbox


def run_cryobox(*arguments, input=""):
    command = ["cryobox", *map(str, arguments)]
    done = subprocess.run(command, input=input, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def pytest_collection_modifyitems(items):
    """In a cluster, the tests know neither which host has a sandbox nor how to start one."""
    if os.environ.get("IN_CLUSTER"):
        items[:] = [item for item in items if "state_folder" not in item.fixturenames]


@pytest.fixture(scope="session")
def state_folder():
    return Path(os.environ["CRYOBOX_STATE_DIR"])


@pytest.fixture(scope="session")
def cryobox():
    """`cryobox(*arguments, input="")` runs a command that must succeed, and returns its output."""
    return run_cryobox


@pytest.fixture
def sandbox():
    sandbox = Sandbox.create(timeout=600)
    yield sandbox
    sandbox.kill()


@pytest.fixture(scope="session")
def restart_daemon(state_folder):
    """`restart_daemon()` stops the daemon and starts it again. With `kill=True`, by SIGKILL."""

    def restart(kill=False):
        if kill:
            pid = int((state_folder / "daemon.pid").read_text())
            daemon = os.pidfd_open(pid)
            signal.pidfd_send_signal(daemon, signal.SIGKILL)
            select.select([daemon], [], [])
            os.close(daemon)
        else:
            run_cryobox("stop")
        run_cryobox("e2b", "env")

    return restart


@pytest.fixture(scope="session")
def other_key():
    """The API key of another owner."""
    yield run_cryobox("token", "create", "other", "--replace").strip()
    run_cryobox("token", "rm", "other", "--kill")


@pytest.fixture(scope="session")
def has_sudo():
    """Whether this runsc honours set-user-id programs, which Debian's does not."""
    flags = subprocess.run([os.environ["CRYOBOX_RUNSC"], "flags"], capture_output=True)
    return b"allow-suid" in flags.stdout + flags.stderr


@pytest.fixture(scope="session")
def hibernate():
    """`hibernate(sandbox)` does what some idle minutes would."""

    def hibernate(sandbox):
        arguments = {"sandbox_id": sandbox.sandbox_id, "hibernate": True}
        run_cryobox("call", "updateSandbox", json.dumps(arguments))

    return hibernate
