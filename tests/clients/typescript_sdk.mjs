// Drives the server through the SDK that most hosts embed.

import assert from "node:assert/strict";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const env = Object.fromEntries(
  Object.entries(process.env).filter(([name]) => name.startsWith("CRYOBOX_")),
);
const client = new Client({ name: "test", version: "0" });
await client.connect(new StdioClientTransport({ command: process.argv[2], args: ["mcp"], env }));
// From here on, the SDK checks each result against its tool's schema.
await client.listTools();

async function call(name, args, options) {
  const result = await client.callTool({ name, arguments: args }, undefined, options);
  assert.ok(!result.isError, result.content[0].text);
  return result.structuredContent;
}

const { sandbox_id } = await call("createSandbox", {});
await call("runCode", { sandbox_id, code: "n = 6" });
await assert.rejects(call("runCode", { sandbox_id, code: "while True: pass" }, { timeout: 500 }));
assert.equal((await call("runCode", { sandbox_id, code: "n * 7" })).value, "42");

const flood = await call("runCommand", {
  sandbox_id,
  cmd: "yes '\"' | head -c 9000000",
  max_output_bytes: 4194304,
});
assert.ok(flood.truncated);
await call("writeSandboxFiles", { sandbox_id, file_list: [{ save_path: "f", content: "abc" }] });
assert.equal((await call("downloadSandboxFiles", { sandbox_id, path: "f" })).files[0].size, 3);

await call("killSandbox", { sandbox_id });
await assert.rejects(call("runCode", { sandbox_id, code: "1" }), /ended: /);
await client.close();
console.log("all calls worked");
