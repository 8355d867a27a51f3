// The JavaScript and TypeScript driver, on V8's own REPL mode. The protocol is described in mod.rs.

const fs = require("node:fs");
const inspector = require("node:inspector");
const Module = require("node:module");
const net = require("node:net");
const path = require("node:path");
const readline = require("node:readline");
const { setImmediate: nextTurn, setTimeout: sleep } = require("node:timers/promises");
const util = require("node:util");
const vm = require("node:vm");

// Cells share our globals, and may well call something of their own `process`.
const { Buffer, console, process } = globalThis;

const [EVENTS_FD, REQUESTS_FD] = [62, 63];
const CODE = "/proc/self/fd/61";
const MAX_TEXT = 2 << 20;
// How long a cell waits for timers and I/O that it started and did not await.
const LINGER_MS = 3000;
const [ANY, BRIEF, SERVER] = [/./, /Timeout|Immediate|Req|Process|Job/, /Server/];
const IS_TYPESCRIPT = process.argv[2] === "ts";

/**
 * @typedef {object} Cell
 * @property {boolean} isNotebook
 * @property {string} [error]
 * @property {unknown} [thrown]
 * @property {boolean} [interrupted]
 * @property {() => void} wake
 */
/** @type {Cell | undefined} */
let running;
/** @type {Map<string, Module.SourceMap>} */
const sourceMaps = new Map();
const session = new inspector.Session();
// What Math.random calls, so that a library which has kept hold of that is reseeded too.
let draw = Math.random;
// This is a copy of a snapshot, and no note has said what node:crypto does in one.
let sharesCrypto = false;

/** @param {object} event */
function emit(event) {
  // The guest agent rejects JSON that has a lone surrogate.
  const mend = (/** @type {string} */ _, /** @type {unknown} */ value) =>
    typeof value === "string" ? Buffer.from(value.slice(0, MAX_TEXT)).toString() : value;
  fs.writeFileSync(EVENTS_FD, `${JSON.stringify(event, mend)}\n`);
}

/** @returns {typeof import("typescript")} */
function typescript() {
  const folders = (process.env.PATH ?? "").split(":").concat("/usr/local/bin", "/usr/bin");
  const tsc = folders.map((folder) => path.join(folder, "tsc")).find(fs.existsSync);
  if (!tsc) throw new SyntaxError("import needs TypeScript in the image; use require instead");
  return require(path.join(fs.realpathSync(tsc), "../.."));
}

/**
 * @param {typeof import("typescript")} ts
 * @param {string} code
 */
function parse(ts, code) {
  return ts.createSourceFile("cell.ts", code, ts.ScriptTarget.Latest, true);
}

/**
 * Node refuses `import()` in code that the inspector evaluates, so it becomes a call of ours.
 * @param {typeof import("typescript")} ts
 * @param {string} code
 */
function withOwnImport(ts, code) {
  let [result, done] = ["", 0];
  /** @param {import("typescript").Node} node */
  const visit = (node) => {
    if (node.kind === ts.SyntaxKind.ImportKeyword) {
      result += `${code.slice(done, node.getStart())}$`;
      done = node.getStart();
    }
    ts.forEachChild(node, visit);
  };
  visit(parse(ts, code));
  return result + code.slice(done);
}

/**
 * Rewrites imports and exports as a script's statements, each on the lines that it had.
 * @param {string} source
 */
