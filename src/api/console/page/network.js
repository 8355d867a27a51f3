// A sandbox's network: the ports that lead in, and the hosts that it has asked for.

/** @import {Contact, Details, Sandbox} from "./types.js" */
import { act } from "./api.js";
import { attempt, confirm } from "./dialogs.js";
import { badge, button, h, render, table } from "./dom.js";
import { ago, count, plain } from "./format.js";

/** @type {Record<string, string>} */
const DENIALS = {
  no_network: "It has no network",
  not_listed: "Not on its allow list",
  denied: "On its deny list",
  above_ceiling: "The operator does not allow it",
  not_public: "A private address; the operator can list it in network.allow_private",
  own_listener: "cryobox itself listens there",
};

/** @param {string} sandbox */
export function portsPanel(sandbox) {
  /** @type {Map<string, string>} By the port in the sandbox and on the host. */
  const links = new Map();
  const list = h("div");
  const number = { type: "number", min: 1, max: 65535, required: true, placeholder: "3000" };
  const input = h("input", { ...number, "aria-label": "Port" });
  /** @type {(port: string, open: boolean) => Promise<string>} */
  const expose = (port, open) => act("expose", { sandbox, port: Number(port), open });
  const form = h("form", "toolbar", input, h("button", {}, "Expose port"));
  form.onsubmit = (event) => {
    event.preventDefault();
    attempt("Exposing", () => expose(input.value, true)).then(() => form.reset());
  };
  const note = "Opening a preview wakes the sandbox. Anyone who has its link can use it for a day.";
  const element = h("div", "scroll", form, list, h("p", "note", note));

  /** @param {[string, number]} ports */
  function line([port, hostPort]) {
    const key = `${port}:${hostPort}`;
    if (!links.has(key) && !element.hidden) {
      links.set(key, "");
      act("preview", { sandbox, port: Number(port) }).then(
        (link) => links.set(key, link),
        () => setTimeout(() => links.delete(key), 5000),
      );
    }
    const href = links.get(key);
    const link =
      href && h("a", { href, target: "_blank", rel: "noopener noreferrer" }, new URL(href).host);
    const loss = "Its connections are cut, and its links stop working.";
    const close = () =>
      confirm(`Close port ${port}?`, loss, "Close port", () => expose(port, false));
    return {
      key,
      cells: [port, link, `127.0.0.1:${hostPort}`, button("Close", close, "quiet danger")],
    };
  }

  /** @param {Sandbox} sandbox */
  function draw({ details }) {
    const columns = ["Port|short mono", "Preview|mono", "On the host|wide mono muted", "|actions"];
    const empty = "No port is exposed. Expose one to preview a server that runs in the sandbox.";
    render(list, table(columns, Object.entries(details.ports).map(line), empty));
  }

  return { element, draw };
}

/** @param {string} sandbox */
export function networkPanel(sandbox) {
  const element = h("div", "scroll");

  /** @type {(contact: Contact, details: Details) => {key: string, cells: any[]}} */
  function line({ host, denial, count: attempts, last_at }, { network, allow_hosts, deny_hosts }) {
    const isOwners = ["no_network", "not_listed", "denied"].includes(denial ?? "");
    const isListed = denial === "denied" ? !deny_hosts.includes(host) : allow_hosts.includes(host);
    const isAllowed = isOwners && denial !== "denied" && (isListed || network === "public");
    const allow = () =>
      attempt("Allowing", () => act("allow_host", { sandbox, host }), `Allowed ${plain(host)}`);
    const mayAllow = isOwners && !isAllowed && !isListed;
    const reason = isAllowed ? "It has been allowed since" : denial && DENIALS[denial];
    const cells = [
      plain(host),
      denial ? badge(isAllowed ? "paused" : "timeout", "denied") : badge("ok", "reached"),
      reason,
      count(attempts),
      ago(last_at),
      mayAllow && button("Allow", allow, { "aria-label": `Allow ${plain(host)}` }),
    ];
    return { key: host, cells };
  }

  /** @type {(sandbox: Sandbox, hosts: Contact[]) => void} */
  function draw({ details }, hosts) {
    const { network, allow_hosts, deny_hosts } = details;
    const chips = (/** @type {string[]} */ all) => all.map((it) => h("span", "chip", plain(it)));
    const policy = {
      public: "It may reach the internet, and no private address.",
      allowlist: allow_hosts.length > 0 ? "It may reach only " : "Its allow list is empty.",
      none: "It has no network.",
    }[network];
    const denied = deny_hosts.length > 0 && [" It may not reach ", ...chips(deny_hosts)];
    // In a fixed order, so that no button moves under the pointer.
    const sorted = hosts.toSorted(
      (a, b) => Number(!a.denial) - Number(!b.denial) || a.host.localeCompare(b.host),
    );
    const columns = [
      "Host|mono",
      "Result|short",
      "Why|wide muted",
      "Times|number roomy",
      "Last|time roomy muted",
      "|actions",
    ];
    const rows = sorted.map((contact) => line(contact, details));
    render(
      element,
      h("p", "note", policy, chips(allow_hosts), denied),
      table(columns, rows, "It has not asked for any host yet."),
    );
  }

  return { element, draw };
}
