// One sandbox: its figures, and a tab for each way of looking at it.

/** @import {Contact, Route, Sandbox, Screen} from "./types.js" */
/** @import {Child} from "./dom.js" */
import { badge, button, h, render } from "./dom.js";
import { filesPanel } from "./files.js";
import { ago, expiry, mebibytes, nameOf, plain, plural } from "./format.js";
import { networkPanel, portsPanel } from "./network.js";
import { buttonsFor } from "./operations.js";
import { gauges } from "./sandboxes.js";
import { terminalPanel } from "./terminal.js";
import { timelinePanel } from "./timeline.js";

const TABS = ["timeline", "terminal", "files", "ports", "network"];

/**
 * @param {Route} route
 * @returns {Screen}
 */
export function sandboxScreen(route) {
  const id = route.path[1];
  let tab = "";
  /** @type {Sandbox | undefined} */
  let sandbox;
  /** @type {Contact[]} */
  let hosts = [];
  const [timeline, terminal, files] = [timelinePanel(id), terminalPanel(id), filesPanel(id)];
  const [ports, network] = [portsPanel(id), networkPanel(id)];
  const panels = [timeline, terminal, files, ports, network].map((panel) => panel.element);
  /** Those that wake the sandbox. They open by a click, and never by loading the page. */
  const closed = new Map([
    ["terminal", terminal.open],
    ["files", files.open],
  ]);
  const [header, facts, gate] = [h("div", "title"), h("dl", "facts"), h("div", "gate")];
  const tabs = h("nav", { class: "tabs", "aria-label": "Sandbox" });
  const element = h("section", "screen", header, facts, tabs, gate, panels);

  function open() {
    const start = closed.get(tab);
    closed.delete(tab);
    draw();
    start?.();
  }

  /** @param {Route} route */
  function follow({ path }) {
    if (path[0] !== "sandboxes" || path[1] !== id) return false;
    tab = TABS.includes(path[2]) ? path[2] : TABS[0];
    if (sandbox && sandbox.state !== "hibernated") open();
    draw();
    if (tab === "timeline") timeline.reveal();
    return true;
  }

  function draw() {
    for (const [index, panel] of panels.entries())
      panel.hidden = TABS[index] !== tab || closed.has(tab);
    gate.hidden = !closed.has(tab) || !sandbox;
    if (!sandbox) return;
    const isHibernated = sandbox.state === "hibernated";
    document.title = `${nameOf(sandbox)} · cryobox`;
    const leave = () => location.assign("#/sandboxes");
    render(
      header,
      h("h1", {}, nameOf(sandbox)),
      badge(sandbox.state),
      sandbox.name && h("span", "mono muted", sandbox.id),
      h("div", "group push", buttonsFor([sandbox], leave, isHibernated)),
    );
    render(facts, factsOf(sandbox));
    const counts = {
      ports: Object.keys(sandbox.details.ports).length,
      network: hosts.filter((host) => host.denial).length,
    };
    const link = (/** @type {string} */ name) => {
      const number = name === "ports" || name === "network" ? counts[name] : 0;
      const href = `#/sandboxes/${encodeURIComponent(id)}/${name}`;
      const text = name === "network" ? `${number} denied` : number;
      const note = number > 0 && h("span", name === "network" ? "count warning" : "count", text);
      const label = name[0].toUpperCase() + name.slice(1);
      return h("a", { href, "aria-current": name === tab && "page" }, label, note);
    };
    render(tabs, TABS.map(link));
    const verb = tab === "files" ? "Browse files" : "Open a terminal";
    const warning = isHibernated && h("p", "muted", "It is hibernated, and this wakes it.");
    render(gate, warning, button(verb, open, "primary"));
    timeline.draw(isHibernated);
    ports.draw(sandbox);
    network.draw(sandbox, hosts);
  }

  follow(route);
  return {
    element,
    title: "Sandbox",
    request: () => ({ screen: "sandbox", id }),
    receive(frame) {
      sandbox = frame.view ?? sandbox;
      hosts = frame.hosts ?? frame.history?.hosts ?? hosts;
      timeline.receive(frame);
    },
    draw,
    follow,
    close: terminal.close,
  };
}

/** @param {Sandbox} sandbox */
function factsOf(sandbox) {
  const { source, host, expires_at, mounts, secrets } = sandbox.details;
  const [cpu, memory, disk] = gauges(sandbox);
  const chips = (/** @type {string[]} */ all) =>
    all.length > 0 &&
    all.map((text) => h("span", { class: "chip", title: plain(text) }, plain(text)));
  const mounted = mounts.map((it) => `${it.source} → ${it.path}${it.read_only ? " (ro)" : ""}`);
  /** @type {[string, Child | Child[]][]} */
  const facts = [
    [`CPU of ${plural(sandbox.cpus, "core")}`, cpu],
    [`Memory of ${mebibytes(sandbox.memory_mb)}`, memory],
    [`Disk of ${mebibytes(sandbox.disk_mb)}`, disk],
    ["Image", plain(sandbox.image)],
    ["Host", host && plain(host)],
    ["Copy of", source && h("a", { href: "#/snapshots" }, nameOf(source))],
    ["Created", ago(sandbox.created_at)],
    ["Expires", expires_at !== null && expiry(expires_at)],
    ["Labels", chips(Object.entries(sandbox.labels).map((label) => label.join("=")))],
    ["Mounts", chips(mounted)],
    ["Secrets", chips(secrets)],
  ];
  const given = facts.filter(([, value]) => value);
  return given.map(([term, value]) => h("div", {}, h("dt", {}, term), h("dd", {}, value)));
}
