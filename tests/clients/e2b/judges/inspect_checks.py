"""Inspect's checks of a sandbox provider, through its adapter for E2B."""

import pytest
import pytest_asyncio
from e2b import AuthenticationException, InvalidArgumentException
from inspect_ai.util._sandbox.self_check import *  # noqa: F403
from inspect_sandboxes.e2b._e2b import E2BSandboxEnvironment as Provider

pytestmark = pytest.mark.asyncio(loop_scope="module")

# Three checks make an account with adduser, which the image lacks. The name comes last.
ADDUSER = '#!/bin/bash\n[[ $1 == --help ]] || useradd --create-home "${!#}"\n'

AS_ROOT = AssertionError, "the adapter reads and writes as root, whom no mode keeps out"
NO_USER = TypeError, "the adapter's read_file and write_file take no user"

# Each of these must fail, and with this exception.
FAILURES = {
    # The adapter's own tests expect these to fail on E2B.
    "test_read_file_not_allowed": AS_ROOT,
    "test_write_binary_file_without_permissions": AS_ROOT,
    "test_write_text_file_without_permissions": AS_ROOT,
    "test_exec_permission_error": (AssertionError, "the adapter returns bash's exit code 126"),
    "test_exec_timeout_not_raised_on_fast_signal_death": (
        AssertionError,
        "E2B's API gives the exit code -1 for a signal, not 143",
    ),
    "test_exec_as_nonexistent_user": (
        (AuthenticationException, InvalidArgumentException),
        "the adapter lets the SDK's exception through",
    ),
    # These are newer than the adapter, and fail before they reach any server.
    "test_read_file_as_user": NO_USER,
    "test_write_file_as_user": NO_USER,
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_environment():
    await Provider.task_init("checks", None)
    environments = await Provider.sample_init("checks", None, {})
    environment = environments["default"]
    await environment.write_file("/usr/local/bin/adduser", ADDUSER)
    await environment.exec(["chmod", "+x", "/usr/local/bin/adduser"])
    yield environment
    await Provider.sample_cleanup("checks", None, environments, interrupted=False)
    await Provider.task_cleanup("checks", None, cleanup=True)


@pytest.fixture
def sandbox_env(request, shared_environment):
    if failure := FAILURES.get(request.node.name):
        request.applymarker(pytest.mark.xfail(raises=failure[0], reason=failure[1]))
    return shared_environment
