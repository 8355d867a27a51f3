// Uses every screen of the console in Chromium, with hostile names and output.
//
// Usage: CRYOBOX=PROGRAM node main.mjs

import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import { mkdirSync, writeFileSync } from "node:fs";
import { chromium } from "playwright-core";
import * as one from "./sandbox.mjs";
import {
  answer,
  assertInert,
  call,
  cryobox,
  eventually,
  go,
  HOSTILE,
  newPage,
  press,
  shows,
  stateOf,
} from "./support.mjs";

const rowCount = (page, count) =>
  page.waitForFunction((count) => document.querySelectorAll("tbody tr").length === count, count);

async function signIn(page) {
  const link = cryobox("console", "--no-open");
  await page.goto(link);
  await shows(page, "claude mcp add");
  assert.ok(!page.url().includes("code"));
  await press(page, "Sign out");
  await page.goto(link);
  await shows(page, "This link has been used");
  await page.goto(cryobox("console", "--no-open"));
  await shows(page, "No sandboxes yet");
}

async function list(page) {
  const fields = {
    sandbox_name: HOSTILE,
    metadata: { [HOSTILE]: HOSTILE },
    allow_hosts: ["a.test"],
  };
  const { sandbox_id } = call("createSandbox", fields);
  await page.getByRole("link", { name: HOSTILE }).waitFor();

  await page.keyboard.press("n");
  await page.keyboard.type("worker");
  await page.getByLabel("Labels").fill("team");
  await page.keyboard.press("Enter");
  await shows(page.getByRole("dialog"), "KEY=VALUE");
  await page.getByLabel("Labels").fill("team=data");
  await page.getByLabel("How many").fill("2");
  await answer(page, "Create");
  await rowCount(page, 3);

  await page.keyboard.press("/");
  await page.keyboard.type("team=data");
  await rowCount(page, 2);
  await page.keyboard.press("Escape");
  for (const key of "jxjx") await page.keyboard.press(key);
  await shows(page, "2 selected");
  await press(page, "Hibernate");
  await page.getByRole("button", { name: /hibernated 2/i }).waitFor();
  await press(page, "Kill");
  await shows(page, "Kill 2 sandboxes?");
  // The focus is on Cancel.
  await page.keyboard.press("Enter");
  assert.equal(stateOf("worker-2"), "hibernated");
  await press(page, "Kill");
  await answer(page, "Kill");
  await shows(page, "No sandbox matches");
  assert.equal(cryobox("ls", "-q"), sandbox_id);
  await page.getByRole("searchbox").fill("PWNED");
  await assertInert(page);
  await go(page, HOSTILE);
  return sandbox_id;
}

async function snapshots(page, sandbox_id) {
  await press(page, "Snapshot");
  await page.keyboard.insertText(HOSTILE);
  await answer(page, "Take snapshot");
  await go(page, "Snapshots");
  await eventually(
    "leaving has ended the terminal",
    () => !cryobox("ps", sandbox_id).includes("$SHELL"),
  );
  await press(page, `Copy: ${HOSTILE}`);
  await page.keyboard.type("twin");
  await answer(page, "Create");
  await shows(page.locator(".timeline"), "http.server");
  await press(page, "Copy");
  await answer(page, "Copy");
  await go(page, "Snapshots");
  await rowCount(page, 5);
  const depth = (branch) => branch.querySelectorAll(".guide").length;
  const depths = await Promise.all(
    (await page.locator(".branch").all()).map((it) => it.evaluate(depth)),
  );
  assert.deepEqual(depths, [0, 1, 2, 3, 4]);

  cryobox("exec", sandbox_id, "touch", "later");
  await press(page, `Roll back: ${HOSTILE}`);
  await answer(page, "Roll back");
  assert.doesNotMatch(cryobox("exec", sandbox_id, "ls"), /later/);
  cryobox("kill", "twin");
  await shows(page, "ended copy");
  await assertInert(page);
}

async function resources(page) {
  await go(page, "Images");
  const folder = `${process.env.HOME}/build`;
  mkdirSync(folder);
  // The log repeats the command, so only a step that has run can put the number there.
  const step = `echo $((6 * 7)) '${HOSTILE}' >&2; exit 7`;
  writeFileSync(`${folder}/Dockerfile`, `FROM python\nRUN ${step}\n`);
  assert.throws(() => cryobox("image", "build", "-t", "broken", folder), /RUN exited with code 7/);
  await page.reload();
  await page.locator("summary", { hasText: "failed" }).click();
  await shows(page.locator(".build .output"), `42 ${HOSTILE}`);
  await assertInert(page);

  cryobox("volume", "create", "cache");
  await go(page, "Volumes");
  await press(page, "Remove cache");
  await answer(page, "Remove");
  await shows(page, "No volumes yet");

  const words = ["secret", "set", "API_KEY", "--host", "a.test"];
  await go(page, "Secrets");
  assert.equal(spawnSync(process.env.CRYOBOX, words, { input: "hunter2-hunter2" }).status, 0);
  await shows(page, "API_KEY");
  assert.doesNotMatch(await page.content(), /hunter2/);
}

/** Returns a new token. */
async function host(page) {
  await page.keyboard.press("6");
  for (const text of ["uid:0", "runCommand", " ready"]) await shows(page.locator("main"), text);
  await press(page, "New token");
  await page.keyboard.type("guest");
  await answer(page, "Create");
  const token = await page.locator("dialog pre").innerText();
  await answer(page, "Close");
  await shows(page, "booted, paused, resumed and ran a command");
  return token;
}

async function stranger(page, base, token, sandbox_id) {
  await page.setViewportSize({ width: 380, height: 700 });
  await page.goto(base);
  await page.getByLabel("Or use a token").fill(token);
  await page.keyboard.press("Enter");
  await shows(page, "Bearer YOUR_TOKEN");
  assert.equal(await page.getByRole("link", { name: "Host" }).count(), 0);
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 380);
  await page.goto(`${base}#/sandboxes/${sandbox_id}`);
  await shows(page, "You have no sandbox with the id");
  await go(page, "Back to the sandboxes");
  await shows(page, "No sandboxes yet");
  cryobox("token", "rm", "guest");
  await shows(page, "Or use a token");
}

async function reconnect(page, sandbox_id) {
  await go(page, "Sandboxes");
  await rowCount(page, 2);
  cryobox(
    "kill",
    ...cryobox("ls", "-q")
      .split("\n")
      .filter((id) => id !== sandbox_id),
  );
  cryobox("stop");
  await shows(page, "Reconnecting");
  cryobox("ls");
  await page.getByText("Reconnecting").waitFor({ state: "detached" });
  await go(page, HOSTILE);
  await shows(page.locator(".timeline"), "heard this");
  await press(page.locator(".title"), "Kill");
  await answer(page, "Kill");
  await shows(page, "No sandboxes yet");
}

const browser = await chromium.launch({
  executablePath: execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
  args: ["--no-proxy-server"],
});
const problems = [];
try {
  const page = await newPage(await browser.newContext(), problems);
  await signIn(page);
  const id = await list(page);
  for (const step of [one.timeline, one.lookingWakesNothing, one.files, one.terminal]) {
    await step(page, id);
  }
  for (const step of [one.hosts, one.ports, snapshots, resources]) await step(page, id);
  const other = await newPage(await browser.newContext({ colorScheme: "dark" }), problems);
  await stranger(other, new URL(".", page.url()).href, await host(page), id);
  await reconnect(page, id);
  assert.deepEqual(problems, []);
  console.log("every screen works");
} finally {
  for (const problem of problems) console.error(problem);
  await browser.close();
}
