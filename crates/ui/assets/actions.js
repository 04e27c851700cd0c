// Actions. Each is a form that describes one call to the API, and is shown for confirmation before it is sent.

import { call, element, keepSessionKey, send, sleep, toBase64 } from "./api.js";

const NOTICE_MILLISECONDS = 5000;
const dialog = document.querySelector("#confirm");

addEventListener("click", ({ target }) => {
  if (target.closest("[data-cancels]")) dialog.close();
  const question = target.closest("[data-asks]")?.nextElementSibling;
  if (!question) return;
  dialog.replaceChildren(question.content.cloneNode(true));
  dialog.showModal();
});

addEventListener("submit", async (event) => {
  const form = event.target;
  const perform = { call: callApi, restart: restartInTurn, "sign-out": signOut }[form.dataset.does];
  if (!perform) return;
  event.preventDefault();
  await whileBusy(form, () => perform(form));
});

/** Runs `work` with the form's button disabled, so that it is not sent twice, and shows any error in the form. */
export async function whileBusy(form, work) {
  const button = form.querySelector("[type=submit]");
  const refusal = form.querySelector(".refusal");
  button.disabled = true;
  refusal.textContent = "";
  try {
    await work();
  } catch (error) {
    refusal.textContent = error.message;
  } finally {
    button.disabled = false;
  }
}

function valueOf(field) {
  if (field.type === "checkbox") return field.checked;
  if (field.type === "number") return Math.round(field.valueAsNumber * (field.dataset.unit ?? 1));
  if (field.multiple) return Array.from(field.selectedOptions, (option) => option.value);
  return "base64" in field.dataset ? toBase64(field.value) : field.value;
}

/** Sends the form's call. A field named `A.b` sets `b` of the body's `A`, and an empty field sets nothing. */
async function callApi(form) {
  const { method, url, body, then, done, shows } = form.dataset;
  const address = new URL(url, location);
  const fields = body && JSON.parse(body);
  for (const field of [...form.elements].filter((field) => field.name && field.value !== "")) {
    const [outer, inner] = field.name.split(/\.(.*)/s);
    if (!fields) address.searchParams.set(field.name, valueOf(field));
    else if (inner) (fields[outer] ??= {})[inner] = valueOf(field);
    else fields[outer] = valueOf(field);
  }
  const answer = await call(method, address, fields);
  form.toggleAttribute("data-sent");
  if (then) return location.assign(then);
  if (!shows) return finish([done, answer.Warnings].filter(Boolean).join(" "));
  const close = element("button", { onclick: () => dialog.close() }, "Done");
  const secret = element("code", { className: "secret" }, answer[shows]);
  dialog.replaceChildren(element("div", {}, element("p", {}, done), secret, element("footer", {}, close)));
}

function finish(message) {
  dialog.close();
  const notice = element("p", {}, message);
  document.querySelector("#notices").append(notice);
  setTimeout(() => notice.remove(), NOTICE_MILLISECONDS);
}

/** Restarts a job's allocations one at a time. Stops at one that does not come back, or when the dialog is closed. */
async function restartInTurn(form) {
  const isWanted = (alloc) => alloc.ClientStatus === "running" && alloc.DesiredStatus === "run";
  const allocs = (await call("GET", form.dataset.url)).filter(isWanted);
  const isCancelled = () => !dialog.open || !form.isConnected;
  for (const [done, { ID, Name }] of allocs.entries()) {
    if (isCancelled()) return;
    form.querySelector("output").textContent = `Restarting ${Name}: ${done + 1} of ${allocs.length}`;
    const read = () => call("GET", `/ui/api/v1/allocation/${ID}`);
    const before = Object.entries((await read()).TaskStates).filter(([, task]) => task.State === "running");
    await call("PUT", `/ui/api/v1/client/allocation/${ID}/restart`, {});
    while (!isCancelled()) {
      const alloc = await read();
      if (!isWanted(alloc) && alloc.ClientStatus !== "pending") throw new Error(`${Name} did not come back.`);
      const isBack = ([name, { StartedAt }]) =>
        alloc.TaskStates[name].State === "running" && alloc.TaskStates[name].StartedAt !== StartedAt;
      const checks = Object.values(await call("GET", `/ui/api/v1/allocation/${ID}/checks`));
      if (before.every(isBack) && checks.every((check) => check.Status === "success")) break;
      await sleep(500);
    }
  }
  if (!isCancelled()) finish(form.dataset.done);
}

async function signOut(form) {
  await send(form.dataset.url, { method: "DELETE" });
  keepSessionKey(null);
  location.assign("/ui");
}
