"""Calls every tool through the official SDK, which checks each result against its schema."""

import asyncio
import os
import sys
from pathlib import Path

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client


async def main(program, mode):
    settings = {name: value for name, value in os.environ.items() if name.startswith("CRYOBOX_")}
    server = StdioServerParameters(command=program, args=["mcp"], env=settings)
    if program.startswith("http:"):
        headers = {"Authorization": f"Bearer {os.environ['TOKEN']}"}
        http = httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False)
        server = streamable_http_client(program, http_client=http)
    async with Client(server, mode=mode) as client:
        assert (client.protocol_version == "2026-07-28") == (mode != "legacy")
        unused = {tool.name for tool in (await client.list_tools()).tools}

        async def call(tool, **arguments):
            unused.discard(tool)
            result = await client.call_tool(tool, arguments)
            assert not result.is_error, result
            return result.structured_content

        box = {"sandbox_id": (await call("createSandbox", metadata={"by": mode}))["sandbox_id"]}
        await call("writeSandboxFiles", **box, file_list=[{"save_path": "n", "content": "6"}])
        await call("runCode", **box, code="n = int(open('n').read())")
        assert (await call("runCode", **box, code="n * 7"))["value"] == "42"
        assert (await call("runCommand", **box, cmd="seq 99999"))["truncated"]

        job = {"job_id": (await call("runCommand", **box, cmd="cat", background=True))["job_id"]}
        assert len((await call("listSandboxes"))["sandboxes"][0]["jobs"]) == 1
        await call("controlJob", **box, **job, stdin="hello", close_stdin=True)
        assert (await call("readJob", **box, **job))["stdout"] == "hello"

        assert (await call("listSandboxFiles", **box, path="n"))["paths"][0]["path_type"] == "file"
        download = (await call("downloadSandboxFiles", **box, path="n"))["files"][0]
        assert Path(download["host_path"]).read_text() == "6"
        direct = await call("directRunCode", code="open('f', 'w').write('abc')", is_download=True)
        assert direct["download"]["size"] == 3

        await call("editSandboxFile", **box, path="n", old_text="6", new_text="7")
        assert (await call("readSandboxFile", **box, path="n"))["content"] == "7"
        assert "python" in [image["name"] for image in (await call("listImages"))["images"]]
        chart = "import matplotlib.pyplot as plt; plt.plot([1, 2]);"
        shown = await client.call_tool("runCode", {**box, "code": chart})
        assert [block.type for block in shown.content] == ["text", "image"]

        assert (await call("exposePort", **box, port=8000))["host_port"] > 0
        snapshot = {"snapshot_id": (await call("createSnapshot", **box))["snapshot_id"]}
        await call("runCode", **box, code="n = 0")
        assert (await call("updateSandbox", **box, hibernate=True))["state"] == "hibernated"
        await call("restoreSnapshot", **box, **snapshot)
        assert (await call("runCode", **box, code="n"))["value"] == "6"
        assert len((await call("listSnapshots"))["snapshots"]) == 1
        assert "expires_at" in await call("updateSnapshot", **snapshot, max_alive_time=600)
        await call("deleteSnapshot", **snapshot)

        failed = await call("createImage", name="mine", dockerfile="FROM base\nEXPOSE web")
        assert "line 2" in failed["error"]

        await call("killSandbox", **box)
        assert (await call("listSandboxes", **box))["sandboxes"][0]["end_reason"] == "killed"
        ended = await client.call_tool("runCode", {**box, "code": "1"})
        assert ended.is_error and ended.content[0].text.startswith("ended: ")
        assert not unused, unused
    print("every tool worked")


asyncio.run(main(*sys.argv[1:]))
