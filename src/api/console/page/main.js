// Signs in, shows the screen that the address names, and keeps that connected.

/** @import {Hello, Route, Screen} from "./types.js" */
import { isSignedIn, live, signals, signIn, signOut } from "./api.js";
import { dialog, field, sentence, snippet, toast } from "./dialogs.js";
import { button, h, render } from "./dom.js";
import { hostScreen } from "./host.js";
import { imagesScreen, secretsScreen, volumesScreen } from "./resources.js";
import { sandboxScreen } from "./sandbox.js";
import { sandboxesScreen } from "./sandboxes.js";
import { snapshotsScreen } from "./snapshots.js";

/** @type {Record<string, (route: Route) => Screen>} */
const SCREENS = {
  sandboxes: (route) => (route.path[1] ? sandboxScreen(route) : sandboxesScreen(route)),
  snapshots: snapshotsScreen,
  images: imagesScreen,
  volumes: volumesScreen,
  secrets: secretsScreen,
  host: hostScreen,
};
const THEMES = ["auto", "light", "dark"];
const THEME = "cryobox.theme";
const SHORTCUTS = [
  ["1 to 6", "Go to a screen"],
  ["/", "Search sandboxes"],
  ["j, k", "Next or previous row"],
  ["Enter", "Open the row"],
  ["x", "Select the row"],
  ["n", "New sandbox"],
  ["Esc", "Close a dialog, or leave a field"],
  ["Shift+Tab", "Leave the terminal"],
];

const [bar, banner, main] = ["bar", "connection", "screen"].map(
  (id) => /** @type {HTMLElement} */ (document.getElementById(id)),
);
/** @type {Screen | undefined} */
let screen;
/** @type {Hello | undefined} */
let hello;
let [connection, isDrawDue] = [new AbortController(), false];

/** @returns {Route} */
function currentRoute() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/);
  const parts = path.split("/").map((part) => new URLSearchParams(`=${part}`).get("") ?? "");
  const isKnown = Object.hasOwn(SCREENS, parts[0]);
  return { path: isKnown ? parts : ["sandboxes"], query: new URLSearchParams(query) };
}

async function navigate() {
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  if (code) {
    history.replaceState(null, "", "#/sandboxes");
    const problem = await signIn({ code }).catch((error) => error);
    if (problem && isSignedIn()) toast("").fail(problem);
    return restart(problem);
  }
  const route = currentRoute();
  if (!screen?.follow?.(route)) show(route);
  drawBar();
}

/**
 * The person at the page may be another now.
 * @param {unknown} [problem] Why signing in has failed.
 */
function restart(problem) {
  hello = undefined;
  for (const open of document.querySelectorAll("dialog")) open.close();
  show(currentRoute(), problem);
  drawBar();
}

/** @type {(route: Route, problem?: unknown) => void} */
function show(route, problem) {
  screen?.close?.();
  screen = isSignedIn() ? SCREENS[route.path[0]](route) : undefined;
  document.title = `${screen?.title ?? "Sign in"} · cryobox`;
  main.replaceChildren(screen?.element ?? signInForm(problem));
  connect();
}

/** A hidden tab has no stream, since a browser allows only six connections to a server. */
async function connect() {
  connection.abort();
  connection = new AbortController();
  const [shown, { signal }] = [screen, connection];
  if (!shown) return report(null);
  if (document.hidden) return;
  try {
    await live(shown.request(), signal, receive, report);
  } catch (error) {
    if (signal.aborted) return;
    shown.close?.();
    screen = undefined;
    report(null);
    const back = h("a", { href: "#/sandboxes" }, "Back to the sandboxes");
    main.replaceChildren(h("div", "gate", h("p", { role: "alert" }, sentence(error)), back));
  }
}

/** @param {import("./types.js").Frame} frame */
function receive(frame) {
  screen?.receive(frame);
  if (frame.hello) {
    hello = frame.hello;
    drawBar();
  } else if (!isDrawDue) {
    isDrawDue = true;
    requestAnimationFrame(() => {
      isDrawDue = false;
      screen?.draw();
    });
  }
}

