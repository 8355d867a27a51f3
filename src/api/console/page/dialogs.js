// Dialogs that ask, and toasts that tell.

/** @import {Attributes, Child} from "./dom.js" */
import { refresh } from "./api.js";
import { button, h, render } from "./dom.js";

const TOAST_MS = 4000;
const MAX_TOASTS = 4;

/**
 * The daemon's words as a sentence, with commands set as code.
 * @param {unknown} error
 */
export function sentence(error) {
  const text = error instanceof Error ? error.message : String(error);
  const whole = text.replace(/^[a-z](?![a-z]*_)/, (first) => first.toUpperCase());
  return withCode(whole.replace(/([^.])$/, "$1."));
}

/** @param {string} text */
export function withCode(text) {
  return text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

/**
 * It stays until the function that it returns is given an outcome. A failure stays after that too.
 * @param {string} text
 */
export function toast(text) {
  const [element, all] = [h("div", "toast", text), document.getElementById("toasts")];
  all?.append(element);
  while (all && all.children.length > MAX_TOASTS) all.firstElementChild?.remove();
  return {
    /** @param {...Child} progress */
    show: (...progress) => render(element, h("span", {}, progress)),
    /** @param {string} [outcome] */
    succeed(outcome) {
      if (outcome) render(element, outcome);
      setTimeout(() => element.remove(), outcome ? TOAST_MS : 0);
    },
    /** @param {unknown} error */
    fail(error) {
      const close = button("Close", () => element.remove(), "quiet");
      element.replaceChildren(h("span", { role: "alert" }, sentence(error)), close);
      element.classList.add("failed");
      all?.append(element);
    },
  };
}

/**
 * Does something that changes the screen, and tells how it went.
 * @param {string} doing
 * @param {() => Promise<unknown>} work
 * @param {string} [done]
 */
export async function attempt(doing, work, done) {
  const progress = toast(doing);
  try {
    await work();
    progress.succeed(done);
    refresh();
  } catch (error) {
    progress.fail(error);
  }
}

/**
 * @param {string} label
 * @param {HTMLElement | Attributes} control An input's attributes, or another control.
 */
export function field(label, control) {
  const input = control instanceof HTMLElement ? control : h("input", control);
  input.spellcheck = false;
  input.setAttribute("autocomplete", "off");
  return h("label", "field", h("span", {}, label), input);
}

/**
 * Asks, and gives the form's values, or null if it is dismissed. An error of `work` is shown in
 * the dialog, which stays open.
 * @param {string} title
 * @param {Child[]} content
 * @param {{verb?: string, isDestructive?: boolean, work?: (values: Record<string, string>) =>
 *   Promise<unknown>}} options
 * @returns {Promise<Record<string, string> | null>}
 */
export function dialog(title, content, { verb, isDestructive, work } = {}) {
  const problem = h("p", { class: "problem", role: "alert" });
  const submit = verb ? h("button", isDestructive ? "danger solid" : "primary", verb) : null;
  const cancel = button(verb ? "Cancel" : "Close", () => element.close(), {
    autofocus: isDestructive,
  });
  const buttons = h("div", "buttons", cancel, submit);
  const form = h("form", {}, h("h2", {}, title), content, problem, buttons);
  const element = h("dialog", { "aria-label": title }, form);
  document.body.append(element);
  element.showModal();
  return new Promise((resolve) => {
    element.onclose = () => {
      element.remove();
      resolve(null);
    };
    form.onsubmit = async (event) => {
      event.preventDefault();
      if (form.ariaBusy) return;
      const values = Object.fromEntries([...new FormData(form)].map(([k, v]) => [k, String(v)]));
      form.ariaBusy = "true";
      try {
        await work?.(values);
        resolve(values);
        element.close();
      } catch (error) {
        if (element.open) render(problem, sentence(error));
        else toast("").fail(error);
      }
      form.ariaBusy = null;
    };
  });
}

/**
 * Asks before something is destroyed.
 * @param {string} question
 * @param {string} consequence
 * @param {string} verb
 * @param {() => Promise<unknown>} [work]
 */
export async function confirm(question, consequence, verb, work) {
  const options = { verb, isDestructive: true, work };
  const isConfirmed = (await dialog(question, [h("p", {}, consequence)], options)) !== null;
  if (isConfirmed && work) refresh();
  return isConfirmed;
}

/**
 * Text to be copied, with a button for that where the browser allows one.
 * @param {string} text
 */
export function snippet(text) {
  const copy = () => attempt("Copying", () => navigator.clipboard.writeText(text), "Copied");
  return h("div", "snippet", h("pre", {}, text), isSecureContext && button("Copy", copy, "quiet"));
}
