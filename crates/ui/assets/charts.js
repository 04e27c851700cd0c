// Charts an allocation's use of CPU and memory since the page was opened.

import { bytes, call, sleep, visible } from "./api.js";

const POLL_MILLISECONDS = 1000;
const SAMPLES = 90;

const MEASURES = {
  cpu: { of: (usage) => usage.CpuStats.TotalTicks, format: (amount) => `${Math.round(amount)} MHz` },
  memory: { of: (usage) => usage.MemoryStats.RSS, format: bytes },
};

export default async function charts(root) {
  const samples = [];
  while (root.isConnected) {
    await visible();
    try {
      samples.push((await call("GET", root.dataset.url)).ResourceUsage);
      samples.splice(0, samples.length - SAMPLES);
      root.querySelectorAll("figure").forEach((figure) => draw(figure, samples));
      root.querySelector(".refusal").textContent = "";
    } catch (error) {
      root.querySelector(".refusal").textContent = error.message;
    }
    await sleep(POLL_MILLISECONDS);
  }
}

/** Draws a chart of 100 by 100 units. The dashed line is what the allocation reserved, shown once its use is near. */
function draw(figure, samples) {
  const { of, format } = MEASURES[figure.dataset.measure];
  const reserved = Number(figure.dataset.granted);
  const amounts = (samples.length > 1 ? samples : [...samples, ...samples]).map(of);
  const peak = Math.max(...amounts, 1);
  const top = Math.max(peak, Math.min(reserved || Infinity, 2 * peak));
  const height = (amount) => 100 - (90 * amount) / top;
  const across = (index) => (100 * index) / (amounts.length - 1);
  const points = amounts.map((amount, index) => `${across(index)},${height(amount)}`).join(" ");
  figure.querySelector("output").textContent = format(amounts.at(-1));
  figure.querySelector("polyline").setAttribute("points", points);
  figure.querySelector("polygon").setAttribute("points", `0,100 ${points} 100,100`);
  figure.querySelector("path").setAttribute("d", reserved && reserved <= top ? `M0 ${height(reserved)}H100` : "");
}
