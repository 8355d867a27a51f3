// The list of sandboxes. The daemon searches and sorts, and sends one page.

/** @import {Route, Row, Screen, State} from "./types.js" */
import { act, refresh } from "./api.js";
import { attempt, snippet } from "./dialogs.js";
import { badge, button, gauge, h, render } from "./dom.js";
import { ago, count, mebibytes, nameOf, plain } from "./format.js";
import { buttonsFor, create } from "./operations.js";

/**
 * @typedef {{counts: Record<State, number>, matches: number, page_size: number, rows: Row[]}} View
 */

const STATES = /** @type {const} */ (["running", "paused", "hibernated"]);
const LABELS_SHOWN = 3;
const TYPING_MS = 120;

/**
 * @param {Route} route
 * @returns {Screen}
 */
export function sandboxesScreen(route) {
  let query = route.query;
  /** @type {View | undefined} */
  let view;
  let isToken = false;
  /** @type {Map<string, {id: string, name?: string | null}>} */
  const selected = new Map();

  const input = h("input", {
    type: "search",
    id: "search",
    placeholder: "Search by name, id or label=value",
    "aria-label": "Search sandboxes",
    spellcheck: "false",
  });
  input.value = query.get("q") ?? "";
  let timer = 0;
  input.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => change("q", input.value), TYPING_MS);
  };
  const [tools, list, footer] = [h("div", "tools"), h("div", "scroll"), h("footer")];
  const add = button("New sandbox", create, { class: "primary", id: "new" });
  const element = h("section", "screen", h("div", "toolbar", input, tools, add), list, footer);

  const search = () => ({
    text: query.get("q") ?? "",
    state: STATES.find((state) => state === query.get("state")),
    sort: ["used", "name", "cpu", "memory", "disk"].find((it) => it === query.get("sort")),
    offset: Math.max(0, Number.parseInt(query.get("offset") ?? "", 10) || 0),
  });

  /** @type {(key: string, value: string) => void} */
  function change(key, value) {
    query.delete("offset");
    // Nothing may stay selected that the list no longer shows.
    if (key === "q" || key === "state") selected.clear();
    if (value) query.set(key, value);
    else query.delete(key);
    history.replaceState(null, "", `#/sandboxes${query.size ? "?" : ""}${query}`);
    list.scrollTop = 0;
    refresh();
  }

  /** @type {(rows: {id: string, name?: string | null}[], isOn: boolean) => void} */
  function select(rows, isOn) {
    for (const row of rows) isOn ? selected.set(row.id, row) : selected.delete(row.id);
    draw();
  }

  /** @type {(rows: Row[], label: string) => HTMLElement} */
  const checkbox = (rows, label) =>
    h("input", {
      type: "checkbox",
      "aria-label": label,
      checked: rows.every((row) => selected.has(row.id)),
      onchange: (event) => select(rows, event.target.checked),
    });

  /** @param {[string, string]} label */
  function chip([key, value]) {
    const text = `${key}=${value}`;
    const filter = () => {
      input.value = text.split(/\s/).length > 1 ? value : text;
      change("q", input.value);
    };
    return button(plain(text), filter, { class: "chip", tabindex: -1, title: plain(text) });
  }

  /** @param {Row} row */
  function line(row) {
    const labels = Object.entries(row.labels);
    const more = labels.length - LABELS_SHOWN;
    const link = h(
      "a",
      { href: `#/sandboxes/${row.id}`, class: "row-link", title: row.id },
      nameOf(row),
    );
    const job = row.latest_job;
    const [cpu, memory, disk] = gauges(row);
    return h(
      "tr",
      { "data-key": row.id, class: selected.has(row.id) && "selected" },
      h("td", "check", checkbox([row], `Select ${nameOf(row)}`)),
      h("td", row.name ? "name" : "name mono", link),
      h("td", "state", badge(row.state)),
      h("td", { class: `job ${job?.status}`, title: job?.status }, job && plain(job.summary)),
      h("td", "labels wide", labels.slice(0, LABELS_SHOWN).map(chip), more > 0 && `+${more}`),
      h("td", "image wider muted", plain(row.image)),
      h("td", "use cpu roomy", cpu),
      h("td", "use", memory),
      h("td", "use roomy", disk),
      h("td", "time wide muted", ago(row.last_used)),
    );
  }

  /** @param {View} view */
  function head({ rows }) {
    /** @type {(text: string, kind: string, sort?: string) => HTMLElement} */
    const column = (text, kind, sort) => {
      const isOn = sort !== undefined && search().sort === sort;
      const order = isOn && (sort === "name" ? "ascending" : "descending");
      const label = sort ? button(text, () => change("sort", isOn ? "" : sort), "sort") : text;
      return h("th", { class: kind, scope: "col", "aria-sort": order }, label);
    };
    return h(
      "tr",
      {},
      h("th", { class: "check", scope: "col" }, checkbox(rows, "Select this page")),
      column("Name", "name", "name"),
      column("State", "state"),
      column("Latest job", "job"),
      column("Labels", "labels wide"),
      column("Image", "image wider"),
      column("CPU", "use cpu roomy", "cpu"),
      column("Memory", "use", "memory"),
      column("Disk", "use roomy", "disk"),
      column("Used", "time wide", "used"),
    );
  }

  /** @param {View} view */
  function drawFooter({ matches, page_size }) {
    const { offset } = search();
    const turn = (/** @type {number} */ to) => () => change("offset", to > 0 ? String(to) : "");
    const selectAll = () =>
      attempt("Selecting", async () => {
        const ids = await act("search", { search: search() });
        select(
          ids.map((/** @type {string} */ id) => selected.get(id) ?? { id }),
          true,
        );
      });
    const clear = () => select([...selected.values()], false);
    const selection = selected.size > 0 && [
      h("strong", {}, `${count(selected.size)} selected`),
      ...buttonsFor([...selected.values()], clear),
      selected.size < matches && button(`Select all ${count(matches)}`, selectAll, "quiet"),
      button("Clear", clear, "quiet"),
    ];
    const last = Math.min(matches, offset + page_size);
    const pages = matches > page_size && [
      h("span", "muted", `${count(offset + 1)}–${count(last)} of ${count(matches)}`),
      button("Previous", turn(offset - page_size), { disabled: offset === 0 }),
      button("Next", turn(offset + page_size), { disabled: last === matches }),
    ];
    footer.hidden = !selection && !pages;
    render(footer, h("div", "group", selection), h("div", "group", pages));
  }

  function draw() {
    if (!view) return;
    const { counts, rows } = view;
    const total = counts.running + counts.paused + counts.hibernated;
    const filter = (/** @type {State | ""} */ state) =>
      h(
        "button",
        {
          type: "button",
          "aria-pressed": String((search().state ?? "") === state),
          onclick: () => change("state", state),
        },
        state ? badge(state) : "All",
        h("span", "count", count(state ? counts[state] : total)),
      );
    render(tools, h("div", "segments", filter(""), STATES.map(filter)));
    if (rows.length > 0) {
      const parts = [h("thead", {}, head(view)), h("tbody", {}, rows.map(line))];
      render(list, h("table", "sandboxes", parts));
    } else if (total === 0 && !search().text) render(list, welcome(isToken));
    else render(list, h("p", "empty", "No sandbox matches."));
    drawFooter(view);
  }

  return {
    element,
    title: "Sandboxes",
    request: () => ({ screen: "sandboxes", search: search() }),
    receive(frame) {
      isToken = frame.hello?.owner.startsWith("token:") ?? isToken;
      view = frame.view ?? view;
      if (frame.view?.rows.length === 0 && search().offset > 0) change("offset", "");
    },
    draw,
    follow(route) {
      if (route.path.length > 1 || route.path[0] !== "sandboxes") return false;
      query = route.query;
      input.value = search().text;
      selected.clear();
      refresh();
      return true;
    },
    close: () => clearTimeout(timer),
  };
}

