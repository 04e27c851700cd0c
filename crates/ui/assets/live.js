// Keeps a page up to date: fetches it again as a blocking query, and changes only what differs.

import { fetchWithKey, sleep, visible } from "./api.js";

const PAUSE = 700;
const RETRY_PAUSE = 2000;
const WAIT_SECONDS = 20;
const LEAVING = "form[data-then]:is([data-sent], :has([type=submit]:disabled))";

/** Replaces the placeholder with the page. A browser that follows a link sends no session key, so it gets only that. */
export async function load() {
  const placeholder = document.querySelector("#loader");
  while (placeholder?.isConnected) {
    try {
      const response = await fetchWithKey(location);
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
      document.title = fresh.title;
      placeholder.replaceWith(...fresh.querySelectorAll("body > :not(#confirm, #notices)"));
      document.querySelector("[autofocus]")?.focus();
      document.getElementById(location.hash.slice(1))?.scrollIntoView();
    } catch {
      document.querySelector("#offline").hidden = false;
      await sleep(RETRY_PAUSE);
    }
  }
  document.querySelector("#offline").hidden = true;
}

export async function follow(afterChange) {
  const app = document.querySelector("#app");
  let poll = new AbortController();
  // A browser allows few connections to a host, so a page in the background closes its own.
  document.addEventListener("visibilitychange", () => poll.abort());
  while (app?.dataset.index) {
    await visible();
    poll = new AbortController();
    const url = new URL(location);
    url.searchParams.set("index", app.dataset.index);
    url.searchParams.set("wait", `${WAIT_SECONDS}s`);
    try {
      const signal = AbortSignal.any([poll.signal, AbortSignal.timeout((WAIT_SECONDS + 10) * 1000)]);
      const response = await fetchWithKey(url, { signal });
      // An action that deletes the page's subject navigates away by itself, so wait for that and do not reload.
      while (!response.ok && document.querySelector(LEAVING)) await sleep(PAUSE);
      if (response.status === 403 || response.status === 404) return location.reload();
      if (!response.ok) throw new Error(response.statusText);
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
      document.title = fresh.title;
      morph(app, fresh.querySelector("#app"));
      document.querySelector("#offline").hidden = true;
      afterChange();
      await sleep(PAUSE);
    } catch {
      if (poll.signal.aborted) continue;
      // One failure may only mean that the page is being left. Index 0 makes the next request return at once.
      document.querySelector("#offline").hidden = app.dataset.index !== "0";
      app.dataset.index = "0";
      await sleep(RETRY_PAUSE);
    }
  }
}

/** Updates `old` to match `fresh`. Focus, scrolling, typing, open details and widgets are left as they are. */
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.matches("[data-widget], #label")) return;
  if (old.matches("template")) return old.content.replaceChildren(fresh.content);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    let match = next;
    while (child.id && match && match.id !== child.id) match = match.nextSibling;
    if (match?.nodeName !== child.nodeName || match.id !== child.id) {
      old.insertBefore(child, next);
      continue;
    }
    while (next !== match) next = drop(next);
    morph(match, child);
    next = match.nextSibling;
  }
  while (next) next = drop(next);
}

/** Removes a node, and returns the one after it. */
function drop(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}
