// Follows a task's output, and filters its lines by the search box.

import { element, send, sleep, visible } from "./api.js";

const LINES_MAX = 5000;
const LINE_LENGTH_MAX = 10_000;
const RETRY_PAUSE = 3000;
const ESCAPES = /\x1b\[[0-9;?]*[ -/]*[@-~]|\r/g;

export default async function logs(root) {
  const [view, search, status] = [".output", "input", "output"].map((part) => root.querySelector(part));

  function mark(line) {
    const text = line.textContent;
    const wanted = search.value;
    const pattern = new RegExp(`(${wanted.replace(/\W/g, "\\$&")})`, "i");
    const parts = wanted ? text.split(pattern) : [text];
    line.hidden = Boolean(wanted) && parts.length === 1;
    line.replaceChildren(...parts.map((part, index) => (index % 2 ? element("mark", {}, part) : part)));
    return line;
  }

  const isAtEnd = () => view.scrollTop + view.clientHeight >= view.scrollHeight - 40;

  /** Appends output. The last line may be incomplete, so it is redrawn with what follows. */
  function append(text) {
    const wasAtEnd = isAtEnd();
    let open = view.lastChild;
    if (open?.textContent.length > LINE_LENGTH_MAX) open = null;
    const lines = ((open?.textContent ?? "") + text).replace(ESCAPES, "").split("\n").slice(-LINES_MAX);
    open?.remove();
    view.append(...lines.map((line) => mark(element("div", {}, line))));
    for (let surplus = view.childElementCount - LINES_MAX; surplus > 0; surplus--) view.firstChild.remove();
    if (wasAtEnd) view.scrollTop = view.scrollHeight;
  }

  search.addEventListener("input", () => {
    view.childNodes.forEach(mark);
    view.scrollTop = view.scrollHeight;
  });

  // A browser allows six connections to a host, so a log in the background closes its own, unless it is scrolled back.
  let hidden = new AbortController();
  document.addEventListener("visibilitychange", () => document.hidden && isAtEnd() && hidden.abort());

  while (root.isConnected) {
    await visible();
    hidden = new AbortController();
    try {
      const { body } = await send(root.dataset.url, { signal: hidden.signal });
      const reader = body.pipeThrough(new TextDecoderStream()).getReader();
      status.textContent = "Following";
      view.replaceChildren();
      for (let chunk; !(chunk = await reader.read()).done; ) append(chunk.value);
      status.textContent = "The task has ended";
      return;
    } catch (error) {
      status.textContent = hidden.signal.aborted ? "Paused" : error.message;
      if (!hidden.signal.aborted) await sleep(RETRY_PAUSE);
    }
  }
}
