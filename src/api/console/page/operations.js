// What can be done to sandboxes, one or many at a time.

import { act, refresh } from "./api.js";
import { confirm, dialog, field, toast } from "./dialogs.js";
import { button, h } from "./dom.js";
import { count, nameOf, plain, plural } from "./format.js";

/** @typedef {{id: string, name?: string | null}} Named */

const AT_ONCE = 4;
const MAX_COUNT = 1000;
const HOW_MANY = {
  name: "count",
  type: "number",
  value: 1,
  min: 1,
  max: MAX_COUNT,
  required: true,
};

/** @param {Named[]} all */
const subject = (all) => (all.length === 1 ? nameOf(all[0]) : plural(all.length, "sandbox"));

/**
 * Goes on after a failure, and tells of the first.
 * @template T
 * @param {T[]} items
 * @param {[string, string]} words For during and after.
 * @param {(item: T) => Promise<unknown>} work
 */
async function forEach(items, [doing, done], work) {
  const [progress, queue] = [toast(doing), [...items]];
  /** @type {unknown[]} */
  const errors = [];
  let ended = 0;
  const stop = button("Stop", () => queue.splice(0), "quiet");
  const worker = async () => {
    for (let item = queue.shift(); item !== undefined; item = queue.shift()) {
      if (items.length > 1) progress.show(`${doing}: ${count(ended)} done `, stop);
      await work(item).catch((error) => errors.push(error));
      ended += 1;
    }
  };
  await Promise.all(Array.from({ length: AT_ONCE }, worker));
  const [first] = errors;
  if (first instanceof Error && items.length > 1) {
    progress.fail(`${count(errors.length)} of ${count(items.length)} failed: ${first.message}`);
  } else if (first) progress.fail(first);
  else progress.succeed(ended < items.length ? `Stopped after ${count(ended)}` : done);
  refresh();
}

/**
 * The first is made while the dialog is open, so that a mistake can be mended there.
 * @param {{id: string, name?: string | null}} [snapshot] What they are copies of.
 */
export async function create(snapshot) {
  const images = h("select", { name: "image" }, h("option", {}));
  const options = ["public", "none"].map((network) => h("option", {}, network));
  const unset = snapshot ? "As the snapshot" : "Default";
  const networks = h("select", { name: "network" }, h("option", {}), options);
  for (const select of [images, networks]) select.options[0].label = unset;
  const content = [
    field("Name", { name: "name", placeholder: "Optional" }),
    !snapshot && field("Image", images),
    field("Labels", { name: "labels", placeholder: "team=data task=eval" }),
    h(
      "div",
      "pair",
      field("CPUs", { name: "cpus", type: "number", step: "any", placeholder: unset }),
      field("Memory in MiB", { name: "memory", type: "number", min: 1, placeholder: unset }),
    ),
    h("div", "pair", field("Network", networks), field("How many", HOW_MANY)),
  ];
  if (!snapshot) listImages(images);
  /** @type {(values: Record<string, string>, number: number) => Promise<string>} */
  const make = (values, number) =>
    act("create", {
      name:
        (values.name && values.count !== "1" ? `${values.name}-${number}` : values.name) || null,
      image: values.image || null,
      from_snapshot: snapshot?.id,
      labels: labelsOf(values.labels),
      cpus: values.cpus ? Number(values.cpus) : null,
      memory_mb: values.memory ? Number(values.memory) : null,
      network: values.network || null,
    });
  let id = "";
  const title = snapshot ? `Copy ${nameOf(snapshot)}` : "New sandbox";
  const work = async (/** @type {Record<string, string>} */ values) => {
    id = await make(values, 1);
  };
  const values = await dialog(title, content, { verb: "Create", work });
  if (!values) return;
  const total = Number(values.count);
  if (total === 1) return location.assign(`#/sandboxes/${id}`);
  const others = Array.from({ length: total - 1 }, (_, index) => index + 2);
  await forEach(others, ["Creating", `Created ${plural(total, "sandbox")}`], (n) =>
    make(values, n),
  );
}

/** @param {HTMLSelectElement} select */
async function listImages(select) {
  const listed = await act("list_images").catch(() => ({ images: [] }));
  if (listed.default) select.options[0].label = `Default (${listed.default})`;
  for (const { name } of listed.images) select.append(h("option", { value: name }, plain(name)));
}

/** @param {string} text */
function labelsOf(text) {
  const pairs = text.split(/[\s,]+/).filter((pair) => pair);
  if (pairs.some((pair) => pair.indexOf("=") < 1)) {
    throw new Error("write each label as KEY=VALUE, with spaces between them");
  }
  return Object.fromEntries(pairs.map((pair) => pair.split(/=(.*)/, 2)));
}

/** @param {Named[]} all */
export function hibernate(all) {
  const work = (/** @type {Named} */ { id }) => act("hibernate", { sandbox: id });
  return forEach(all, [`Hibernating ${subject(all)}`, `Hibernated ${subject(all)}`], work);
}

/** @param {Named[]} all */
export async function snapshot(all) {
  const title = `Snapshot ${subject(all)}`;
  const text = h("p", {}, "A snapshot has the files, variables and running processes.");
  if (all.length > 1) {
    const work = (/** @type {Named} */ { id }) => act("snapshot", { sandbox: id });
    const words = /** @type {[string, string]} */ (["Saving", `Took ${all.length} snapshots`]);
    if (await dialog(title, [text], { verb: "Take snapshots" })) await forEach(all, words, work);
    return;
  }
  const work = (/** @type {Record<string, string>} */ { name }) =>
    act("snapshot", { sandbox: all[0].id, name: name || null });
  const name = field("Name", { name: "name", placeholder: "Optional" });
  if (await dialog(title, [text, name], { verb: "Take snapshot", work })) {
    toast("").succeed(`Took a snapshot of ${subject(all)}`);
  }
}

/** @param {Named[]} all */
export async function copy(all) {
  const text = "Copies start from a new snapshot, with its files, variables and running processes.";
  const content = [h("p", {}, text), field(all.length > 1 ? "Copies of each" : "Copies", HOW_MANY)];
  const values = await dialog(`Copy ${subject(all)}`, content, { verb: "Copy" });
  if (!values) return;
  const copies = all.flatMap((one) => Array.from({ length: Number(values.count) }, () => one));
  /** @type {Map<string, Promise<string>>} */
  const snapshots = new Map();
  await forEach(copies, ["Copying", `Made ${plural(copies.length, "copy")}`], async ({ id }) => {
    if (!snapshots.has(id)) snapshots.set(id, act("snapshot", { sandbox: id }));
    await act("create", { from_snapshot: await snapshots.get(id) });
  });
}

/**
 * Returns whether that was confirmed.
 * @param {Named[]} all
 */
export async function kill(all) {
  const whose = all.length === 1 ? "Its" : "Their";
  const loss = `${whose} files, processes and timeline are destroyed for good. Snapshots stay.`;
  if (!(await confirm(`Kill ${subject(all)}?`, loss, "Kill"))) return false;
  const work = (/** @type {Named} */ { id }) => act("kill", { sandbox: id });
  forEach(all, [`Killing ${subject(all)}`, `Killed ${subject(all)}`], work);
  return true;
}

/**
 * @param {Named[]} all
 * @param {() => void} onKill
 * @param {boolean} [isHibernated]
 */
export function buttonsFor(all, onKill, isHibernated) {
  return [
    button("Hibernate", () => hibernate(all), { disabled: isHibernated }),
    button("Snapshot", () => snapshot(all)),
    button("Copy", () => copy(all)),
    button("Kill", async () => (await kill(all)) && onKill(), "danger"),
  ];
}
