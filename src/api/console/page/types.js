// The shapes of what the daemon sends. Times are in unix seconds unless they are strings.

/**
 * @typedef {"running" | "paused" | "hibernated"} State
 * @typedef {"running" | "ok" | "failed" | "timeout" | "out_of_memory" | "killed"} Status
 */

/**
 * @typedef {object} Row
 * @property {string} id
 * @property {string | null} name
 * @property {State} state
 * @property {string} image
 * @property {Record<string, string>} labels
 * @property {number} cpu_percent
 * @property {number} cpus
 * @property {number} memory_used_mb
 * @property {number} memory_mb
 * @property {number} disk_used_mb
 * @property {number} disk_mb
 * @property {number} created_at
 * @property {number} last_used
 * @property {{summary: string, status: Status} | null} latest_job
 */

/**
 * @typedef {object} Details
 * @property {number | null} expires_at
 * @property {{id: string, name: string | null} | null} source
 * @property {string | null} host
 * @property {"public" | "allowlist" | "none"} network
 * @property {string[]} allow_hosts
 * @property {string[]} deny_hosts
 * @property {Record<string, number>} ports
 * @property {{path: string, source: string, read_only: boolean}[]} mounts
 * @property {string[]} secrets
 */

/** @typedef {Row & {details: Details}} Sandbox */
/** @typedef {{start: string, omitted: number, end: string}} Output */

/**
 * @typedef {object} Job
 * @property {string} job_id
 * @property {string | null} language
 * @property {string} code
 * @property {Status} status
 * @property {boolean} is_live
 * @property {boolean} is_interactive
 * @property {number | null} exit_code
 * @property {number} duration_ms
 * @property {string | null} value
 * @property {string | null} error
 * @property {Output} stdout
 * @property {Output} stderr
 */

/**
 * @typedef {{id: number, action: string, detail?: string, job?: Job}} Entry The id is a time in
 *   µs.
 */
/** @typedef {{host: string, denial: string | null, count: number, last_at: string}} Contact */
/** @typedef {{entries: Entry[], hosts: Contact[], pictures: string[]}} History */
/** @typedef {{owner: string, is_admin: boolean, version: string}} Hello */

/**
 * One line of the live stream.
 * @typedef {object} Frame
 * @property {Hello} [hello]
 * @property {any} [view] Its shape is the screen's own.
 * @property {History} [history]
 * @property {Entry} [entry]
 * @property {string} [picture]
 * @property {Contact[]} [hosts]
 */

/**
 * @typedef {object} Screen
 * @property {HTMLElement} element
 * @property {string} title
 * @property {() => object} request What it asks the live stream for.
 * @property {(frame: Frame) => void} receive
 * @property {() => void} draw It is called after each frame, and every second.
 * @property {(route: Route) => boolean} [follow] Takes another route, if that is its own.
 * @property {() => void} [close]
 */

/** @typedef {{path: string[], query: URLSearchParams}} Route */

export {};
