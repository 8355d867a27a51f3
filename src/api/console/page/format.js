// Turns figures, times and other people's text into what the page shows.

const HIDDEN = /[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu;
const ESCAPE = "\x1b";
const ESCAPE_CODES = new RegExp(
  `${ESCAPE}(?:\\[[ -?]*[@-~]|[\\]PX^_][^\x07${ESCAPE}\n]*|[ -/]*[0-~])`,
  "g",
);
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { dateStyle: "full" });
const COUNT = new Intl.NumberFormat("en");

/**
 * A name on one line, which cannot reorder itself or what is beside it.
 * @param {string} text
 */
export const plain = (text) => text.replace(HIDDEN, "\ufffd");

/** @param {{id: string, name?: string | null}} thing */
export const nameOf = (thing) => plain(thing.name || thing.id);

/**
 * What a terminal would be left showing: no escape codes, and each redrawn line in its last state.
 * @param {string} text
 */
export function printed(text) {
  const lines = text.replace(ESCAPE_CODES, "").split("\n");
  const last = lines.map((line) => line.split("\r").findLast((part) => part) ?? "");
  const shown = last.map((line) => line.replaceAll("\x07", "").split("\t").map(plain).join("\t"));
  return shown.join("\n").trimEnd();
}

/** @param {number} number */
export const count = (number) => COUNT.format(number);

/**
 * @param {number} number
 * @param {string} noun
 */
export function plural(number, noun) {
  const many = noun.endsWith("x") ? `${noun}es` : noun.replace(/y$/, "ie").concat("s");
  return `${count(number)} ${number === 1 ? noun : many}`;
}

/** @param {number} size */
export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, size)) / 10));
  const scaled = size / 1024 ** power;
  const digits = scaled < 10 && !Number.isInteger(scaled) ? 1 : 0;
  return `${scaled.toFixed(digits)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} size */
export const mebibytes = (size) => (size ? bytes(size * 2 ** 20) : "< 1 MiB");

/** @param {number} seconds */
export function span(seconds) {
  if (seconds >= 2 * 86400) return `${Math.floor(seconds / 86400)} d`;
  if (seconds >= 2 * 3600) return `${Math.floor(seconds / 3600)} h`;
  return seconds >= 60 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds)} s`;
}

/** @param {number} milliseconds */
export function duration(milliseconds) {
  if (milliseconds < 10 && !Number.isInteger(milliseconds)) return `${milliseconds.toFixed(1)} ms`;
  if (milliseconds < 1000) return `${Math.round(milliseconds)} ms`;
  return milliseconds < 10_000
    ? `${(milliseconds / 1000).toFixed(1)} s`
    : span(milliseconds / 1000);
}

/**
 * It does not count seconds, so that a list is still while nothing happens.
 * @param {number | string} time
 */
export function ago(time) {
  const seconds = Date.now() / 1000 - (typeof time === "string" ? Date.parse(time) / 1000 : time);
  return seconds < 60 ? "just now" : `${span(seconds)} ago`;
}

/** @param {number | null} time */
export const expiry = (time) =>
  time === null ? "never" : `in ${span(Math.max(0, time - Date.now() / 1000))}`;

/** @param {number} milliseconds */
export const clock = (milliseconds) => CLOCK.format(milliseconds);

/** @param {number} milliseconds */
export const day = (milliseconds) => DAY.format(milliseconds);
