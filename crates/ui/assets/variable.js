// Fetches a variable's values when they are asked for. No page holds them before that.

import { whileBusy } from "./actions.js";
import { call, element } from "./api.js";

export default function variable(form) {
  const list = form.querySelector("dl");
  const button = form.querySelector("button");
  const entry = ([key, value]) => [element("dt", {}, key), element("dd", { className: "mono" }, value)];
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    whileBusy(form, async () => {
      const items = list.hidden ? (await call("GET", form.dataset.url)).Items : {};
      list.replaceChildren(...Object.entries(items).flatMap(entry));
      list.hidden = !list.hidden;
      button.textContent = list.hidden ? "Show values" : "Hide values";
    });
  });
}
