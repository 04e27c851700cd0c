// The script of every page. Anything more is a widget: a module that is loaded for an element that names it.

import "./actions.js";
import { follow, load } from "./live.js";

function mount() {
  document.querySelectorAll("[data-widget]").forEach(async (root) => {
    const widget = await import(`./${root.dataset.widget}.js`);
    if (root.hasAttribute("data-mounted")) return;
    root.toggleAttribute("data-mounted");
    widget.default(root);
  });
}

function switchTheme() {
  const root = document.documentElement;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = (root.dataset.theme || preferred) === "dark" ? "light" : "dark";
  root.dataset.theme = chosen === preferred ? "" : chosen;
  localStorage.setItem("drover-theme", root.dataset.theme);
}

addEventListener("click", ({ target }) => target.closest("#theme") && switchTheme());
addEventListener("change", ({ target }) => target.matches("[data-submits]") && target.form.requestSubmit());
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, textarea, select")) return;
  event.preventDefault();
  document.querySelector("#find")?.focus();
});

await load();

// Set the label's colours from here, since the Content Security Policy allows no inline style.
const label = document.querySelector("#label");
if (label) Object.assign(label.style, label.dataset);

document.querySelector(".side [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
mount();
follow(mount);
