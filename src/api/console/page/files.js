// A sandbox's files. A file is shown as text, or as a picture that the daemon has decoded.

import { act, ask } from "./api.js";
import { confirm, sentence, toast } from "./dialogs.js";
import { button, h, render, table } from "./dom.js";
import { bytes, count, plain, plural } from "./format.js";

/** @typedef {{name: string, path: string, kind: string, size: number}} Entry */
/** @typedef {{path: string, kind: string | null, entries: Entry[], truncated: boolean}} Listing */

/** @param {string} sandbox */
export function filesPanel(sandbox) {
  /** @type {Listing | undefined} */
  let folder;
  /** Only the latest request for each side is shown. */
  let [listings, views, viewed] = [0, 0, ""];
  const [trail, list] = [h("nav", { class: "trail", "aria-label": "Folders" }), h("div", "scroll")];
  const viewer = h("div", { class: "viewer", hidden: true });
  const picker = h("input", { type: "file", multiple: true, hidden: true });
  const tools = [
    button("Reload", () => open(folder?.path), "quiet"),
    button("Download folder", () => folder && download(folder.path)),
    button("Upload", () => picker.click()),
  ];
  const toolbar = h("div", "toolbar", trail, h("div", "group push", tools), picker);
  const element = h("div", "files", toolbar, h("div", "split", list, viewer));
  picker.onchange = async () => {
    await upload([...(picker.files ?? [])]);
    picker.value = "";
  };
  element.ondragover = (event) => event.preventDefault();
  element.ondrop = (event) => {
    event.preventDefault();
    upload([...(event.dataTransfer?.files ?? [])]);
  };

  /** A link may lead to a folder or to a file. */
  async function open(path = ".") {
    const number = ++listings;
    try {
      /** @type {Listing} */
      const found = await act("list_files", { sandbox, path });
      if (number !== listings) return;
      if (found.kind === null) throw new Error("it has been moved or removed; reload the folder");
      if (found.kind !== "directory") return view(path);
      const hadFocus = element.contains(document.activeElement) && found.path !== folder?.path;
      if (found.path !== folder?.path) closeViewer();
      folder = found;
      draw();
      if (hadFocus) (list.querySelector("button") ?? trail.querySelector("button"))?.focus();
    } catch (error) {
      if (folder) toast("").fail(error);
      else render(list, h("p", "empty", sentence(error)));
    }
  }

  function closeViewer() {
    [views, viewed, viewer.hidden] = [views + 1, "", true];
    draw();
  }

  /** @param {string} path */
  async function view(path) {
    const number = ++views;
    const file = await act("view_file", { sandbox, path }).catch((error) => ({ error }));
    if (number !== views) return;
    const notes = [
      ...(file.notes ?? []),
      file.has_more && "this is its start; download it to see it all",
    ];
    const buttons = [
      button("Download", () => download(path)),
      button("Close", closeViewer, "quiet"),
    ];
    const name = h("strong", "mono", plain(path.split("/").at(-1) ?? ""));
    const content = h(
      "div",
      { class: "scroll", tabindex: 0 },
      file.picture && h("img", { src: file.picture, alt: "The file" }),
      file.text && h("pre", {}, file.text),
      file.text === "" && h("p", "empty", "The file is empty."),
      [file.error, ...notes].map((note) => note && h("p", "empty", sentence(note))),
    );
    viewer.replaceChildren(h("div", "toolbar", name, h("div", "group push", buttons)), content);
    [viewed, viewer.hidden] = [path, false];
    draw();
  }

  /** @param {string} path */
  async function download(path) {
    try {
      const code = await ask("download", { sandbox, path });
      h("a", { href: `api/download/${code}`, download: true }).click();
    } catch (error) {
      toast("").fail(error);
    }
  }

  /** @param {File[]} files */
  async function upload(files) {
    if (!folder || files.length === 0) return;
    const { path: into, entries } = folder;
    const taken = files.filter((file) => entries.some((entry) => entry.name === file.name));
    const what = taken.length === 1 ? plain(taken[0].name) : plural(taken.length, "file");
    const loss = "The folder has that already, and what it has now would be lost.";
    if (taken.length > 0 && !(await confirm(`Replace ${what}?`, loss, "Replace"))) return;
    const progress = toast("Uploading");
    try {
      for (const file of files) {
        progress.show(`Uploading ${plain(file.name)} (${bytes(file.size)})`);
        const path = `${into.replace(/\/$/, "")}/${file.name}`;
        await ask(`upload?${new URLSearchParams({ sandbox, path })}`, file);
      }
      progress.succeed(`Uploaded ${plural(files.length, "file")}`);
    } catch (error) {
      progress.fail(error);
    }
    await open(folder.path);
  }

  /** @param {Entry} entry */
  function line({ name, path, kind, size }) {
    const mark = { directory: "/", symlink: " →" }[kind] ?? "";
    const show = button(plain(name) + mark, () => (kind === "file" ? view(path) : open(path)), {
      class: `link row-link ${kind}`,
      "aria-current": path === viewed && "true",
    });
    const label = `Download ${plain(name)}`;
    const save = button("Download", () => download(path), { class: "quiet", "aria-label": label });
    return { key: path, cells: [show, kind === "file" && bytes(size), save] };
  }

  function draw() {
    if (!folder) return;
    const parts = folder.path.split("/").filter((part) => part);
    const step = (/** @type {number} */ depth) => {
      const path = `/${parts.slice(0, depth).join("/")}`;
      return button(depth ? `${plain(parts[depth - 1])}/` : "/", () => open(path), "link");
    };
    render(trail, [0, ...parts.map((_, index) => index + 1)].map(step));
    const rank = (/** @type {Entry} */ entry) => Number(entry.kind !== "directory");
    const entries = folder.entries.toSorted(
      (a, b) => rank(a) - rank(b) || a.name.localeCompare(b.name),
    );
    const cut = `Only the first ${count(entries.length)} are listed. Use the terminal for the others.`;
    const empty = "This folder is empty. Drop files here to upload them.";
    render(
      list,
      table(["Name|mono", "Size|number muted", "|actions"], entries.map(line), empty),
      folder.truncated && h("p", "empty", cut),
    );
  }

  return { element, open: () => open() };
}
