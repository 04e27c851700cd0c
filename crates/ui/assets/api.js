// Calls to drover's own API, as the person who is signed in.
//
// A browser sends a host's cookies to every port of it, and so to any task that serves pages there. Pages and the API
// therefore also want a key, which is kept where only this origin can read it.

const KEY = "drover-session-key";

export const sessionKey = () => localStorage.getItem(KEY) ?? "";
export const keepSessionKey = (key) => (key ? localStorage.setItem(KEY, key) : localStorage.removeItem(KEY));

export const fetchWithKey = (url, options = {}) =>
  fetch(url, { ...options, headers: { "X-Drover-Session-Key": sessionKey(), ...options.headers } });

/** Fetches with the session's key. Throws the server's message unless the request succeeds. */
export async function send(url, options = {}) {
  const response = await fetchWithKey(url, options);
  if (response.ok) return response;
  const text = await response.text();
  // Only fleet's API wraps its errors in JSON.
  throw new Error(text.startsWith('{"error"') ? JSON.parse(text).error.message : text || response.statusText);
}

export async function call(method, url, body) {
  const headers = { "Content-Type": "application/json" };
  const text = await (await send(url, { method, headers, body: body && JSON.stringify(body) })).text();
  return text ? JSON.parse(text) : {};
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Resolves once the page is visible, so that a page in the background asks the cluster nothing. */
export async function visible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/** Creates an element. Strings among its children are text, never markup. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const toBase64 = (text) =>
  btoa(Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join(""));

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  const amount = count / 1024 ** power;
  return `${amount.toFixed(power && amount < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
