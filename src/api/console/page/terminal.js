// A terminal. The daemon emulates it, so this only draws rows of text, and sends keys.

import { ask, Refusal, stream } from "./api.js";
import { sentence } from "./dialogs.js";
import { button, h, render } from "./dom.js";

/** @typedef {number | [number, number, number] | null} Colour */
/** @typedef {[text: string, foreground: Colour, background: Colour, flags: string]} Span */
/**
 * @typedef {{height: number, application_cursor: boolean, bracketed_paste: boolean,
 *   alternate: boolean}} Modes
 */
/** @typedef {{input: string} | {resize: object} | {scroll: number}} Control */

const ESCAPE = "\x1b";
const INPUT_CHARS = 16_000;
/** @type {Record<string, string>} */
const CURSOR_KEYS = {
  ArrowUp: "A",
  ArrowDown: "B",
  ArrowRight: "C",
  ArrowLeft: "D",
  Home: "H",
  End: "F",
};
/** @type {Record<string, string>} */
const KEYS = {
  ...{ Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: ESCAPE },
  ...{ Insert: "\x1b[2~", Delete: "\x1b[3~", PageUp: "\x1b[5~", PageDown: "\x1b[6~" },
  ...{ F1: "\x1bOP", F2: "\x1bOQ", F3: "\x1bOR", F4: "\x1bOS", F5: "\x1b[15~", F6: "\x1b[17~" },
  ...{ F7: "\x1b[18~", F8: "\x1b[19~", F9: "\x1b[20~", F10: "\x1b[21~" },
};

/** A browser makes only six connections to a site, and each terminal keeps one of them. */
const SLOTS = 2;

/**
 * Returns whether any slot was free, counting all of this browser's tabs.
 * @param {() => Promise<unknown>} work
 */
async function inFreeSlot(work) {
  const run = () => work().then(() => true);
  // A page that came by plain HTTP from another machine has no locks.
  if (!navigator.locks) return run();
  for (let slot = 0; slot < SLOTS; slot++) {
    const name = `terminal-${slot}`;
    if (await navigator.locks.request(name, { ifAvailable: true }, (lock) => lock && run()))
      return true;
  }
  return false;
}

/** @param {string} sandbox */
export function terminalPanel(sandbox) {
  const [rows, status] = [h("div", "rows"), h("div", "status")];
  const keys = h("textarea", {
    "aria-label": "Terminal",
    autocapitalize: "off",
    spellcheck: "false",
  });
  const ruler = h("span", { class: "ruler", "aria-hidden": "true" }, "0".repeat(100));
  const view = h("div", "terminal", ruler, keys, rows);
  const element = h("div", "terminal-panel", view, status);
  let [id, connection, isSending] = ["", new AbortController(), false];
  /** @type {Modes | undefined} */
  let modes;
  /** @type {Control[]} */
  let queue = [];

  function size() {
    const { width, height } = ruler.getBoundingClientRect();
    const columns = Math.floor(rows.clientWidth / (width / 100)) || 80;
    return { columns, rows: Math.floor(rows.clientHeight / height) || 24 };
  }

  /**
   * One request at a time, so that keys keep their order.
   * @param {Control} [control]
   */
  async function send(control) {
    const last = queue.at(-1);
    if (
      control &&
      last &&
      "input" in control &&
      "input" in last &&
      last.input.length < INPUT_CHARS
    ) {
      last.input += control.input;
    } else if (control) queue.push(control);
    if (isSending || !id) return;
    isSending = true;
    for (let next = queue.shift(); next && id; next = queue.shift()) {
      // A terminal that has closed says so in its stream.
      await ask(`terminal/${id}`, next).catch(() => {});
    }
    isSending = false;
  }

  /** @param {string} text */
  function type(text) {
    for (const [input] of text.matchAll(new RegExp(`.{1,${INPUT_CHARS}}`, "gsu"))) send({ input });
  }

  /** @param {{id?: string, screen?: {rows: [number, Span[]][], modes: Modes}}} frame */
  function receive(frame) {
    if (frame.id) {
      id = frame.id;
      render(status, "Shift+Tab leaves the terminal. It ends when you leave this sandbox's page.");
      send();
    }
    if (!frame.screen) return;
    modes = frame.screen.modes;
    while (rows.children.length < modes.height) rows.append(h("div"));
    while (rows.children.length > modes.height) rows.lastChild?.remove();
    for (const [number, spans] of frame.screen.rows)
      rows.children[number].replaceChildren(...spans.map(styled));
  }

  async function open() {
    [connection, queue] = [new AbortController(), []];
    rows.replaceChildren();
    render(status, "Starting a shell…");
    keys.focus();
    let outcome = "the connection was lost, and the shell has ended with it";
    try {
      const run = () =>
        stream("terminal", { sandbox, size: size() }, connection.signal, (frame) => {
          if ("exit" in frame) outcome = "the shell has ended";
          receive(frame);
        });
      if (!(await inFreeSlot(run)))
        outcome = `this browser has ${SLOTS} terminals open; close one, or use \`cryobox shell\``;
    } catch (error) {
      if (error instanceof Refusal) outcome = error.message;
    }
    id = "";
    const again = button("Open another", open);
    status.replaceChildren(h("span", { role: "status" }, sentence(outcome)), again);
    if (document.activeElement === keys) again.focus();
  }

  keys.onkeydown = (event) => {
    if (event.shiftKey && ["PageUp", "PageDown"].includes(event.key)) {
      event.preventDefault();
      send({ scroll: (event.key === "PageUp" ? 1 : -1) * size().rows });
      return;
    }
    const text = event.isComposing ? undefined : encode(event, modes);
    if (text === undefined) return;
    event.preventDefault();
    type(text);
  };
  const takeText = () => {
    type(keys.value.replaceAll("\n", "\r"));
    keys.value = "";
  };
  keys.oninput = (event) => (event instanceof InputEvent && event.isComposing) || takeText();
  keys.addEventListener("compositionend", takeText);
  keys.onpaste = (event) => {
    event.preventDefault();
    const text = (event.clipboardData?.getData("text") ?? "").replace(/\r?\n/g, "\r");
    const safe = text.replaceAll(ESCAPE, "");
    type(modes?.bracketed_paste ? `\x1b[200~${safe}\x1b[201~` : safe);
  };
  // A selection stays, so that it can be copied.
  view.onclick = () => getSelection()?.toString() || keys.focus({ preventScroll: true });
  let wheeled = 0;
  view.onwheel = (event) => {
    event.preventDefault();
    wheeled -= event.deltaMode ? event.deltaY : event.deltaY / ruler.offsetHeight;
    const lines = Math.trunc(wheeled);
    wheeled -= lines;
    const arrow = `${modes?.application_cursor ? "\x1bO" : "\x1b["}${lines > 0 ? "A" : "B"}`;
    if (modes?.alternate) type(arrow.repeat(Math.abs(lines)));
    else if (lines) send({ scroll: lines });
  };
  new ResizeObserver(() => id && rows.clientWidth > 0 && send({ resize: size() })).observe(rows);

  return { element, open, close: () => connection.abort() };
}

