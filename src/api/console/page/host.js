// The host, for its administrator.

/** @import {Child} from "./dom.js" */
import { act, refresh } from "./api.js";
import { dialog, field, snippet, withCode } from "./dialogs.js";
import { badge, button, gauge, h, heading, table } from "./dom.js";
import { ago, count, duration, mebibytes, plain } from "./format.js";
import { removal, simpleScreen } from "./resources.js";

/**
 * @typedef {object} Host
 * @property {number} cpus
 * @property {number} load
 * @property {number} memory_mb
 * @property {number} memory_available_mb
 * @property {number} disk_free_mb
 * @property {number} pool_ready
 * @property {number | null} pool_size
 * @property {Record<string, {awake: number, hibernated: number, snapshots: number,
 *   memory_mb: number}>} owners
 * @typedef {{action: string, count: number, median_ms: number, p95_ms: number, max_ms: number}}
 *   Times
 * @typedef {{id: string, name: string, state: string, address: string, is_current: boolean,
 *   sandboxes: number, awake: number, free_memory_mb: number, free_disk_mb: number,
 *   version: string}} Member
 * @typedef {{name: string, created_at: string, sandboxes: number}} Token
 * @typedef {{subject: string, level: string, text: string}} Finding
 */

/** @type {Finding[] | "running" | undefined} They last until the page is loaded again. */
let findings;

export function hostScreen() {
  async function examine() {
    findings = "running";
    const failed = (/** @type {Error} */ { message }) => [
      { subject: "doctor", level: "failed", text: message },
    ];
    findings = await act("doctor").catch(failed);
    screen.draw();
  }

  /** @returns {HTMLElement} */
  function doctor() {
    if (!findings) examine();
    const rows = Array.isArray(findings) ? findings : [];
    const line = (
      /** @type {Finding} */ { subject, level, text },
      /** @type {number} */ index,
    ) => ({
      key: String(index),
      cells: [subject, badge(level), withCode(text)],
    });
    const again = () => {
      examine();
      screen.draw();
    };
    return h(
      "div",
      "doctor",
      heading(
        "Doctor",
        button("Run again", again, { class: "push", disabled: findings === "running" }),
      ),
      table(
        ["Check|short", "Result|short", "Finding|wraps"],
        rows.map(line),
        "Booting a sandbox to find out…",
      ),
    );
  }

  const screen = simpleScreen(
    "Host",
    (/** @type {{host: Host, hosts: Member[], calls: Times[], tokens: Token[]}} */ view) => [
      tiles(view.host),
      view.hosts.length > 0 && h("div", {}, hosts(view.hosts)),
      doctor(),
      h(
        "div",
        "columns",
        h("div", {}, owners(view.host), tokens(view.tokens)),
        h("div", {}, calls(view.calls)),
      ),
    ],
  );
  return screen;
}

/** @param {Host} host */
function tiles({
  cpus,
  load,
  memory_mb,
  memory_available_mb,
  disk_free_mb,
  pool_ready,
  pool_size,
  owners,
}) {
  const sum = (/** @type {"awake" | "hibernated"} */ state) =>
    Object.values(owners).reduce((total, owner) => total + owner[state], 0);
  /** @type {(title: string, figure: Child, rest: string) => HTMLElement} */
  const tile = (title, figure, rest) =>
    h("div", "card tile", h("h2", {}, title), h("div", "figure", figure), h("div", "muted", rest));
  const memory = gauge(
    1 - memory_available_mb / memory_mb,
    `${mebibytes(memory_available_mb)} free`,
  );
  return h(
    "div",
    "tiles",
    tile("Memory", memory, `of ${mebibytes(memory_mb)}`),
    tile("Load", gauge(load / cpus, load.toFixed(1)), `on ${cpus} CPUs`),
    tile("Disk", `${mebibytes(disk_free_mb)} free`, "for files and checkpoints"),
    tile("Sandboxes", `${count(sum("awake"))} awake`, `${count(sum("hibernated"))} hibernated`),
    tile(
      "Pool",
      `${pool_ready} ready`,
      pool_size === null ? "sized by demand" : `${pool_size} for each kind in use`,
    ),
  );
}

/** @param {Member[]} all */
function hosts(all) {
  const rows = all.map((host) => {
    const isLive = ["ready", "draining"].includes(host.state);
    const cells = [
      [plain(host.name), host.is_current && h("span", "count", "shown here")],
      badge(host.state),
      plain(host.address),
      count(host.sandboxes),
      count(host.awake),
      isLive ? mebibytes(host.free_memory_mb) : "–",
      isLive ? mebibytes(host.free_disk_mb) : "–",
      plain(host.version),
    ];
    return { key: host.id, cells };
  });
  const columns = [
    "Host|mono",
    "State|short",
    "Address|mono roomy muted",
    "Sandboxes|number",
    "Awake|number roomy",
    "Free RAM|number",
    "Free disk|number roomy",
    "Version|roomy muted",
  ];
  return [heading("Cluster"), table(columns, rows, "")];
}

/** @param {Host} host */
function owners({ owners }) {
  const rows = Object.entries(owners).map(
    ([name, { awake, hibernated, snapshots, memory_mb }]) => ({
      key: name,
      cells: [
        plain(name),
        count(awake),
        count(hibernated),
        count(snapshots),
        awake ? mebibytes(memory_mb) : "–",
      ],
    }),
  );
  const columns = [
    "Owner|mono",
    "Awake|number",
    "Hibernated|number",
    "Snapshots|number roomy",
    "Memory|number",
  ];
  return [heading("Owners"), table(columns, rows, "Nobody has a sandbox.")];
}

/** @param {Token[]} all */
function tokens(all) {
  async function add() {
    let secret = "";
    const work = async (/** @type {Record<string, string>} */ { name }) => {
      secret = (await act("create_token", { name })).secret;
    };
    const text = h("p", {}, "A token is an owner of its own, and sees only what it makes.");
    if (
      !(await dialog("New token", [text, field("Name", { name: "name", required: true })], {
        verb: "Create",
        work,
      }))
    )
      return;
    refresh();
    await dialog("Copy the token now", [h("p", {}, "It cannot be shown again."), snippet(secret)]);
  }
  const rows = all.map(({ name, created_at, sandboxes }) => {
    const isUsers = name.startsWith("_uid-");
    const loss = isUsers
      ? "That user is signed out of the console, and the key from cryobox e2b env stops working."
      : "It stops working at once. What it owns stays, for a new token of the same name.";
    const cells = [
      [plain(name), isUsers && h("span", "count", "a user's own")],
      isUsers ? "–" : count(sandboxes),
      ago(created_at),
      removal("token", name, loss),
    ];
    return { key: name, cells };
  });
  const columns = ["Name|mono", "Sandboxes|number", "Created|time roomy muted", "|actions"];
  return [heading("Tokens", button("New token", add, "push")), table(columns, rows, "No tokens.")];
}

/** @param {Times[]} all */
function calls(all) {
  const others = all.filter((it) => !it.action.startsWith("console"));
  const rows = others
    .sort((a, b) => b.count - a.count)
    .map((it) => ({
      key: it.action,
      cells: [it.action, count(it.count), ...[it.median_ms, it.p95_ms, it.max_ms].map(duration)],
    }));
  const columns = [
    "Call|mono",
    "Count|number",
    "Median|number",
    "95%|number",
    "Slowest|number roomy",
  ];
  return [
    heading("Call times", h("span", "muted", "of the latest 200")),
    table(columns, rows, "No calls yet."),
  ];
}
