"""What most programs do. It runs with the newest SDKs and older ones, on one port and by domain."""

import os
from importlib.metadata import version

import httpx
import pytest
from e2b import CommandExitException, NotFoundException, SandboxState
from e2b_code_interpreter import AsyncSandbox, Sandbox

BY_DOMAIN = "E2B_DOMAIN" in os.environ
# The older interpreter ignores E2B_SANDBOX_URL.
RUNS_CODE = BY_DOMAIN or version("e2b-code-interpreter") != "2.8.1"

SERVE = "echo served >index.html; python3 -m http.server 8000"
AWAIT_SERVER = "until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.05; done"


def url_of(sandbox, port):
    return f"{'https' if BY_DOMAIN else 'http'}://{sandbox.get_host(port)}"


def test_a_sandbox_is_listed_until_it_is_killed(cryobox):
    sandbox = Sandbox.create(metadata={"purpose": "basics"}, envs={"COLOUR": "blue"})
    assert sandbox.is_running()
    assert sandbox.commands.run("echo $COLOUR").stdout == "blue\n"
    listed = [(it.sandbox_id, it.metadata) for it in Sandbox.list().next_items()]
    assert listed == [(sandbox.sandbox_id, {"purpose": "basics"})]
    assert cryobox("ls", "-q").split() == [sandbox.sandbox_id]

    assert sandbox.kill()
    assert not sandbox.is_running()
    assert Sandbox.list().next_items() == []
    with pytest.raises(NotFoundException):
        Sandbox.connect(sandbox.sandbox_id)


def test_commands_and_files(sandbox):
    sandbox.files.write("notes/a.txt", "héllo")
    streamed = []
    result = sandbox.commands.run("whoami; cat ~/notes/a.txt", on_stdout=streamed.append)
    assert result.stdout == "".join(streamed) == "user\nhéllo"
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run(r"printf '\0\377' >notes/b; echo no >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stderr) == (3, "no\n")
    assert sandbox.files.read("notes/b", format="bytes") == b"\0\xff"
    assert [it.name for it in sandbox.files.list("notes")] == ["a.txt", "b"]
    sandbox.files.remove("notes")
    with pytest.raises(NotFoundException):
        sandbox.files.read("notes/a.txt")


def test_a_server_is_reached_at_its_host_and_outlives_a_pause(sandbox):
    server = sandbox.commands.run(SERVE, background=True)
    sandbox.commands.run(AWAIT_SERVER)
    server.disconnect()
    assert httpx.get(url_of(sandbox, 8000), timeout=60).text == "served\n"

    sandbox.pause()
    assert sandbox.get_info().state == SandboxState.PAUSED
    again = Sandbox.connect(sandbox.sandbox_id)
    assert again.get_info().state == SandboxState.RUNNING
    assert server.pid in [it.pid for it in again.commands.list()]
    assert httpx.get(url_of(again, 8000), timeout=60).text == "served\n"


async def test_commands_files_a_pause_and_a_server_with_asyncio():
    async with await AsyncSandbox.create() as sandbox:
        await sandbox.files.write("a.txt", "one")
        await sandbox.commands.run("echo ' two' >>a.txt")
        await sandbox.pause()
        again = await AsyncSandbox.connect(sandbox.sandbox_id)
        assert await again.files.read("a.txt") == "one two\n"

        server = await again.commands.run(SERVE, background=True)
        await again.commands.run(AWAIT_SERVER)
        async with httpx.AsyncClient(timeout=60) as client:
            assert (await client.get(url_of(again, 8000))).text == "served\n"
        assert await server.kill()
        with pytest.raises(CommandExitException):
            await server.wait()
    assert not await sandbox.is_running()


if RUNS_CODE:

    def test_code_keeps_its_variables_in_its_context_and_through_a_pause(sandbox):
        execution = sandbox.run_code("x = 6; print('set'); x * 7")
        assert (execution.text, "".join(execution.logs.stdout)) == ("42", "set\n")
        context = sandbox.create_code_context(cwd="/tmp")
        assert sandbox.run_code("x", context=context).error.name == "NameError"
        assert sandbox.run_code("import os; os.getcwd()", context=context).text == "/tmp"

        sandbox.pause()
        assert Sandbox.connect(sandbox.sandbox_id).run_code("x").text == "6"

    async def test_code_and_contexts_with_asyncio():
        async with await AsyncSandbox.create() as sandbox:
            context = await sandbox.create_code_context()
            lines = []
            await sandbox.run_code("x = 1; print(x)", context=context, on_stdout=lines.append)
            assert "".join(it.line for it in lines) == "1\n"
            assert (await sandbox.run_code("x + 1", context=context)).text == "2"
            assert (await sandbox.run_code("x")).error.name == "NameError"
