// Keeps a page up to date: asks for it again as a blocking query, and changes only what differs.

import { fetchWithKey, sleep, visible } from "./api.js";

const PAUSE = 700;
const RETRY_PAUSE = 2000;
const WAIT_SECONDS = 20;
const LEAVING = "form[data-then]:is([data-sent], :has([type=submit]:disabled))";

/** A browser sends no key when it follows a link, so it gets a placeholder, and this asks for the page itself. */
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
  let hurry = new AbortController();
  // A browser has few connections to a host, so a page in the background gives its own up.
  document.addEventListener("visibilitychange", () => hurry.abort());
  while (app?.dataset.index) {
    await visible();
    hurry = new AbortController();
    const url = new URL(location);
    url.searchParams.set("index", app.dataset.index);
    url.searchParams.set("wait", `${WAIT_SECONDS}s`);
    try {
      const signal = AbortSignal.any([hurry.signal, AbortSignal.timeout((WAIT_SECONDS + 10) * 1000)]);
      const response = await fetchWithKey(url, { signal });
      // An action that removes what the page shows goes on to another page by itself.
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
      if (hurry.signal.aborted) continue;
      // One failure may only be the page being left. The next answer is wanted at once, whatever has changed.
      document.querySelector("#offline").hidden = app.dataset.index !== "0";
      app.dataset.index = "0";
      await sleep(RETRY_PAUSE);
    }
  }
}

/** Makes `old` like `fresh`. Focus, scrolling, typing, open details and widgets are left as they are. */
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
    let twin = next;
    while (child.id && twin && twin.id !== child.id) twin = twin.nextSibling;
    if (twin?.nodeName !== child.nodeName || twin.id !== child.id) {
      old.insertBefore(child, next);
      continue;
    }
    while (next !== twin) next = drop(next);
    morph(twin, child);
    next = twin.nextSibling;
  }
  while (next) next = drop(next);
}

/** Removes a node, and returns the one after it. */
function drop(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}
