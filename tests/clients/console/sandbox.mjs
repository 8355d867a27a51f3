// The screen of one sandbox, whose code, output, files and hosts are hostile.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import {
  answer,
  assertInert,
  call,
  cryobox,
  eventually,
  go,
  HOSTILE,
  press,
  shows,
  stateOf,
} from "./support.mjs";

const quoted = (text) => `'${text}'`;

export async function timeline(page, sandbox_id) {
  const print = `printf '\\033[31m%s\\033[0m\\n10%%\\r99%%\\n' ${quoted(`out ${HOSTILE}`)}; exit 3`;
  call("runCommand", { sandbox_id, cmd: print });
  const card = page.locator(".card", { hasText: "failed (3)" });
  assert.equal(await card.locator(".stdout").innerText(), `out ${HOSTILE}\n99%`);

  const code = "from PIL import Image\ndisplay(Image.new('RGB', (60, 40), 'teal'))\n6 * 7";
  call("runCode", { sandbox_id, code });
  await page.locator(".value", { hasText: "42" }).waitFor();
  await page.waitForFunction(() => document.querySelector(".pictures img")?.naturalWidth === 60);

  const cmd = "read line; echo heard $line; sleep 1000";
  const { job_id } = call("runCommand", { sandbox_id, cmd, background: true });
  const live = page.locator(`[data-job="${job_id}"]`);
  await shows(live, "running");
  call("controlJob", { sandbox_id, job_id, stdin: "this\n" });
  await shows(live.locator(".stdout"), "heard this");
  await press(live, "Kill");
  await answer(page, "Kill");
  await shows(live, "killed");
  await assertInert(page);
}

export async function lookingWakesNothing(page, sandbox_id) {
  await press(page, "Hibernate");
  await shows(page.locator(".timeline"), "Hibernated");
  await page.reload();
  await page.waitForFunction(() => document.querySelector(".pictures img")?.naturalWidth === 60);
  for (const tab of ["Ports", "Network", "Terminal", "Files"]) await go(page, tab);
  await shows(page, "this wakes it");
  assert.equal(stateOf(sandbox_id), "hibernated");
  await press(page, "Browse files");
  await eventually("it is awake", () => stateOf(sandbox_id) !== "hibernated");
}

export async function files(page, sandbox_id) {
  const [name, svg] = [HOSTILE.replaceAll("/", ""), `<svg onload="window.pwned=1"></svg>`];
  const file_list = [
    { save_path: `deep/${name}.html`, content: HOSTILE },
    { save_path: "deep/drawing.svg", content: svg },
  ];
  call("writeSandboxFiles", { sandbox_id, file_list });
  await press(page, "Reload");
  await press(page, "deep/");
  for (const [file, content] of [
    ["drawing.svg", svg],
    [`${name}.html`, HOSTILE],
  ]) {
    await press(page, file);
    await shows(page.locator(".viewer pre"), content);
  }
  const saving = page.waitForEvent("download");
  await press(page.locator(".viewer"), "Download");
  const download = await saving;
  assert.equal(readFileSync(await download.path(), "utf8"), HOSTILE);
  assert.equal((await fetch(download.url())).status, 410);

  const upload = { name: "a b&c.bin", mimeType: "text/html", buffer: Buffer.alloc(3 << 20, 7) };
  const size = () => cryobox("exec", sandbox_id, "stat", "-c", "%s", "deep/a b&c.bin");
  await page.locator("input[type=file]").setInputFiles(upload);
  await shows(page.locator(".split"), "3 MiB");
  assert.equal(size(), String(3 << 20));
  await page.locator("input[type=file]").setInputFiles({ ...upload, buffer: Buffer.from("new") });
  await answer(page, "Replace");
  await eventually("it is replaced", () => size() === "3");
  await assertInert(page);
}

