// Builds elements and keeps them up to date. A string only ever becomes a text node.

/** @typedef {Node | string | number | false | null | undefined} Child */
/**
 * @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) =>
 *   unknown)>} Attributes
 */

const HANDLERS = /** @type {const} */ (["onclick", "onchange", "oninput", "onsubmit", "ontoggle"]);

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes | string} [attributes] A string is its classes.
 * @param {...(Child | Child[])} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  const all = typeof attributes === "string" ? { class: attributes } : attributes;
  for (const [name, value] of Object.entries(all)) {
    if (value === false || value === null || value === undefined || value === "") continue;
    if (typeof value === "function" || name === "checked") Reflect.set(element, name, value);
    // The content security policy forbids the attribute, and allows this.
    else if (name === "style") element.style.cssText = String(value);
    else element.setAttribute(name, value === true ? "" : String(value));
  }
  element.append(...nodes(children));
  return element;
}

/** @param {(Child | Child[])[]} children */
function nodes(children) {
  const given = children.flat().filter((child) => child || child === 0);
  return given.map((it) => (it instanceof Node ? it : document.createTextNode(String(it))));
}

/**
 * Makes the children of `parent` like these. It changes only what differs, so the focus, a
 * selection and a click in progress survive. Elements with the same `data-key` are the same.
 * @param {Element} parent
 * @param {...(Child | Child[])} children
 */
export function render(parent, ...children) {
  const wanted = nodes(children);
  const keys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const old of [...parent.childNodes]) {
    if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
    else if (keyOf(old)) keyed.set(keyOf(old), old);
  }
  let next = parent.firstChild;
  for (const node of wanted) {
    const old = keyOf(node) ? keyed.get(keyOf(node)) : next && !keyOf(next) ? next : undefined;
    const kept = old?.nodeName === node.nodeName ? update(old, node) : node;
    if (kept === next) next = kept.nextSibling;
    else parent.insertBefore(kept, next);
  }
  while (next) {
    const surplus = next;
    next = next.nextSibling;
    surplus.remove();
  }
}

/** @param {Node} node */
function keyOf(node) {
  return node instanceof HTMLElement ? node.dataset.key : undefined;
}

/**
 * @template {Node} T
 * @param {T} old
 * @param {Node} node
 */
export function update(old, node) {
  if (old === node) return old;
  if (!(old instanceof HTMLElement && node instanceof HTMLElement)) {
    if (old.nodeValue !== node.nodeValue) old.nodeValue = node.nodeValue;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    const value = node.getAttribute(name);
    if (value === old.getAttribute(name)) continue;
    if (name === "style") old.style.cssText = node.style.cssText;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) Reflect.set(old, name, node[name]);
  if (old instanceof HTMLInputElement) old.checked = Reflect.get(node, "checked");
  render(old, ...node.childNodes);
  return old;
}

/**
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {Attributes | string} [more]
 */
export function button(label, onclick, more = {}) {
  const attributes = typeof more === "string" ? { class: more } : more;
  return h("button", { type: "button", onclick: () => onclick(), ...attributes }, label);
}

/**
 * A column is its heading, and after a bar the classes of its cells.
 * @param {string[]} columns
 * @param {{key: string, cells: (Child | Child[])[]}[]} rows
 * @param {string} empty What it says if it has no rows.
 */
export function table(columns, rows, empty) {
  if (rows.length === 0) return h("p", "empty", empty);
  const parts = columns.map((column) => column.split("|"));
  const head = parts.map(([text, kind]) => h("th", { class: kind, scope: "col" }, text));
  const body = rows.map(({ key, cells }) => {
    const all = cells.map((cell, index) => h("td", { class: parts[index][1] }, cell));
    return h("tr", { "data-key": key }, all);
  });
  return h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
}

/**
 * @param {number} share From 0 to 1.
 * @param {string} text
 * @param {string} [title]
 */
export function gauge(share, text, title) {
  const width = `width: ${Math.min(100, Math.ceil(share * 100))}%`;
  const bar = h("span", "bar", h("span", { class: share >= 0.9 && "high", style: width }));
  return h("span", { class: "gauge", title }, h("span", {}, text), bar);
}

/**
 * A coloured dot, and its meaning in words.
 * @param {string} kind
 * @param {string} [text]
 */
export function badge(kind, text = kind.replaceAll("_", " ")) {
  return h("span", `badge ${kind}`, h("span", "dot"), h("span", "word", text));
}

/**
 * @param {string} title
 * @param {...(Child | Child[])} more
 */
export function heading(title, ...more) {
  return h("div", "heading", h("h2", {}, title), ...more);
}
