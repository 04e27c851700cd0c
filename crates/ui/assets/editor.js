// The job editor. The plan serves as the confirmation, so it is removed as soon as the text changes.

import { whileBusy } from "./actions.js";
import { send } from "./api.js";

export default function editor(root) {
  const [form, plan, numbers] = ["form", "#plan", ".numbers"].map((part) => root.querySelector(part));
  const text = form.elements.source;
  const hint = [...plan.childNodes];
  let edits = 0;

  function numberLines() {
    const lines = text.value.split("\n");
    numbers.textContent = lines.map((_, line) => line + 1).join("\n");
    text.rows = Math.max(lines.length + 1, 20);
  }

  form.addEventListener("input", () => {
    edits += 1;
    plan.replaceChildren(...hint);
    numberLines();
  });
  addEventListener("beforeunload", (event) => {
    const isRunning = plan.querySelector("[data-sent]");
    if (edits > 0 && !isRunning) event.preventDefault();
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const planned = edits;
    whileBusy(form, async () => {
      const answer = await send(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
      const page = new DOMParser().parseFromString(await answer.text(), "text/html");
      if (planned !== edits) return;
      plan.replaceChildren(...page.body.childNodes);
      plan.focus();
    });
  });
  numberLines();
}
