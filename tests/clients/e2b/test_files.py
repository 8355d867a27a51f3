"""Files, and watching them."""

import asyncio
import io
import random
import time

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    SandboxException,
)


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}])
@pytest.mark.parametrize("size", [0, 1 << 20, (3 << 20) + 1])
def test_bytes_come_back_as_they_went(sandbox, options, size):
    data = random.Random(size).randbytes(size)
    written = sandbox.files.write("a b/ü.bin", io.BytesIO(data), **options)
    assert written.path == "/home/user/a b/ü.bin"
    assert sandbox.files.read(written.path, format="bytes") == data


def test_entries_are_made_described_moved_and_removed(sandbox):
    assert sandbox.files.make_dir("top/inner")
    assert not sandbox.files.make_dir("top/inner")
    files = [{"path": "top/one", "data": "1"}, {"path": "top/two", "data": "22"}]
    sandbox.files.write_files(files, metadata={"by": "test"})
    moved = sandbox.files.rename("top/two", "top/new/three")
    assert (moved.size, moved.owner, moved.permissions) == (2, "user", "-rw-r--r--")
    assert moved.metadata == {"by": "test"}
    assert [(it.name, it.type) for it in sandbox.files.list("top", depth=2)] == [
        ("inner", FileType.DIR),
        ("new", FileType.DIR),
        ("three", FileType.FILE),
        ("one", FileType.FILE),
    ]
    sandbox.files.remove("top")
    assert not sandbox.files.exists("top")


def test_a_refusal_says_why_and_changes_nothing(sandbox):
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("missing")
    with pytest.raises(InvalidArgumentException, match="directory"):
        sandbox.files.read("/tmp")
    with pytest.raises(SandboxException, match="not a regular file"):
        sandbox.files.write("/tmp", "text")
    with pytest.raises(InvalidArgumentException, match="path"):
        sandbox.files.remove("")


def test_a_file_can_go_anywhere_and_is_its_users(sandbox):
    sandbox.files.make_dir("/workspace")
    sandbox.files.write("/app/inner/file", "text")
    made = ["/workspace", "/app", "/app/inner", "/app/inner/file"]
    assert {sandbox.files.get_info(path).owner for path in made} == {"user"}
    sandbox.files.write("/etc/mine", "text", user="root")
    assert sandbox.files.get_info("/etc/mine").owner == "root"


def test_a_signed_url_opens_only_what_it_was_signed_for(sandbox):
    upload = sandbox.upload_url("signed.txt")
    assert httpx.post(upload, files={"file": b"text"}).status_code == 200
    download = sandbox.download_url("signed.txt", use_signature_expiration=600)
    assert httpx.get(download).text == "text"
    expired = sandbox.download_url("signed.txt", use_signature_expiration=-600)
    for url in [upload, expired, download.replace("signed.txt", "other"), download + "0"]:
        assert httpx.get(url).status_code == 401


def test_a_watcher_keeps_its_events_through_a_hibernation(sandbox, hibernate):
    sandbox.files.make_dir("watched")
    watcher = sandbox.files.watch_dir("watched", recursive=True)
    sandbox.commands.run("mkdir -p watched/a/b")
    hibernate(sandbox)
    sandbox.files.write("watched/a/b/new", "text")
    sandbox.files.remove("watched/a/b/new")
    events = [(it.type.value, it.name) for it in watcher.get_new_events()]
    assert events[0] == ("create", "a")
    assert events[-4:] == [(kind, "a/b/new") for kind in ["create", "chmod", "write", "remove"]]
    assert watcher.get_new_events() == []


def test_a_watching_stream_lets_its_sandbox_sleep_and_misses_nothing(sandbox, cryobox, hibernate):
    async def watch():
        same, events = await AsyncSandbox.connect(sandbox.sandbox_id), asyncio.Queue()
        handle = await same.files.watch_dir("/tmp", on_event=events.put_nowait, timeout=0)
        for number in range(20):
            if number == 10:
                while "paused" not in cryobox("ls"):
                    time.sleep(0.05)
                hibernate(sandbox)
            await same.files.make_dir(f"/tmp/{number}")
            assert (await asyncio.wait_for(events.get(), 60)).name == str(number)
        await handle.stop()

    asyncio.run(watch())


def test_a_large_folder_is_listed(sandbox):
    sandbox.commands.run("mkdir /dev/shm/many; cd /dev/shm/many; seq 9000 | xargs touch")
    assert len(sandbox.files.list("/dev/shm/many")) == 9000
