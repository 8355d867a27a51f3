"""Commands and terminals."""

import hashlib
import time

import pytest
from e2b import CommandExitException, InvalidArgumentException, PtySize, TimeoutException

WAIT_FOR_GO = "until [ -e /tmp/go ]; do sleep 0.05; done"


def output_of(handle, until):
    text = ""
    for stdout, _, pty in handle:
        text += stdout or (pty or b"").decode()
        if until in text:
            return text
    raise AssertionError(f"{until!r} is not in {text!r}")


def test_a_pid_is_the_one_that_programs_see(sandbox):
    for _ in range(20):
        handle = sandbox.commands.run("echo $$", background=True)
        assert handle.wait().stdout == f"{handle.pid}\n"


def test_a_failure_has_its_code_and_its_output(sandbox):
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("echo out; echo err >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stdout, failure.value.stderr) == (
        3,
        "out\n",
        "err\n",
    )
    with pytest.raises(InvalidArgumentException, match="nowhere"):
        sandbox.commands.run("true", cwd="/nowhere")


def test_a_login_shell_keeps_the_path_and_reads_the_newest_profile(sandbox):
    path = sandbox.commands.run("echo $PATH", envs={"PATH": "/my tools:/usr/bin"}).stdout.strip()
    assert path.endswith(":/my tools:/usr/bin")
    for _ in range(3):
        found = sandbox.commands.run("echo $PATH $E2B_SANDBOX_ID ${BASH_ENV-}$(id -un)").stdout
        assert "/home/user/.local/bin" in found
        assert found.endswith(f" {sandbox.sandbox_id} user\n")
    sandbox.files.write(".profile", "export BY=upload PATH=/first:$PATH")
    assert sandbox.commands.run("echo $BY ${PATH%%:*}").stdout == "upload /first\n"
    sandbox.commands.run("echo export BY=command >.profile")
    assert sandbox.commands.run("echo $BY").stdout == "command\n"
    sandbox.run_code("open('.profile', 'w').write('export BY=cell')")
    assert sandbox.commands.run("echo $BY").stdout == "cell\n"


def test_a_line_may_be_longer_than_an_argument(sandbox):
    assert sandbox.commands.run(f"wc -c <<< {'x' * 300_000}").stdout == "300001\n"


def test_a_large_output_arrives_whole_however_slowly_it_is_read(sandbox):
    handle = sandbox.commands.run("seq 3000000", background=True)
    time.sleep(1)
    expected = "".join(f"{n}\n" for n in range(1, 3_000_001))
    digest = hashlib.sha256(handle.wait().stdout.encode()).hexdigest()
    assert digest == hashlib.sha256(expected.encode()).hexdigest()


def test_a_timeout_ends_the_process(sandbox):
    handle = sandbox.commands.run("sleep 1000", background=True, timeout=1)
    with pytest.raises(TimeoutException):
        handle.wait()
    sandbox.commands.run(f"while kill -0 {handle.pid}; do sleep 0.05; done")


def test_each_reader_gets_the_output(sandbox):
    first = sandbox.commands.run(f"{WAIT_FOR_GO}; echo done", background=True)
    second = sandbox.commands.connect(first.pid)
    assert [it.args[-1] for it in sandbox.commands.list()] == [f"{WAIT_FOR_GO}; echo done"]
    sandbox.files.write("/tmp/go", "")
    assert first.wait().stdout == second.wait().stdout == "done\n"
    assert sandbox.commands.list() == []


def test_what_a_process_wrote_while_nobody_read_is_kept(sandbox, restart_daemon):
    line = f"{WAIT_FOR_GO}; echo late; touch /tmp/done; exit 7"
    handle = sandbox.commands.run(line, background=True, timeout=0)
    restart_daemon(kill=True)
    sandbox.commands.run("touch /tmp/go; until [ -e /tmp/done ]; do sleep 0.05; done")
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.connect(handle.pid).wait()
    assert (failure.value.exit_code, failure.value.stdout) == (7, "late\n")


def test_a_process_is_reached_again_after_a_restart(sandbox, restart_daemon):
    pid = sandbox.commands.run("cat", background=True, stdin=True, timeout=0).pid
    restart_daemon()
    handle = sandbox.commands.connect(pid)
    handle.send_stdin("still here")
    handle.close_stdin()
    assert handle.wait().stdout == "still here"


def test_a_stream_lets_its_sandbox_hibernate_and_goes_on_afterwards(sandbox, cryobox, hibernate):
    handle = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    handle.send_stdin("before ")
    hibernate(sandbox)
    time.sleep(0.5)
    assert "hibernated" in cryobox("ls")
    handle.send_stdin("after")
    handle.close_stdin()
    assert handle.wait().stdout == "before after"


def test_input_can_be_streamed(sandbox):
    handle = sandbox.commands.run("wc -c", background=True, stdin=True)
    sandbox.commands.stream_input(handle.pid, (b"x" * 100_000 for _ in range(30)))
    handle.close_stdin()
    assert handle.wait().stdout == "3000000\n"


def test_a_terminal_can_be_resized_left_and_killed(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), envs={"PATH": "/mine:/usr/bin"})
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=111))
    sandbox.pty.send_stdin(terminal.pid, b"stty size\n")
    output_of(terminal, "30 111")
    terminal.disconnect()
    again = sandbox.pty.connect(terminal.pid)
    sandbox.pty.send_stdin(terminal.pid, b"echo $PATH\n")
    output_of(again, "/mine:/usr/bin")
    assert sandbox.pty.kill(terminal.pid)
    assert not sandbox.pty.kill(terminal.pid)


def test_unread_output_is_whole_after_a_pause(sandbox):
    handle = sandbox.commands.run("yes | head -c 30000000", background=True, timeout=0)
    time.sleep(1)
    sandbox.pause()
    sandbox.connect()
    time.sleep(2)
    done = handle.wait()
    assert (len(done.stdout), done.stderr) == (30_000_000, "")


def test_a_profile_runs_in_the_commands_folder_and_may_leave_it(sandbox):
    sandbox.files.write(".bash_profile", "export FROM=$PWD; cd /tmp")
    for cwd in ["/home/user", "/home/user", "/usr", "/usr"]:
        assert sandbox.commands.run("echo $FROM $PWD", cwd=cwd).stdout == f"{cwd} /tmp\n"
