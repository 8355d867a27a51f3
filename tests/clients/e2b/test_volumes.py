"""Volumes, and their files."""

import io
import uuid

import pytest
from e2b import NotFoundException, Sandbox, Volume


@pytest.fixture
def volume():
    volume = Volume.create(f"v-{uuid.uuid4().hex[:8]}")
    yield volume
    Volume.destroy(volume.volume_id)


def test_files_are_written_listed_changed_and_removed(volume):
    large = bytes(range(256)) * 40_000
    assert volume.write_file("/a/b/large", io.BytesIO(large), force=True).size == len(large)
    assert b"".join(volume.read_file("a/b/large", format="stream")) == large
    volume.write_file("/é x", "one")
    with pytest.raises(Exception, match="set force"):
        volume.write_file("/é x", "two")
    volume.write_file("/é x", "three", force=True, mode=0o600)
    assert volume.read_file("/é x") == "three"
    with pytest.raises(NotFoundException):
        volume.make_dir("/c/d")
    assert volume.make_dir("/c/d", force=True, uid=7).uid == 7
    assert [it.path for it in volume.list("/")] == ["/a", "/c", "/é x"]
    assert [it.path for it in volume.list("/a", depth=2)] == ["/a/b", "/a/b/large"]
    changed = volume.update_metadata("/é x", gid=9, mode=0o640)
    assert (changed.uid, changed.gid, changed.mode) == (1000, 9, 0o640)
    volume.remove("/a")
    assert not volume.exists("/a") and volume.exists("/")


def test_a_sandbox_shares_the_files_and_they_survive_a_restart(volume, restart_daemon):
    volume.write_file("/in/given", "given\n", force=True)
    with Sandbox.create(volume_mounts={"/data": volume}) as sandbox:
        sandbox.commands.run("cd /data; echo more >> in/given; echo made > made")
        assert volume.read_file("/in/given") == "given\nmore\n"
        volume.write_file("/made", "replaced", force=True)
        assert sandbox.files.read("/data/made") == "replaced"
        with pytest.raises(Exception, match="in use"):
            Volume.destroy(volume.volume_id)
    restart_daemon()
    assert volume.read_file("/made") == "replaced"
    assert volume.name in [it.name for it in Volume.list()]


def test_no_path_leads_out_of_the_volume(volume, tmp_path):
    (tmp_path / "outside").write_text("the host's")
    with Sandbox.create(volume_mounts={"/data": volume}) as sandbox:
        up = "../" * 20
        sandbox.commands.run(f"cd /data; ln -s {tmp_path} direct; ln -s {up}{tmp_path} climbing")
    assert volume.get_info("/direct").target == str(tmp_path)
    for folder in ["/direct", "/climbing", f"{up}{tmp_path}"]:
        for attempt in [volume.read_file, volume.remove, lambda it: volume.write_file(it, "x")]:
            with pytest.raises(NotFoundException):
                attempt(f"{folder}/outside")
        with pytest.raises(NotFoundException):
            volume.update_metadata(folder, mode=0o777)
    volume.remove("/direct")
    assert (tmp_path / "outside").read_text() == "the host's"


def test_a_name_is_taken_once(volume):
    with pytest.raises(Exception, match="already"):
        Volume.create(volume.name)


def test_only_its_own_token_opens_a_volume(volume, other_key):
    volume.write_file("/private", "x")
    with pytest.raises(NotFoundException):
        Volume.connect(volume.volume_id, api_key=other_key)
    assert not Volume.destroy(volume.volume_id, api_key=other_key)
    theirs = Volume.create(volume.name, api_key=other_key)
    for token in [theirs.token, other_key, "none"]:
        with pytest.raises(Exception, match="not this volume's token"):
            volume.read_file("/private", token=token)
    Volume.destroy(theirs.volume_id, api_key=other_key)
    assert Volume.connect(volume.volume_id).read_file("/private") == "x"
