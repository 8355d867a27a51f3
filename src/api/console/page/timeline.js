// What has run in a sandbox, oldest first. It follows the newest unless the reader scrolls away.

/** @import {Entry, Frame, Job, Output} from "./types.js" */
import { act } from "./api.js";
import { attempt, confirm } from "./dialogs.js";
import { badge, button, h, render, update } from "./dom.js";
import { bytes, clock, day, duration, plain, printed, span } from "./format.js";

const STEP = 100;
const MAX_ENTRIES = 1000;
const MAX_PICTURES = 50;
/** @type {Record<string, string>} */
const CHANGES = {
  create: "Created from",
  import: "Imported",
  hibernate: "Hibernated",
  wake: "Woke",
  crash: "Crashed:",
  snapshot: "Saved as the snapshot",
  restore: "Rolled back to",
  restart: "Restarted",
  update: "Changed its",
  expose: "Exposed port",
  unexpose: "Closed port",
};

/** @param {string} sandbox */
export function timelinePanel(sandbox) {
  /** @type {Map<number, Entry>} */
  let entries = new Map();
  /** @type {Map<number, HTMLElement>} */
  const drawn = new Map();
  /** The ids of the entries whose elements are out of date. */
  const stale = new Set();
  /** @type {Map<string, string | null | undefined>} Null while it loads, and undefined before. */
  const pictures = new Map();
  let [shown, isFollowing, hasHistory, isAsleep] = [STEP, true, false, false];
  const list = h("div", "timeline");
  const element = h("div", { class: "scroll", tabindex: 0, "aria-label": "Timeline" }, list);
  const reveal = () => isFollowing && element.scrollTo(0, element.scrollHeight);
  let lastTop = 0;
  element.onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = element;
    if (scrollHeight - scrollTop - clientHeight < 8) isFollowing = true;
    else if (scrollTop < lastTop) isFollowing = false;
    lastTop = scrollTop;
  };
  new ResizeObserver(reveal).observe(list);

  /** @param {string} name */
  function touchJobOf(name) {
    for (const { id, job } of entries.values())
      if (name.startsWith(`${job?.job_id}.`)) stale.add(id);
  }

  /** @param {string} name */
  function picture(name) {
    if (pictures.get(name) === undefined) {
      pictures.set(name, null);
      const show = (/** @type {{picture: string}} */ { picture }) => {
        pictures.set(name, picture);
        touchJobOf(name);
        draw();
      };
      act("picture", { sandbox, name }).then(show, () => pictures.delete(name));
    }
    const src = pictures.get(name);
    return src && h("img", { src, alt: "A picture that the code showed" });
  }

  /** @param {Job} job */
  function controls({ job_id }) {
    const send = (/** @type {string} */ signal) => act("signal", { sandbox, job: job_id, signal });
    const loss = "All of its processes end at once. A cell's interpreter loses its variables.";
    return [
      button("Interrupt", () => attempt("Interrupting", () => send("interrupt")), "quiet"),
      button(
        "Kill",
        () => confirm("Kill this job?", loss, "Kill", () => send("kill")),
        "quiet danger",
      ),
    ];
  }

  /** @type {(entry: Entry, job: Job) => HTMLElement} */
  function run({ id }, job) {
    const isRunning = job.status === "running";
    const took = isRunning ? Math.max(0, Date.now() - id / 1000) : job.duration_ms;
    const status = job.status.replaceAll("_", " ") + (job.exit_code ? ` (${job.exit_code})` : "");
    const names = [...pictures.keys()].filter((name) => name.startsWith(`${job.job_id}.`));
    /** @type {(kind: string, text: string | null) => HTMLElement | false} */
    const block = (kind, text) => {
      const shown = printed(text ?? "");
      return (
        shown !== "" && h("div", { class: `output ${kind}`, "data-key": kind }, h("pre", {}, shown))
      );
    };
    const meta = h(
      "div",
      "meta",
      job.is_live && controls(job),
      h("span", "muted", isRunning ? span(took / 1000) : duration(took)),
      isRunning && isAsleep ? badge("hibernated") : badge(job.status, status),
    );
    const prompt = h("span", "language", job.language ?? (job.is_interactive ? "terminal" : "$"));
    return h(
      "div",
      { class: `card ${job.status}`, "data-job": job.job_id },
      h("div", "input", prompt, h("pre", "code", printed(job.code)), meta),
      block("stdout", whole(job.stdout)),
      block("stderr", whole(job.stderr)),
      block("value", job.value),
      block("error", job.error),
      names.length > 0 &&
        h("div", { class: "pictures", "data-key": "pictures" }, names.map(picture)),
    );
  }

  /** @param {Entry} entry */
  function item(entry) {
    const { id, action, detail, job } = entry;
    const old = drawn.get(id);
    if (old && !stale.delete(id) && job?.status !== "running") return old;
    const change = () => `${CHANGES[action] ?? action} ${plain(detail ?? "")}`;
    const body = job ? run(entry, job) : h("p", `change ${action}`, change());
    const time = h("time", { title: job?.job_id }, clock(id / 1000));
    const node = h("article", { "data-key": id }, time, body);
    drawn.set(id, old ? update(old, node) : node);
    return old ?? node;
  }

  function draw(isHibernated = isAsleep) {
    isAsleep = isHibernated;
    if (!hasHistory) return;
    const all = [...entries.values()].sort((a, b) => a.id - b.id);
    for (const { id } of all.splice(0, all.length - MAX_ENTRIES)) entries.delete(id);
    // While the reader looks at something, it must not be pushed off the top.
    const isKept = (/** @type {Entry} */ it) =>
      it.job?.is_live || (!isFollowing && drawn.has(it.id));
    const visible = all.filter((entry, index) => index >= all.length - shown || isKept(entry));
    const ids = new Set(visible.map((entry) => entry.id));
    for (const id of drawn.keys()) if (!ids.has(id)) drawn.delete(id);
    const more = () => {
      [shown, isFollowing] = [shown + STEP, false];
      draw();
    };
    let date = day(Date.now());
    const items = visible.flatMap((entry) => {
      const isNewDay = date !== day(entry.id / 1000);
      date = day(entry.id / 1000);
      return [isNewDay && h("h3", { "data-key": `day ${entry.id}` }, date), item(entry)];
    });
    const earlier =
      visible.length < all.length && button("Show earlier", more, { "data-key": "more" });
    const none = !all.some((entry) => entry.job) && "Nothing has run yet.";
    render(list, earlier, items, none && h("p", { class: "empty", "data-key": "none" }, none));
  }

  /** @param {Frame} frame */
  function receive({ history, entry, picture }) {
    if (history) {
      [entries, hasHistory] = [new Map(history.entries.map((it) => [it.id, it])), true];
      for (const id of drawn.keys()) stale.add(id);
    }
    if (entry) {
      entries.set(entry.id, entry);
      if (drawn.has(entry.id)) stale.add(entry.id);
    }
    for (const name of history?.pictures ?? (picture ? [picture] : [])) {
      if (!pictures.has(name)) pictures.set(name, undefined);
      touchJobOf(name);
    }
    for (const name of [...pictures.keys()].slice(0, -MAX_PICTURES)) pictures.delete(name);
  }

  return { element, receive, draw, reveal };
}

/** @param {Output} output */
function whole({ start, omitted, end }) {
  return omitted ? `${start}\n[... ${bytes(omitted)} omitted ...]\n${end}` : start + end;
}