/**
 * Its CPU, memory and disk.
 * @param {Row} row
 */
export function gauges(row) {
  const { cpu_percent, cpus, memory_used_mb, memory_mb, disk_used_mb, disk_mb } = row;
  /** @type {(used: number, limit: number) => HTMLElement} */
  const size = (used, limit) => gauge(used / limit, mebibytes(used), `of ${mebibytes(limit)}`);
  const none = () => h("span", "muted", "–");
  const cpu = gauge(cpu_percent / 100 / cpus, `${cpu_percent}%`, `of ${cpus * 100}%`);
  return [
    row.state === "running" || cpu_percent > 0 ? cpu : none(),
    row.state === "hibernated" ? none() : size(memory_used_mb, memory_mb),
    size(disk_used_mb, disk_mb),
  ];
}

/** @param {boolean} isToken */
function welcome(isToken) {
  const base = new URL("..", location.href).href;
  const server = isToken
    ? { type: "http", url: `${base}mcp`, headers: { Authorization: "Bearer YOUR_TOKEN" } }
    : { command: "cryobox", args: ["mcp"] };
  const claude = isToken
    ? `claude mcp add --transport http cryobox ${base}mcp --header "Authorization: Bearer YOUR_TOKEN"`
    : "claude mcp add --scope user cryobox -- cryobox mcp";
  const url = base.replace(/\/$/, "");
  const e2b = isToken
    ? `export E2B_API_KEY=YOUR_TOKEN E2B_API_URL=${url} E2B_SANDBOX_URL=${url}`
    : 'eval "$(cryobox e2b env)"';
  return h(
    "div",
    "welcome",
    h("h1", {}, "No sandboxes yet"),
    h("p", "muted", "Connect a client, and each sandbox that it makes appears here."),
    h("h2", {}, "Claude Code"),
    snippet(claude),
    h("h2", {}, "Other MCP clients"),
    snippet(
      `{ "mcpServers": { "cryobox": ${JSON.stringify(server, null, 1).replace(/\s+/g, " ")} } }`,
    ),
    h("h2", {}, "E2B's SDKs"),
    snippet(e2b),
  );
}
