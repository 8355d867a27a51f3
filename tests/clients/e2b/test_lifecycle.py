"""Timeouts, pauses, copies, lists and network rules."""

import json
import os
import signal
import time

import pytest
from e2b import SandboxException, SandboxNotFoundException, SandboxQuery, SandboxState
from e2b_code_interpreter import Sandbox


def await_end_of_run(sandbox):
    for _ in range(600):
        if not sandbox.is_running():
            return
        time.sleep(0.1)
    raise AssertionError("it still runs")


def test_a_timeout_ends_a_sandbox(sandbox):
    sandbox.set_timeout(1)
    await_end_of_run(sandbox)
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()


def test_a_pause_keeps_memory_through_a_restart_until_it_is_resumed(restart_daemon, cryobox):
    with Sandbox.create(lifecycle={"on_timeout": "pause"}) as sandbox:
        sandbox.run_code("x = 5")
        sandbox.set_timeout(0)
        await_end_of_run(sandbox)
        restart_daemon()
        assert sandbox.get_info().state == SandboxState.PAUSED
        with pytest.raises(SandboxException, match="paused"):
            sandbox.commands.run("true")
        assert "hibernated" in cryobox("ls")
        assert sandbox.connect().run_code("x").text == "5"


def test_a_sandbox_can_resume_by_itself():
    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        assert sandbox.pause()
        assert not sandbox.pause()
        assert sandbox.commands.run("echo awake").stdout == "awake\n"
        info = sandbox.get_info()
        assert info.state == SandboxState.RUNNING
        assert 0 < info.end_at.timestamp() - time.time() <= 300


def test_a_pause_without_memory_keeps_the_files(sandbox):
    sandbox.run_code("x = open('kept', 'w').write('text')")
    sandbox.pause(mode="filesystem")
    assert sandbox.connect().files.read("kept") == "text"
    assert sandbox.run_code("x").error.name == "NameError"


def test_forks_and_snapshots_have_the_memory(sandbox):
    sandbox.run_code("x = 5")
    snapshot = sandbox.create_snapshot(name="five")
    for copy in [*sandbox.fork(count=2), Sandbox.create("five")]:
        with copy:
            assert copy.run_code("x += 1; x").text == "6"
    assert [it.snapshot_id for it in Sandbox.list_snapshots().next_items()] == [
        snapshot.snapshot_id
    ]
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)


def test_a_sandbox_from_the_command_line_is_never_given_an_end(cryobox):
    made = cryobox("create").strip()
    with Sandbox.connect(made) as sandbox:
        sandbox.pause()
        assert sandbox.connect().commands.run("id -un").stdout == "root\n"
        assert sandbox.get_info().end_at.year == 9999


def test_a_list_is_filtered_and_paged():
    metadata = {"a key": "50% & more=ü"}
    with Sandbox.create(metadata=metadata) as one, Sandbox.create(metadata=metadata) as two:
        pages = Sandbox.list(SandboxQuery(metadata=metadata), limit=1)
        ids = [it.sandbox_id for _ in range(2) for it in pages.next_items()]
        assert (ids, pages.has_next) == ([two.sandbox_id, one.sandbox_id], False)
        assert Sandbox.list(SandboxQuery(metadata={"a key": "other"})).next_items() == []


def test_a_repeated_creation_makes_one_sandbox():
    with Sandbox.create(idempotency_key="once") as sandbox:
        assert Sandbox.create(idempotency_key="once").sandbox_id == sandbox.sandbox_id


def test_metrics_show_what_is_used(sandbox):
    sandbox.run_code("held = bytearray(b'x' * (200 << 20))")
    (sample,) = sandbox.get_metrics()
    assert 200 << 20 < sample.mem_used < sample.mem_total


def test_network_rules_become_the_sandboxs_policy(sandbox, cryobox):
    def policy():
        asked = json.dumps({"sandbox_id": sandbox.sandbox_id})
        (found,) = json.loads(cryobox("call", "listSandboxes", asked))["sandboxes"]
        return [found.get(key) or None for key in ["network", "allow_hosts", "deny_hosts"]]

    sandbox.update_network({"deny_out": ["0.0.0.0/0"], "allow_out": ["example.com"]})
    assert policy() == ["allowlist", ["example.com"], None]
    sandbox.update_network({"deny_out": ["192.0.2.0/24"]})
    assert policy() == ["public", None, ["192.0.2.0/24"]]
    sandbox.update_network({"allow_internet_access": False})
    assert policy() == ["none", None, None]
    with pytest.raises(SandboxException, match="does not support network.egressProxy"):
        sandbox.update_network({"egress_proxy": {"address": "example.com:1080"}})


def test_a_connect_that_fails_leaves_the_sandbox_paused(sandbox):
    sandbox.pause()
    with pytest.raises(SandboxException):
        sandbox.connect(timeout=1, on_resume={"memory_mb": 1 << 40})
    with pytest.raises(SandboxException, match="3600"):
        sandbox.set_paused_retention(0)
    assert sandbox.get_info().state == SandboxState.PAUSED


def test_a_pause_that_a_call_has_held_up_happens_afterwards(cryobox):
    with Sandbox.create(lifecycle={"on_timeout": "pause"}) as sandbox:
        sandbox.commands.run("sleep 1000", background=True, timeout=0)
        sandbox.set_timeout(3)
        cryobox("exec", sandbox.sandbox_id, "sleep", "5")
        for _ in range(600):
            if "hibernated" in cryobox("ls"):
                break
            time.sleep(0.1)
        assert sandbox.get_info().state == SandboxState.PAUSED
        assert "hibernated" in cryobox("ls")


def test_the_next_command_after_a_crash_says_what_was_lost(sandbox, state_folder):
    sandbox.run_code("x = 5")
    instances = state_folder / "private/sandboxes"
    (pid_file,) = instances.glob(f"{sandbox.sandbox_id}*/pid")
    os.kill(int(pid_file.read_text()), signal.SIGKILL)
    for _ in range(600):
        if not pid_file.exists():
            break
        time.sleep(0.1)
    assert sandbox.commands.run("true").stderr.startswith("cryobox: ")
    assert sandbox.commands.run("true").stderr == ""
