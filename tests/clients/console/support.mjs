// What the console's tests in Chromium share. The environment leads `cryobox` to their daemon.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";

/** It would show in any of four ways if it became markup. */
export const HOSTILE = `<img src=x onerror="window.pwned=1"><script>window.pwned=1</script><b id=pwned>`;

export const cryobox = (...words) =>
  execFileSync(process.env.CRYOBOX, words, { encoding: "utf8", stdio: "pipe" }).trim();

export const call = (tool, fields) => JSON.parse(cryobox("call", tool, JSON.stringify(fields)));

export const stateOf = (sandbox_id) => call("listSandboxes", { sandbox_id }).sandboxes[0]?.state;

export const shows = (scope, text) => scope.getByText(text).first().waitFor();

export const press = (scope, name) => scope.getByRole("button", { name, exact: true }).click();

export const go = (page, name) => page.getByRole("link", { name }).first().click();

/** Answers the dialog that is open, and waits for it to close. */
export async function answer(page, verb) {
  const dialog = await page.getByRole("dialog").elementHandle();
  await press(page.getByRole("dialog"), verb);
  await dialog.waitForElementState("hidden");
}

export async function eventually(what, condition) {
  const deadline = Date.now() + 60_000;
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, `it never came true that ${what}`);
    await new Promise((resume) => setTimeout(resume, 50));
  }
}

/** A page whose script errors and breaches of its policy are collected in `problems`. */
export async function newPage(context, problems) {
  const page = await context.newPage();
  page.setDefaultTimeout(60_000);
  page.on("pageerror", (error) => problems.push(error.stack));
  page.on("dialog", (dialog) => problems.push(`a dialog said ${dialog.message()}`));
  page.on("console", (message) => {
    if (/Content Security Policy|Trusted/.test(message.text())) problems.push(message.text());
  });
  return page;
}

export async function assertInert(page) {
  const found = await page.evaluate(() => [
    window.pwned,
    document.querySelectorAll("#pwned, img[src=x], body script, iframe").length,
  ]);
  assert.deepEqual(found, [undefined, 0]);
}
