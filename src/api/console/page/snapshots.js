// Snapshots as a tree: each sandbox has its snapshots below it, and each snapshot its copies.

/** @import {Screen} from "./types.js" */
import { act } from "./api.js";
import { confirm } from "./dialogs.js";
import { button, h, heading, render, table } from "./dom.js";
import { ago, bytes, count, expiry, nameOf, plain } from "./format.js";
import { create } from "./operations.js";

/**
 * @typedef {object} Item
 * @property {string} id
 * @property {string | null} [name]
 * @property {string | null} source The snapshot that it, or its sandbox, is a copy of.
 * @property {number} created_at
 * @typedef {Item & {sandbox: string, image: string, size: number, expires_at: number | null}}
 *   Snapshot
 * @typedef {{item: Item, snapshot?: Snapshot, hasEnded?: boolean, parent?: Branch,
 *   children: Branch[]}} Branch
 */

/** @typedef {boolean[]} Depth For each level below the root, whether a sibling follows there. */

const CHILDREN_SHOWN = 20;
const MAX_ROWS = 1000;
const MAX_INDENT = 12;

/**
 * @param {Snapshot[]} snapshots
 * @param {Item[]} sandboxes
 */
function grow(snapshots, sandboxes) {
  /** @type {Map<string, Branch>} */
  const all = new Map(sandboxes.map((item) => [item.id, { item, children: [] }]));
  for (const snapshot of snapshots) {
    const { sandbox: id, source, created_at } = snapshot;
    if (!all.has(id))
      all.set(id, { item: { id, source, created_at }, hasEnded: true, children: [] });
    all.set(snapshot.id, { item: snapshot, snapshot, children: [] });
  }
  /** @type {Branch[]} */
  const roots = [];
  for (const branch of [...all.values()].sort((a, b) => a.item.created_at - b.item.created_at)) {
    const parent = all.get(branch.snapshot?.sandbox ?? branch.item.source ?? "");
    // Imported records can name anything as their source, even each other.
    let ancestor = parent;
    while (ancestor && ancestor !== branch) ancestor = ancestor.parent;
    branch.parent = ancestor ? undefined : parent;
    (branch.parent?.children ?? roots).push(branch);
  }
  return roots.filter((root) => root.snapshot || root.children.length > 0).reverse();
}

/** @returns {Screen} */
export function snapshotsScreen() {
  /** @type {Branch[] | undefined} */
  let roots;
  let [total, limit, drawnAt] = [0, MAX_ROWS, 0];
  /** @type {Map<string, number>} How many children of each are shown, if more than usual. */
  const expanded = new Map();
  const element = h("section", "screen scroll");
  const redraw = () => {
    drawnAt = 0;
    draw();
  };

  /** @type {(branch: Branch, snapshot: Snapshot) => (HTMLElement | false)[]} */
  function actions({ parent }, snapshot) {
    const name = nameOf(snapshot);
    const sandbox = parent && !parent.hasEnded && parent.item;
    const loss = "All that has changed in it since is lost: files, variables and processes.";
    const restore = () => act("restore", { sandbox: snapshot.sandbox, snapshot: snapshot.id });
    const remove = () => act("delete_snapshot", { snapshot: snapshot.id });
    const gone = "It is gone for good. Its copies are not harmed.";
    /** @type {(verb: string, work: () => unknown, kind?: string) => HTMLElement} */
    const action = (verb, work, kind = "") =>
      button(verb, work, { class: `quiet ${kind}`, "aria-label": `${verb}: ${name}` });
    return [
      !!sandbox &&
        action("Roll back", () =>
          confirm(`Roll ${nameOf(sandbox)} back to ${name}?`, loss, "Roll back", restore),
        ),
      action("Copy", () => create(snapshot)),
      action("Delete", () => confirm(`Delete ${name}?`, gone, "Delete", remove), "danger"),
    ];
  }

  /** @type {(depth: Depth, ...content: HTMLElement[]) => HTMLElement} */
  function indented(depth, ...content) {
    const guides = depth.map((hasMore, level) => {
      const kinds = level === depth.length - 1 ? ["ends", "forks"] : ["", "passes"];
      return h("span", `guide ${kinds[Number(hasMore)]}`);
    });
    return h("span", "branch", guides, content);
  }

  /** @type {(branch: Branch, depth: Depth) => {key: string, cells: any[]}} */
  function line(branch, depth) {
    const { item, snapshot, hasEnded } = branch;
    if (snapshot) {
      const name = indented(
        depth,
        h("span", "mark snapshot"),
        h("span", { title: item.id }, nameOf(item)),
      );
      const { image, size, created_at, expires_at } = snapshot;
      const cells = [
        name,
        "snapshot",
        plain(image),
        bytes(size),
        ago(created_at),
        expiry(expires_at),
      ];
      return { key: item.id, cells: [...cells, actions(branch, snapshot)] };
    }
    const link = hasEnded
      ? h("span", "muted", item.id || "An imported sandbox")
      : h("a", { href: `#/sandboxes/${item.id}`, class: "row-link" }, nameOf(item));
    const kind = `${hasEnded ? "ended " : ""}${item.source ? "copy" : "sandbox"}`;
    const created = !hasEnded && ago(item.created_at);
    return {
      key: `of ${item.id}`,
      cells: [indented(depth, h("span", "mark"), link), kind, "", "", created, "", ""],
    };
  }

  function draw() {
    // Only its ages change by themselves.
    if (!roots || Date.now() - drawnAt < 10_000) return;
    drawnAt = Date.now();
    const rows = [];
    /** @type {[Branch | {more: Branch}, Depth][]} */
    const stack = roots.toReversed().map((root) => [root, []]);
    for (let next = stack.pop(); next; next = rows.length < limit ? stack.pop() : undefined) {
      const [branch, depth] = next;
      const { item, children } = "more" in branch ? branch.more : branch;
      const shown = expanded.get(item.id) ?? CHILDREN_SHOWN;
      if ("more" in branch) {
        const expand = () => expanded.set(item.id, shown + 10 * CHILDREN_SHOWN) && redraw();
        const more = button(`${count(children.length - shown)} more`, expand, "link");
        rows.push({
          key: `more ${item.id}`,
          cells: [indented(depth, more), "", "", "", "", "", ""],
        });
        continue;
      }
      rows.push(line(branch, depth));
      const deeper = (/** @type {boolean} */ hasMore) => [...depth, hasMore].slice(-MAX_INDENT);
      if (children.length > shown) stack.push([{ more: branch }, deeper(false)]);
      for (const child of children.slice(0, shown).reverse()) {
        stack.push([child, deeper(child !== children.at(-1))]);
      }
    }
    const columns = [
      "Name|tree",
      "Kind|short roomy muted",
      "Image|short wide muted",
      "Size|number roomy",
      "Created|time roomy muted",
      "Expires|time wide muted",
      "|actions three",
    ];
    const empty = "No snapshots yet. Take one of a sandbox, to roll back to it or to start copies.";
    const showMore = () => {
      limit += MAX_ROWS;
      redraw();
    };
    render(
      element,
      heading("Snapshots", h("span", "count", count(total))),
      table(columns, rows, empty),
      stack.length > 0 && h("p", "empty", button("Show more", showMore)),
    );
  }

  return {
    element,
    title: "Snapshots",
    request: () => ({ screen: "snapshots" }),
    receive({ view }) {
      if (view)
        [roots, total, drawnAt] = [grow(view.snapshots, view.sandboxes), view.snapshots.length, 0];
    },
    draw,
  };
}
