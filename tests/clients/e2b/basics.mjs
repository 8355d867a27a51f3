// What most programs do, with E2B's JavaScript SDKs.

import assert from "node:assert/strict";
import { Sandbox } from "@e2b/code-interpreter";
import { CommandExitError, NotFoundError } from "e2b";

const scheme = process.env.E2B_DOMAIN ? "https" : "http";
const served = async (sandbox) => (await fetch(`${scheme}://${sandbox.getHost(8000)}`)).text();

const sandbox = await Sandbox.create({ metadata: { purpose: "basics" }, envs: { COLOUR: "blue" } });
const [listed] = await Sandbox.list().nextItems();
assert.deepEqual([listed.sandboxId, listed.metadata], [sandbox.sandboxId, { purpose: "basics" }]);

await sandbox.files.write("notes/a.txt", "héllo");
let streamed = "";
const onStdout = (text) => {
  streamed += text;
};
const { stdout } = await sandbox.commands.run("echo $COLOUR; cat ~/notes/a.txt", { onStdout });
assert.deepEqual([stdout, streamed], ["blue\nhéllo", "blue\nhéllo"]);
await assert.rejects(
  sandbox.commands.run("printf '\\0\\377' >notes/b; exit 3"),
  (error) => error instanceof CommandExitError && error.exitCode === 3,
);
assert.deepEqual([...(await sandbox.files.read("notes/b", { format: "bytes" }))], [0, 255]);
const names = (await sandbox.files.list("notes")).map((entry) => entry.name);
assert.deepEqual(names, ["a.txt", "b"]);
await assert.rejects(sandbox.files.read("notes/c"), NotFoundError);

const execution = await sandbox.runCode("x = 6; print('set'); x * 7");
assert.deepEqual([execution.text, execution.logs.stdout.join("")], ["42", "set\n"]);
const context = await sandbox.createCodeContext();
assert.equal((await sandbox.runCode("x", { context })).error.name, "NameError");

const serve = "echo served >index.html; python3 -m http.server 8000";
const server = await sandbox.commands.run(serve, { background: true });
await sandbox.commands.run("until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.05; done");
await server.disconnect();
assert.equal(await served(sandbox), "served\n");

await sandbox.pause();
assert.equal((await sandbox.getInfo()).state, "paused");
const again = await Sandbox.connect(sandbox.sandboxId);
assert.equal((await again.runCode("x")).text, "6");
assert.equal(await served(again), "served\n");

await again.kill();
assert.equal(await again.isRunning(), false);
await assert.rejects(Sandbox.connect(sandbox.sandboxId), NotFoundError);
console.log("all calls worked");
