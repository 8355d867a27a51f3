// Images with their builds, volumes, and secrets.

/** @import {Screen} from "./types.js" */
/** @import {Child} from "./dom.js" */
import { act } from "./api.js";
import { confirm, sentence } from "./dialogs.js";
import { badge, button, gauge, h, heading, render, table } from "./dom.js";
import { ago, bytes, duration, mebibytes, plain, printed } from "./format.js";

/**
 * @typedef {{name: string, digest: string, size: number, languages: string[], shared: boolean}}
 *   Image
 * @typedef {{id: number, image: string, status: string, duration_ms: number, error: string | null,
 *   log: string}} Build
 * @typedef {{name: string, size_mb: number, used_mb: number, is_limited: boolean,
 *   created_at: string, sandboxes: string[]}} Volume
 * @typedef {{name: string, hosts: string[], updated_at: string}} Secret
 */

const LINKS_SHOWN = 3;

/**
 * A screen that only draws what the daemon sends.
 * @template View
 * @param {string} title
 * @param {(view: View, isAdmin: boolean) => Child[]} content
 * @returns {Screen}
 */
export function simpleScreen(title, content) {
  const element = h("section", "screen scroll");
  /** @type {View | undefined} */
  let view;
  let isAdmin = false;
  return {
    element,
    title,
    request: () => ({ screen: title.toLowerCase() }),
    receive(frame) {
      [view, isAdmin] = [frame.view ?? view, frame.hello?.is_admin ?? isAdmin];
    },
    draw: () => view && render(element, content(view, isAdmin)),
  };
}

/** @type {(kind: string, name: string, loss: string) => HTMLElement} */
export function removal(kind, name, loss) {
  const remove = () => act(`remove_${kind}`, { name });
  const ask = () => confirm(`Remove the ${kind} ${plain(name)}?`, loss, "Remove", remove);
  return button("Remove", ask, { class: "quiet danger", "aria-label": `Remove ${plain(name)}` });
}

/** @param {string} text */
const note = (text) => h("p", "note", sentence(text));

export function imagesScreen() {
  /** @type {Map<number, boolean>} Whether each build's log is open. */
  const opened = new Map();

  /** @param {Build} build */
  function log({ id, image, status, duration_ms, error, log }) {
    if (!opened.has(id)) opened.set(id, status === "running");
    const ontoggle = (/** @type {any} */ event) => {
      opened.set(id, event.target.open);
      screen.draw();
    };
    const times = h("span", "muted push", `${duration(duration_ms)} · ${ago(id / 1e6)}`);
    const open = opened.get(id);
    return h(
      "details",
      { class: "card build", "data-key": id, open, ontoggle },
      h("summary", {}, h("strong", "mono", plain(image)), badge(status), times),
      open && h("div", "output", h("pre", {}, printed(log) || "It has printed nothing.")),
      open && error && h("div", "output error", h("pre", {}, printed(error))),
    );
  }

  /**
   * @type {(view: {images: Image[], default: string | null, builds: Build[]}, isAdmin: boolean) =>
   *   Child[]}
   */
  function content({ images, builds, default: usual }, isAdmin) {
    const loss = "Sandboxes that run on it keep it. No new one can start from it.";
    const rows = images.map(({ name, digest, size, languages, shared }) => ({
      key: name,
      cells: [
        [plain(name), name === usual && h("span", "count", "default")],
        languages.join(", "),
        shared ? "everyone" : "you",
        digest.replace(/^sha256[:-]/, "").slice(0, 12),
        bytes(size),
        (isAdmin || !shared) && removal("image", name, loss),
      ],
    }));
    const columns = [
      "Name|mono",
      "Languages|roomy muted",
      "For|short wide muted",
      "Digest|time wide mono muted",
      "Size|number",
      "|actions",
    ];
    const none =
      "the latest builds appear here, from `cryobox image build`, an agent or E2B's SDKs";
    return [
      heading("Images"),
      table(columns, rows, "No image is installed. Run cryobox setup."),
      heading("Builds"),
      builds.length > 0 ? h("div", "stack", builds.map(log)) : note(none),
    ];
  }

  const screen = simpleScreen("Images", content);
  return screen;
}

export function volumesScreen() {
  /** @param {Volume} volume */
  function line({ name, size_mb, used_mb, is_limited, created_at, sandboxes }) {
    const link = (/** @type {string} */ id) =>
      h("a", { href: `#/sandboxes/${id}`, class: "chip" }, id);
    const more = sandboxes.length - LINKS_SHOWN;
    const cells = [
      plain(name),
      [...sandboxes.slice(0, LINKS_SHOWN).map(link), more > 0 && `+${more}`],
      is_limited ? gauge(used_mb / size_mb, mebibytes(used_mb)) : mebibytes(used_mb),
      is_limited ? mebibytes(size_mb) : "none",
      ago(created_at),
      removal("volume", name, "Its files are destroyed for good."),
    ];
    return { key: name, cells };
  }
  const columns = [
    "Name|mono",
    "Sandboxes|roomy",
    "Used|use",
    "Limit|number roomy muted",
    "Created|time wide muted",
    "|actions",
  ];
  return simpleScreen("Volumes", (/** @type {Volume[]} */ volumes) => [
    heading("Volumes"),
    table(columns, volumes.map(line), "No volumes yet."),
    note(
      "a volume keeps files for several sandboxes. Attach one with `cryobox create -v NAME:/PATH`",
    ),
  ]);
}

export function secretsScreen() {
  /** @param {Secret} secret */
  function line({ name, hosts, updated_at }) {
    const loss = "Its value is gone for good, and sandboxes can no longer use it.";
    const chips = hosts.map((host) => h("span", "chip", plain(host)));
    return {
      key: name,
      cells: [plain(name), chips, ago(updated_at), removal("secret", name, loss)],
    };
  }
  const columns = ["Name|mono", "Sent only to|wraps", "Changed|time roomy muted", "|actions"];
  return simpleScreen("Secrets", (/** @type {Secret[]} */ secrets) => [
    heading("Secrets"),
    table(columns, secrets.map(line), "No secrets yet."),
    note("values never come to this page. Set one with `cryobox secret set NAME --host HOST`"),
  ]);
}
