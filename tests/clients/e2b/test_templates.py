"""Templates: builds, their cache and logs, tags, and start commands."""

import json
import os
import time
import uuid

import httpx
import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, wait_for_file, wait_for_port

API = os.environ["E2B_API_URL"]


@pytest.fixture
def name():
    name = f"t-{uuid.uuid4().hex[:8]}"
    yield name
    Template.delete(name)


def build(template, name, **options):
    lines = []
    Template.build(template, name, on_build_logs=lambda it: lines.append(it.message), **options)
    return lines


def output(template, command):
    with Sandbox.create(template) as sandbox:
        return sandbox.commands.run(command).stdout


def marked(text):
    return Template().from_base_image().run_cmd(f"echo {text} > mark")


def test_steps_belong_to_the_user_and_start_at_home(name, tmp_path, cryobox):
    (tmp_path / "app/sub").mkdir(parents=True)
    (tmp_path / "app/sub/a.txt").write_text("a")
    (tmp_path / "app/link").symlink_to("sub/a.txt")
    odd = 'it\'s "$(id)" `id` \\n'
    (tmp_path / "run 'me'").write_text("#!/bin/sh\necho ran")
    template = (
        Template(file_context_path=tmp_path)
        .from_template("base")
        .run_cmd("echo $(whoami) $PWD > first")
        .copy("app/*", "app")
        .copy("run 'me'", "/opt/bin/tool", user="root", mode=0o755)
        .set_envs({"PATH": "/opt/bin:$PATH", "ODD": odd})
        .set_workdir("/srv/work")
        .run_cmd("tool > tool.out")
        .run_cmd("whoami > /second", user="root")
    )
    build(template, name, cpu_count=1, memory_mb=512)
    with Sandbox.create(name) as sandbox:

        def run(command):
            return sandbox.commands.run(command).stdout

        assert run("cat ~/first /second tool.out; whoami; pwd") == (
            "user /home/user\nroot\nran\nuser\n/srv/work\n"
        )
        assert run("stat -c %U ~/app/sub/a.txt /opt/bin/tool; readlink ~/app/link") == (
            "user\nroot\nsub/a.txt\n"
        )
        assert run('printf %s "$ODD"') == odd
        assert run("tool") == "ran\n"
        info = sandbox.get_info()
        assert (info.cpu_count, info.memory_mb, info.template_id) == (1, 512, name)
    assert f"{name}:default" in cryobox("image", "ls")


def test_a_dockerfile_builds_on_an_image_that_lacks_the_user(name, tmp_path, cryobox):
    (tmp_path / "Dockerfile").write_text("FROM python\nRUN userdel user && rm -r /home/user\n")
    cryobox("image", "build", "-t", "plain:1", str(tmp_path))
    (tmp_path / "data").write_text("copied\n")
    dockerfile = "FROM plain:1\nWORKDIR /app\nCOPY data .\nRUN whoami > builder\n"
    build(Template(file_context_path=tmp_path).from_dockerfile(dockerfile), name)
    shown = output(name, "cat data builder; whoami; touch ~/own; echo ~; pwd")
    assert shown.split() == ["copied", "root", "user", "/home/user", "/app"]
    build(Template().from_template(name).set_user("dev").run_cmd("touch ~/own"), name)
    assert output(name, "stat -c %U ~/own; pwd").split() == ["dev", "/app"]


def test_steps_and_uploads_are_cached_until_one_is_forced(name, tmp_path):
    (tmp_path / "data").write_text(name)

    def stamps(force):
        template = Template(file_context_path=tmp_path).from_base_image().copy("data", "data")
        template.run_cmd("date +%N > a")
        if force:
            template.skip_cache()
        lines = build(template.run_cmd("date +%N > b; echo printed"), name)
        return output(name, "cat a b").split(), lines

    (first, lines), (second, again), (third, _) = stamps(False), stamps(False), stamps(True)
    assert "printed" in lines and "printed" not in again
    assert any("Skipping upload" in line for line in again)
    assert first == second and first[0] == third[0] and first[1] != third[1]