function withoutModuleSyntax(source) {
  if (!/\b(import\s*[\w{*"'(]|export\s)/.test(source)) return source;
  const ts = typescript();
  const code = withOwnImport(ts, source);
  let result = code;
  for (const node of [...parse(ts, code).statements].reverse()) {
    const modifiers = ts.canHaveModifiers(node) ? (ts.getModifiers(node) ?? []) : [];
    const exporting = modifiers.filter((word) => ["export", "default"].includes(word.getText()));
    let [end, text] = [exporting.at(-1)?.end, ""];
    if (ts.isImportDeclaration(node)) [end, text] = [node.end, importAsStatement(ts, node)];
    if (ts.isExportDeclaration(node)) end = node.end;
    if (ts.isExportAssignment(node)) end = node.expression.pos;
    if (end === undefined) continue;
    const breaks = code.slice(node.getStart(), end).replace(/[^\n]/g, "");
    result = result.slice(0, node.getStart()) + text + breaks + result.slice(end);
  }
  return result;
}

/**
 * @param {typeof import("typescript")} ts
 * @param {import("typescript").ImportDeclaration} node
 */
function importAsStatement(ts, { importClause: clause, moduleSpecifier, attributes }) {
  if (clause?.isTypeOnly) return "";
  const options = attributes
    ? `, { with: { ${attributes.elements.map((each) => each.getText())} } }`
    : "";
  let source = `await $import(${moduleSpecifier.getText()}${options})`;
  const names = clause?.name ? [`default: ${clause.name.text}`] : [];
  let prefix = "";
  const bindings = clause?.namedBindings;
  if (bindings && ts.isNamedImports(bindings)) {
    const values = bindings.elements.filter((each) => !each.isTypeOnly);
    names.push(
      ...values.map((each) => `${(each.propertyName ?? each.name).getText()}: ${each.name.text}`),
    );
  } else if (bindings) {
    prefix = `const ${bindings.name.text} = ${source}; `;
    source = bindings.name.text;
  }
  return `${prefix}const { ${names} } = ${source};`;
}

/**
 * @param {string} code
 * @param {string} name
 */
function transpile(code, name) {
  const ts = typescript();
  const compilerOptions = {
    target: ts.ScriptTarget.ES2022,
    module: ts.ModuleKind.Preserve,
    sourceMap: true,
  };
  const output = ts.transpileModule(code, { compilerOptions, reportDiagnostics: true });
  const [problem] = output.diagnostics ?? [];
  if (problem) {
    const line = code.slice(0, problem.start).split("\n").length;
    const error = new SyntaxError(ts.flattenDiagnosticMessageText(problem.messageText, "\n"));
    throw Object.assign(error, { stack: `${error}\n    at ${name}:${line}` });
  }
  sourceMaps.set(name, new Module.SourceMap(JSON.parse(output.sourceMapText ?? "")));
  return output.outputText.replace(/^\/\/# sourceMappingURL=.*$/m, "");
}

/**
 * What was thrown, with only the user's frames, on the lines as they were sent.
 * @param {unknown} thrown
 */
function describe(thrown) {
  const text = util.types.isNativeError(thrown)
    ? util.inspect(thrown)
    : `Uncaught ${util.inspect(thrown)}`;
  const foreign =
    /^\s+at .*(node:|\/proc\/self\/|node_modules|evalmachine|\(<anonymous>\)).*?( \{)?\n/gm;
  return `${text}\n`
    .replace(foreign, (_all, _where, brace) => (brace ? "{\n" : ""))
    .trimEnd()
    .replace(/(cell-\d+):(\d+):(\d+)/g, (all, name, line, column) => {
      const entry = sourceMaps.get(name)?.findEntry(line - 1, column - 1);
      return entry && "originalLine" in entry
        ? `${name}:${entry.originalLine + 1}:${entry.originalColumn + 1}`
        : all;
    });
}

/**
 * Fetches the value behind the inspector's handle, in a box so that a promise stays one.
 * @param {inspector.Runtime.RemoteObject} remote
 * @returns {{ value: unknown }}
 */
function unwrap({ objectId, unserializableValue, value }) {
  if (!objectId)
    return { value: unserializableValue ? vm.runInThisContext(unserializableValue) : value };
  const functionDeclaration =
    "function () { 'use strict'; globalThis.__cryobox = { value: this }; }";
  session.post("Runtime.callFunctionOn", { objectId, functionDeclaration });
  const box = Reflect.get(globalThis, "__cryobox");
  Reflect.deleteProperty(globalThis, "__cryobox");
  return box;
}

/**
 * @param {Cell} cell
 * @param {number} number
 * @returns {Promise<{ value: unknown } | undefined>}
 */
function evaluate(cell, number) {
  const name = `cell-${number}`;
  return new Promise((resolve, reject) => {
    cell.wake = () => resolve(undefined);
    // Before the cell starts, since an interrupt would leave the transpiler half loaded.
    const code = withoutModuleSyntax(fs.readFileSync(CODE, "utf8"));
    const expression = `${IS_TYPESCRIPT ? transpile(code, name) : code}\n//# sourceURL=${name}`;
    const start = () => {
      emit({ cell: number });
      const request = { expression, replMode: true, awaitPromise: true, objectGroup: "cell" };
      session.post("Runtime.evaluate", request, (failure, answer) => {
        const reply = /** @type {inspector.Runtime.EvaluateReturnType} */ (answer);
        const details = reply?.exceptionDetails;
        // This is all that is seen of an interrupt in a loop that never yields.
        if (cell.isNotebook && failure?.message.includes("terminated")) interrupt();
        if (failure || !details) return resolve(failure ? undefined : unwrap(reply.result));
        const { value } = unwrap(details.exception ?? reply.result);
        if (value instanceof SyntaxError && !value.stack?.includes("cell-")) {
          value.stack = `${value}\n    at ${name}:${details.lineNumber + 1}:${details.columnNumber + 1}`;
        }
        if (value instanceof SyntaxError && value.message.includes("already been declared")) {
          value.stack +=
            "\nDeclare it with the same keyword as before, or run the cell with reset.";
        }
        reject(value);
      });
    };
    // Only this can stop a loop that never yields.
    INTERRUPTIBLY.runInContext(Object.assign(SCOPE, { start }), { breakOnSigint: true });
  });
}
const SCOPE = vm.createContext();
const INTERRUPTIBLY = new vm.Script("start()");

/**
 * Node stops at 100 items. This goes on for as long as the text is likely to stay within MAX_TEXT.
 * @param {unknown} value
 */
function show(value) {
  for (let maxArrayLength = 100; ; maxArrayLength *= 4) {
    const text = util.inspect(value, { depth: 4, maxArrayLength, maxStringLength: MAX_TEXT });
    const cut = text.length > MAX_TEXT || /\.\.\. \d+ more (items?,?\s|bytes?>)/.test(text);
    if (!cut || text.length > MAX_TEXT / 4 || maxArrayLength > MAX_TEXT)
      return { value: text, cut };
  }
}

/** @param {RegExp} kinds */
function countActive(kinds) {
  return process.getActiveResourcesInfo().filter((kind) => kinds.test(kind)).length;
}

/**
 * Runs a cell as a script would run: until the work that it started is over.
 * @param {Cell} cell
 * @param {number} number
 * @returns {Promise<{ value?: string, cut?: boolean, notes: string[] }>}
 */
async function complete(cell, number) {
  const isLast = process.env.CRYOBOX_LAST_CELL !== undefined;
  const [before, briefBefore, serversBefore] = [ANY, BRIEF, SERVER].map(countActive);
  let value = (await evaluate(cell, number))?.value;
  let pending = util.types.isPromise(value);
  if (util.types.isPromise(value)) {
    const keep = (/** @type {unknown} */ result) => {
      value = result;
    };
    value.then(keep, fail).then(() => {
      pending = false;
    });
  }
  await nextTurn();
  const until = Date.now() + LINGER_MS;
  const lingers = () => countActive(BRIEF) > briefBefore;
  const waits = () =>
    pending || isLast ? countActive(ANY) > before : lingers() && Date.now() < until;
  while (!cell.interrupted && !(isLast && cell.error) && waits()) await sleep(2);

  const remains = !cell.error && (lingers() || countActive(SERVER) > serversBefore);
  const note =
    "this cell's timers and servers run only while the sandbox is awake; for work between calls, start a process";
  const shown = value === undefined || cell.error ? {} : show(value);
  return { ...shown, notes: remains ? [note] : [] };
}

/** @param {unknown} thrown */
function fail(thrown) {
  const stopped =
    /** @type {{ code?: string }} */ (thrown)?.code === "ERR_SCRIPT_EXECUTION_INTERRUPTED";
  if (stopped) interrupt();
  else if (running && !running.error) Object.assign(running, { error: describe(thrown), thrown });
  else console.error(describe(thrown));
}

function interrupt() {
  if (!running) return;
  running.interrupted = true;
  running.error ??= "Interrupted";
  running.wake();
}

/**
 * V8 seeds a context's generator once, at its first use, and from this flag if it is set.
 * @param {number} seed
 */
function reseed(seed) {
  const { setFlagsFromString } = require("node:v8");
  setFlagsFromString(`--random-seed=${(seed % (2 ** 31 - 1)) + 1}`);
  draw = vm.runInNewContext("Math.random(); Math.random");
  setFlagsFromString("--random-seed=0");
  sharesCrypto = true;
}

/** Node gives no way to reseed OpenSSL. */
function cryptoNotes() {
  const loaded = sharesCrypto ? Reflect.get(process, "moduleLoadList") : [];
  if (!loaded.includes("NativeModule internal/crypto/random")) return [];
  sharesCrypto = false;
  return [
    "node:crypto cannot be reseeded, and may give the same bytes and UUIDs in every copy of the snapshot; read /dev/urandom, or use reset",
  ];
}

/**
 * Node remembers for good that a package.json was missing, and then misreads the package once it
 * is installed. So it is kept from looking in a folder that lacks the package.
 */
function skipMissingPackages() {
  const findPath = Reflect.get(Module, "_findPath");
  /** @type {(request: string, folders: string[] | null, ...rest: unknown[]) => unknown} */
  const find = (request, folders, ...rest) => {
    const name = /^(@[^/]+\/)?[^./][^/]*/.exec(request)?.[0];
    const endings = ["", ...Object.keys(Reflect.get(Module, "_extensions"))];
    const hasIt = (/** @type {string} */ folder) =>
      !name || endings.some((ending) => fs.existsSync(path.join(folder, name + ending)));
    const likely = folders?.filter((folder) => fs.existsSync(folder) && hasIt(folder));
    return findPath.call(Module, request, name ? likely : folders, ...rest);
  };
  Reflect.set(Module, "_findPath", find);
}

/** @type {WeakMap<object, number | undefined>} */
const changeTimes = new WeakMap();

/** Names each of the user's own modules that has been edited since `require` loaded it. */
function staleModuleNotes() {
  const notes = [];
  for (const [file, loaded] of Object.entries(require.cache)) {
    if (!loaded || /\/node_modules\/|^\/proc\//.test(file) || !fs.existsSync(file)) continue;
    const changed = fs.statSync(file).mtimeMs;
    if (changed !== (changeTimes.get(loaded) ?? changed))
      notes.push(`${file} has changed since it was loaded, and the old code still runs; use reset`);
    changeTimes.set(loaded, changed);
  }
  return notes;
}

/**
 * How a cell ended, as a notebook's output.
 * @param {Cell} cell
 * @param {string | undefined} text Its value, if it has one.
 */
function notebookOutput({ error, thrown, interrupted }, text) {
  if (!error) return text && { type: "result", is_main_result: true, data: { "text/plain": text } };
  let [name, value] = ["Error", typeof thrown === "string" ? thrown : util.inspect(thrown)];
  if (interrupted && thrown === undefined) [name, value] = ["KeyboardInterrupt", ""];
  try {
    if (util.types.isNativeError(thrown)) [name, value] = [`${thrown.name}`, `${thrown.message}`];
  } catch {
    // A getter of the user's has thrown.
  }
  // These fit in a line of 16 MiB, at the six bytes that JSON may need for a character.
  const clip = (/** @type {string} */ whole) => whole.slice(0, MAX_TEXT / 2);
  return { type: "error", name: name.slice(0, 1000), value: clip(value), traceback: clip(error) };
}

/** @param {string} line */
async function serve(line) {
  const [number, ...variables] = line.split(" ");
  const isNotebook = variables.some((variable) => variable.startsWith("CRYOBOX_NOTEBOOK="));
  const earlier = variables.map((variable) => {
    const [name, hex] = variable.split("=");
    const [value, given] = [process.env[name], Buffer.from(hex, "hex").toString()];
    if (name === "CRYOBOX_RESEED") reseed(Number(given));
    else if (name !== "CRYOBOX_NOTEBOOK") process.env[name] = given;
    return { name, value };
  });
  /** @type {Cell} */
  const cell = { isNotebook, wake() {} };
  running = cell;
  const result = await complete(cell, Number(number)).catch(fail);
  running = undefined;
  session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  for (const { name, value } of earlier) {
    if (value === undefined) delete process.env[name];
    else process.env[name] = value;
  }
  const exitCode = cell.error ? 1 : Number(process.exitCode ?? 0) & 0xff;
  process.exitCode = undefined;
  const notes = [...(result?.notes ?? []), ...cryptoNotes(), ...staleModuleNotes()];
  const output = isNotebook && notebookOutput(cell, result?.value);
  if (output) emit({ cell: Number(number), output });
  const ending = isNotebook ? {} : { ...result, error: cell.error };
  emit({ cell: Number(number), finished: { ...ending, notes, exit_code: exitCode } });
}

async function main() {
  session.connect();
  Math.random = { random: () => draw() }.random;
  // Otherwise a full pipe makes output trail behind the end of its cell.
  for (const stream of [process.stdout, process.stderr])
    Reflect.get(stream, "_handle")?.setBlocking(true);
  process.on("SIGINT", interrupt).on("uncaughtException", fail).on("unhandledRejection", fail);
  skipMissingPackages();
  const file = path.join(process.cwd(), "cell.js");
  const module = new Module(file);
  // Compiled as that file, so that packages are looked for from the user's folder.
  Reflect.get(module, "_compile").call(module, "globalThis.$import = (a, b) => import(a, b)", file);
  Object.assign(globalThis, {
    require: Object.assign(Module.createRequire(file), { main: module }),
    module,
    exports: module.exports,
  });
  Object.assign(globalThis, { __filename: file, __dirname: process.cwd() });
  // The first use of the transpiler takes a while, which is no part of any cell's time.
  if (IS_TYPESCRIPT) transpile("", "");
  const input = new net.Socket({ fd: REQUESTS_FD, readable: true, writable: false });
  for await (const line of readline.createInterface({ input })) await serve(line);
}

main();