/** @param {string | null} problem */
function report(problem) {
  main.classList.toggle("stale", problem !== null);
  render(banner, problem && [h("strong", {}, "Reconnecting. "), ...sentence(problem)]);
}

function drawBar() {
  const theme = THEMES.find((it) => it === localStorage.getItem(THEME)) ?? THEMES[0];
  document.documentElement.dataset.theme = theme;
  const nextTheme = () => {
    localStorage.setItem(THEME, THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length]);
    drawBar();
  };
  const link = (/** @type {string} */ name) => {
    const attributes = {
      href: `#/${name}`,
      "aria-current": currentRoute().path[0] === name && "page",
    };
    return h("a", attributes, name[0].toUpperCase() + name.slice(1));
  };
  const names = Object.keys(SCREENS).filter((name) => name !== "host" || hello?.is_admin);
  const logo = h("img", { src: "icon.svg", alt: true });
  render(
    bar,
    h("span", { class: "brand", title: hello?.version }, logo, "cryobox"),
    isSignedIn() && h("nav", { class: "tabs", "aria-label": "Screens" }, names.map(link)),
    h(
      "div",
      "group push",
      h("span", "mono muted wide", hello?.owner),
      button(`Theme: ${theme}`, nextTheme, "quiet"),
      isSignedIn() && [
        button("Shortcuts", showShortcuts, "quiet wide"),
        button("Sign out", signOut, "quiet"),
      ],
    ),
  );
}

/** @param {unknown} problem */
function signInForm(problem) {
  const alert = h("p", { class: "problem", role: "alert" }, problem ? sentence(problem) : []);
  const token = h("input", { type: "password", required: true, placeholder: "e2b_…" });
  const form = h(
    "form",
    "welcome sign-in",
    h("h1", {}, "Sign in"),
    h("p", "muted", "On the machine that runs cryobox, this gives you a link:"),
    snippet("cryobox console"),
    field("Or use a token", token),
    alert,
    h("button", "primary", "Sign in"),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    signIn({ token: token.value }).then(restart, (error) => render(alert, sentence(error)));
  };
  return form;
}

function showShortcuts() {
  const rows = SHORTCUTS.flatMap(([keys, what]) => [
    h("dt", {}, h("kbd", {}, keys)),
    h("dd", {}, what),
  ]);
  dialog("Shortcuts", [h("dl", "shortcuts", rows)]);
}

/** @param {number} step */
function moveRow(step) {
  const all = /** @type {HTMLElement[]} */ ([...main.querySelectorAll(".row-link")]);
  const links = all.filter((link) => link.offsetParent);
  const at = links.findIndex((link) => link.closest("tr")?.contains(document.activeElement));
  links[Math.max(0, at + step)]?.focus();
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  const { key, target, ctrlKey, altKey, metaKey } = event;
  if (ctrlKey || altKey || metaKey || document.querySelector("dialog")) return;
  if (!(target instanceof HTMLElement) || target.matches("textarea, select")) return;
  if (target.matches("input:not([type=checkbox])")) {
    if (key === "Escape") target.blur();
    if (key === "ArrowDown" && target.id === "search") moveRow(1);
    return;
  }
  /** @type {Record<string, () => unknown>} */
  const actions = {
    "/": () => document.getElementById("search")?.focus(),
    "?": showShortcuts,
    j: () => moveRow(1),
    k: () => moveRow(-1),
    n: () => document.getElementById("new")?.click(),
    x: () => target.closest("tr")?.querySelector("input")?.click(),
  };
  if (Object.hasOwn(actions, key)) actions[key]();
  else if (/^[1-6]$/.test(key)) bar.querySelectorAll("a")[Number(key) - 1]?.click();
  else return;
  event.preventDefault();
}

addEventListener("hashchange", navigate);
addEventListener("keydown", onKey);
document.addEventListener("visibilitychange", connect);
signals.addEventListener("refresh", connect);
signals.addEventListener("session", () => restart());
setInterval(() => document.hidden || screen?.draw(), 1000);
navigate();