def test_a_failed_build_names_its_step_and_changes_nothing(name):
    build(marked("old"), name)
    failing = marked("new").run_cmd("echo the cause; exit 3")
    info = Template.build_in_background(failing, name)
    while (status := Template.get_build_status(info)).status.value == "building":
        time.sleep(0.1)
    assert status.reason.step == "2"
    assert "code 3" in status.reason.message and "  the cause" in status.reason.message
    for template, cause in [
        (marked("new").set_start_cmd("exit 4", wait_for_file("/never")), "exited with code 4"),
        (Template().from_template("missing"), "'missing' not found"),
        (Template().from_base_image().run_cmd("true", user="nobody2"), "invalid username"),
        (Template().from_aws_registry("image", "id", "key", "region"), "does not support"),
    ]:
        with pytest.raises(BuildException, match=cause):
            build(template, name)
    assert output(name, "cat mark") == "old\n"


def test_tags_name_builds(name):
    first = Template.build(marked("one"), f"{name}:v1")
    with pytest.raises(Exception, match="not found"):
        Sandbox.create(name)
    Template.build(marked("two"), name, tags=["default", "v2"])
    assert Template.assign_tags(f"{name}:v1", ["latest", "stable"]).build_id == first.build_id
    Template.remove_tags(name, "v1")
    assert {it.tag for it in Template.get_tags(name)} == {"default", "latest", "stable", "v2"}
    for tag, mark in [("", "two\n"), (":latest", "one\n"), (f":{first.build_id}", "one\n")]:
        assert output(name + tag, "cat mark") == mark
    assert Template.get_info(name).build_count == 2
    assert Template.list_builds(name, tags=["stable"]).next_items()[0].build_id == first.build_id
    assert [name] in [it.names for it in Template.list().next_items()]
    assert Template.delete(name) and not Template.exists(name) and not Template.delete(name)


def test_a_start_command_is_running_in_each_sandbox_even_after_a_restart(name, restart_daemon):
    def snapshots():
        return {it.snapshot_id for it in Sandbox.list_snapshots().next_items()}

    before, start = snapshots(), "date +%N > started; python3 -m http.server 8000"
    template = Template().from_base_image().set_start_cmd(start, wait_for_port(8000))
    info = Template.build(template, name)
    started = output(name, "curl -sS localhost:8000/started")
    restart_daemon()
    assert output(name, "curl -sS localhost:8000/started") == started
    assert Template.get_build_status(info).status.value == "ready"

    (snapshot,) = snapshots() - before
    Sandbox.delete_snapshot(snapshot)
    assert output(name, "curl -sS localhost:8000/started") != started
    Template.delete(name)
    assert snapshots() == before


def test_another_owner_gets_nothing(name, other_key):
    info = Template.build(marked("private"), name)
    assert not Template.exists(name, api_key=other_key)
    assert not Template.delete(name, api_key=other_key)
    for attempt in [
        lambda: Sandbox.create(name, api_key=other_key),
        lambda: Template.get_build_status(info, api_key=other_key),
        lambda: Template.assign_tags(name, "mine", api_key=other_key),
        lambda: Template.build(Template().from_template(name), "copy", api_key=other_key),
    ]:
        with pytest.raises(Exception, match="not found|no such build"):
            attempt()
    assert httpx.get(f"{API}/templates/{name}/tags").status_code == 401


def test_an_upload_needs_its_own_signature(name):
    key = {"X-API-Key": os.environ["E2B_API_KEY"]}
    url = httpx.get(f"{API}/templates/{name}/files/abc", headers=key).json()["url"]
    for forged in [url.split("?")[0], url.replace("/abc", "/abd"), url.replace("res=", "res=1")]:
        assert httpx.put(forged, content=bytes(1024)).status_code == 401
    assert httpx.put(url, content=b"no tarball").status_code == 400
    assert httpx.put(url, content=bytes(1024)).status_code == 200


def test_a_template_takes_the_name_of_no_image_and_gives_its_own_to_no_snapshot(name, cryobox):
    with Sandbox.create() as sandbox:
        asked = {"name": f"{name}:mine", "sandbox_id": sandbox.sandbox_id}
        cryobox("call", "createImage", json.dumps(asked))
        with pytest.raises(BuildException, match="is no template"):
            build(marked("one"), f"{name}:mine")
        build(marked("one"), name)
        with pytest.raises(SandboxException, match="a template has that name"):
            sandbox.create_snapshot(name=name)
    cryobox("image", "rm", f"{name}:mine")
