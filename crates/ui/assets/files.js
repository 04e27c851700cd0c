// Lists a directory of an allocation, or shows the start of a file.

import { bytes, call, element, send } from "./api.js";

const SHOWN_BYTES_MAX = 512 << 10;
const ENTRIES_MAX = 2000;

export default async function files(root) {
  const { alloc, path } = root.dataset;
  const url = (verb) => `/ui/api/v1/client/fs/${verb}/${alloc}?${new URLSearchParams({ path })}`;
  const note = (text) => element("p", { className: "note" }, text);

  function row({ Name, IsDir, Size, FileMode, ModTime }) {
    const href = `?${new URLSearchParams({ path: `${path.replace(/\/$/, "")}/${Name}` })}`;
    return element(
      "tr",
      {},
      element("td", {}, element("a", { href, className: "name" }, Name, IsDir ? "/" : "")),
      element("td", { className: "figure" }, IsDir ? "" : bytes(Size)),
      element("td", { className: "minor mono" }, FileMode),
      element("td", { className: "minor figure" }, new Date(ModTime).toLocaleString()),
    );
  }

  async function directory() {
    const entries = (await call("GET", url("ls"))).sort((a, b) => b.IsDir - a.IsDir || a.Name.localeCompare(b.Name));
    if (entries.length === 0) return [note("This folder is empty.")];
    const table = element("table", {}, element("tbody", {}, ...entries.slice(0, ENTRIES_MAX).map(row)));
    return [table, entries.length > ENTRIES_MAX ? note(`And ${entries.length - ENTRIES_MAX} more.`) : ""];
  }

  async function file(size) {
    const text = await (await send(`${url("readat")}&offset=0&limit=${SHOWN_BYTES_MAX}`)).text();
    if (text.includes("\0")) return [note(`This file of ${bytes(size)} is not text.`)];
    const rest = size > SHOWN_BYTES_MAX ? note(`The first ${bytes(SHOWN_BYTES_MAX)} of ${bytes(size)}.`) : "";
    return [text ? element("pre", { className: "text" }, text) : note("This file is empty."), rest];
  }

  try {
    const { IsDir, Size } = await call("GET", url("stat"));
    root.replaceChildren(...(await (IsDir ? directory() : file(Size))));
  } catch (error) {
    root.replaceChildren(note(error.message));
  }
}
