// Requests to the daemon, and the live stream, which connects again by itself.

/** @import {Frame} from "./types.js" */

const KEY = "cryobox.session";
/** The daemon sends something every four seconds. */
const SILENCE_MS = 12_000;
const MAX_RETRY_MS = 5000;
const UNREACHABLE = "the daemon cannot be reached; `cryobox console` starts it if it has stopped";

export class Refusal extends Error {
  /** @param {{code: string, message: string}} error */
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

/** It has the events `session` and `refresh`. */
export const signals = new EventTarget();

/** Asks for the screen's data anew, as after a change. */
export const refresh = () => signals.dispatchEvent(new Event("refresh"));

export const isSignedIn = () => localStorage.getItem(KEY) !== null;

/** @param {{code: string} | {token: string}} credential */
export async function signIn(credential) {
  localStorage.setItem(KEY, (await ask("sign-in", credential)).key);
}

export function signOut() {
  localStorage.removeItem(KEY);
  signals.dispatchEvent(new Event("session"));
}

addEventListener("storage", ({ key }) => {
  if (key === KEY) signals.dispatchEvent(new Event("session"));
});

/**
 * @param {string} route
 * @param {object} body A file is sent as it is, and anything else as JSON.
 * @param {AbortSignal} [signal]
 */
async function post(route, body, signal) {
  const response = await fetch(`api/${route}`, {
    method: "POST",
    headers: { authorization: `Bearer ${localStorage.getItem(KEY)}` },
    body: body instanceof Blob ? body : JSON.stringify(body),
    signal,
  }).catch(() => {
    throw new Refusal({ code: "unavailable", message: UNREACHABLE });
  });
  if (response.ok) return response;
  if (response.status === 401 && route !== "sign-in") signOut();
  const other = { code: "unavailable", message: `${UNREACHABLE} (HTTP ${response.status})` };
  throw new Refusal((await response.json().catch(() => ({}))).error ?? other);
}

/**
 * @param {string} route
 * @param {object} body
 * @returns {Promise<any>}
 */
export async function ask(route, body) {
  return (await post(route, body)).json();
}

/**
 * @param {string} action
 * @param {object} [fields]
 */
export const act = (action, fields) => ask("action", { action, ...fields });

/**
 * Passes on each line of a stream. It throws the daemon's error, or that of a silence.
 * @param {string} route
 * @param {object} body
 * @param {AbortSignal} signal
 * @param {(frame: any) => void} receive
 */
export async function stream(route, body, signal, receive) {
  const silence = new AbortController();
  let timer = setTimeout(() => silence.abort(), SILENCE_MS);
  try {
    const response = await post(route, body, AbortSignal.any([signal, silence.signal]));
    const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let part = await reader?.read(); part?.value !== undefined; part = await reader?.read()) {
      clearTimeout(timer);
      timer = setTimeout(() => silence.abort(), SILENCE_MS);
      const lines = part.value.split("\n");
      lines[0] = unfinished + lines[0];
      unfinished = lines.pop() ?? "";
      for (const frame of lines.filter((line) => line).map((line) => JSON.parse(line))) {
        if (signal.aborted) return;
        if (frame.error) throw new Refusal(frame.error);
        receive(frame);
      }
    }
  } finally {
    clearTimeout(timer);
    silence.abort();
  }
}

/**
 * Keeps a screen's stream open until `signal` says otherwise, or the daemon refuses it for good.
 * @param {object} request
 * @param {AbortSignal} signal
 * @param {(frame: Frame) => void} receive
 * @param {(problem: string | null) => void} report Why there is no connection, or null.
 */
export async function live(request, signal, receive, report) {
  for (let pause = 250; !signal.aborted; pause = Math.min(2 * pause, MAX_RETRY_MS)) {
    let problem = UNREACHABLE;
    try {
      await stream("live", request, signal, (frame) => {
        if (frame.view !== undefined) {
          pause = 250;
          report(null);
        }
        receive(frame);
      });
    } catch (error) {
      if (error instanceof Refusal) {
        if (!["unavailable", "interrupted", "internal"].includes(error.code)) throw error;
        problem = error.message;
      } else if (!(error instanceof DOMException || error instanceof TypeError)) throw error;
    }
    if (signal.aborted) return;
    report(problem);
    await new Promise((resume) => setTimeout(resume, pause));
  }
}