export async function terminal(page, sandbox_id) {
  await go(page, "Terminal");
  const rows = page.locator(".rows");
  await shows(rows, "root@sandbox");
  await page.keyboard.type("sleep 1000\n");
  await eventually("it sleeps", () =>
    cryobox("exec", sandbox_id, "ps", "ax").includes("sleep 1000"),
  );
  await page.keyboard.press("Control+c");
  await page.keyboard.insertText(
    `clear; printf '\\033]0;t\\007\\033[31m%s\\033[m\\n' ${quoted(HOSTILE)}`,
  );
  await page.keyboard.press("Enter");
  const red = rows.locator("span[style*=ansi-1]");
  await eventually("it is red", async () => (await red.allInnerTexts()).join("") === HOSTILE);
  const height = await rows.locator("div").count();
  await page.keyboard.type("echo rows=$(stty size)\n");
  await shows(rows, `rows=${height} `);
  await assertInert(page);
  await page.keyboard.press("Control+d");
  await press(page, "Open another");
  await shows(rows, "root@sandbox");
  await page.keyboard.press("Shift+Tab");
  assert.equal(await page.evaluate(() => document.activeElement.tagName), "A");
}

export async function hosts(page, sandbox_id) {
  const curl = (...more) => call("runCommand", { sandbox_id, cmd: `curl -fsS ${more.join(" ")}` });
  assert.equal(curl("http://a.test/hello").stdout, "hello\n");
  assert.equal(curl("http://b.test/hello").status, "failed");
  await go(page, "Network");
  await shows(page.getByRole("row", { name: "a.test:80" }), "reached");
  await press(page, "Allow b.test");
  await shows(page, "It has been allowed since");
  assert.equal(curl("http://b.test/hello").stdout, "hello\n");
  assert.equal(curl("http://x.wild.test/hello").status, "failed");
}

/** The sandbox's own page is on another port of the console's host, and attacks from there. */
export async function ports(page, sandbox_id) {
  call("writeSandboxFiles", {
    sandbox_id,
    file_list: [{ save_path: "index.html", content: "app" }],
  });
  call("runCommand", { sandbox_id, cmd: "python3 -m http.server 8000", wait_for_port: 8000 });
  await go(page, "Ports");
  await page.getByLabel("Port", { exact: true }).fill("8000");
  await page.keyboard.press("Enter");
  const opening = page.context().waitForEvent("page");
  await go(page, `8000-${sandbox_id}`);
  const preview = await opening;
  await shows(preview, "app");
  assert.equal(await preview.evaluate(() => window.opener), null);

  await preview.goto(call("exposePort", { sandbox_id, port: 8000 }).url);
  const base = new URL(".", page.url()).href;
  assert.equal(new URL(preview.url()).hostname, new URL(base).hostname);
  const key = await page.evaluate(() => localStorage.getItem("cryobox.session"));
  const seen = await preview.evaluate(
    async ([base, key, sandbox]) => {
      const request = { method: "POST", body: JSON.stringify({ action: "kill", sandbox }) };
      await fetch(`${base}api/action`, {
        ...request,
        mode: "no-cors",
        credentials: "include",
      }).catch(() => {});
      // Even a stolen key is of no use from here.
      const headers = { authorization: `Bearer ${key}` };
      const withKey = await fetch(`${base}api/action`, { ...request, headers }).then(
        () => "answered",
        () => "refused",
      );
      const frame = Object.assign(document.createElement("iframe"), { src: base });
      await new Promise((loaded) => {
        frame.onload = loaded;
        document.body.append(frame);
      });
      return [withKey, document.cookie, localStorage.length];
    },
    [base, key, sandbox_id],
  );
  assert.deepEqual(seen, ["refused", "", 0]);
  assert.equal(await preview.frames()[1].locator("#bar").count(), 0);
  assert.deepEqual(await page.context().cookies(base), []);
  assert.notEqual(stateOf(sandbox_id), "ended");
  await preview.close();
  await page.bringToFront();
}
