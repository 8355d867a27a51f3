// Opens a preview's link in Chromium, changes a module in the sandbox, and waits for the page to
// take the change without loading again.
//
// Usage: node hot_reload.mjs LINK EDIT_COMMAND...

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { chromium } from "playwright-core";

const [link, program, ...words] = process.argv.slice(2);
const browser = await chromium.launch({
  executablePath: execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
  args: ["--no-proxy-server", "--host-resolver-rules=MAP *.box.test 127.0.0.1"],
});
try {
  const page = await browser.newPage();
  page.setDefaultTimeout(120_000);
  const bare = `${new URL(link).origin}/`;
  assert.equal((await page.goto(bare)).status(), 403);

  const isConnected = (message) => message.text() === "[vite] connected.";
  await Promise.all([page.waitForEvent("console", isConnected), page.goto(link)]);
  await page.getByText("before").waitFor();
  assert.equal(page.url(), bare);
  assert.equal(await page.evaluate(() => document.cookie), "");

  await page.evaluate(() => {
    window.isSamePage = true;
  });
  execFileSync(program, words);
  await page.getByText("after").waitFor();
  assert.equal(await page.evaluate(() => window.isSamePage), true);
  console.log("reloaded in place");
} finally {
  await browser.close();
}