/**
 * What a terminal sends for a key. The browser handles the others, and plain characters.
 * @param {KeyboardEvent} event
 * @param {Modes | undefined} modes
 */
function encode({ key, ctrlKey, altKey, shiftKey, metaKey }, modes) {
  if (metaKey || (shiftKey && ["Tab", "Insert"].includes(key))) return undefined;
  if (Object.hasOwn(CURSOR_KEYS, key)) {
    const modifiers = 1 + Number(shiftKey) + 2 * Number(altKey) + 4 * Number(ctrlKey);
    const start = modifiers > 1 ? `[1;${modifiers}` : modes?.application_cursor ? "O" : "[";
    return ESCAPE + start + CURSOR_KEYS[key];
  }
  if (Object.hasOwn(KEYS, key)) return (altKey ? ESCAPE : "") + KEYS[key];
  // Both together are AltGr on some keyboards.
  if (key.length > 1 || ctrlKey === altKey) return undefined;
  if (altKey) return /[ -~]/.test(key) ? ESCAPE + key : undefined;
  const isControl = /[ a-z[\\\]^_@]/.test(key) && key !== "v";
  return isControl ? String.fromCharCode(key.charCodeAt(0) & 0x1f) : undefined;
}

/** @param {Span} span */
function styled([text, foreground, background, flags]) {
  const colours = [colour(foreground, "--terminal-text"), colour(background, "--terminal")];
  const [color, backgroundColor] = flags.includes("r") ? colours.reverse() : colours;
  const element = h("span", [...flags].map((flag) => `t-${flag}`).join(" "), text);
  Object.assign(element.style, { color, backgroundColor });
  return element;
}

/**
 * @param {Colour} given
 * @param {string} otherwise
 */
function colour(given, otherwise) {
  if (given === null) return `var(${otherwise})`;
  if (Array.isArray(given)) return `rgb(${given.join(" ")})`;
  if (given < 16) return `var(--ansi-${given})`;
  const level = (/** @type {number} */ step) => (step ? 55 + 40 * step : 0);
  const cube = [36, 6, 1].map((unit) => level(Math.floor((given - 16) / unit) % 6));
  return `rgb(${(given < 232 ? cube : Array(3).fill(8 + 10 * (given - 232))).join(" ")})`;
}
