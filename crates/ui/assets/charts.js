// Charts an allocation's use of processor and memory, from when the page was opened.

import { bytes, call, sleep, visible } from "./api.js";

const PAUSE = 1000;
const SAMPLES = 90;

const MEASURES = {
  cpu: { of: (usage) => usage.CpuStats.TotalTicks, spell: (amount) => `${Math.round(amount)} MHz` },
  memory: { of: (usage) => usage.MemoryStats.RSS, spell: bytes },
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
    await sleep(PAUSE);
  }
}

/** The chart is 100 units each way. Its dashed line is what the allocation was granted. */
function draw(figure, samples) {
  const [{ of, spell }, granted] = [MEASURES[figure.dataset.measure], Number(figure.dataset.granted)];
  const amounts = samples.map(of);
  const height = (amount) => 100 - (90 * amount) / Math.max(granted, ...amounts, 1);
  const across = (index) => 100 - (100 * (amounts.length - 1 - index)) / (SAMPLES - 1);
  const points = amounts.map((amount, index) => `${across(index)},${height(amount)}`).join(" ");
  figure.querySelector("output").textContent = spell(amounts.at(-1));
  figure.querySelector("polyline").setAttribute("points", points);
  figure.querySelector("polygon").setAttribute("points", `${across(0)},100 ${points} 100,100`);
  figure.querySelector("path").setAttribute("d", granted ? `M0 ${height(granted)}H100` : "");
}
