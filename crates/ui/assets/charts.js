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

/** The chart is 100 units each way. Its dashed line is what the allocation was granted, once its use is near that. */
function draw(figure, samples) {
  const [{ of, spell }, granted] = [MEASURES[figure.dataset.measure], Number(figure.dataset.granted)];
  const amounts = (samples.length > 1 ? samples : [...samples, ...samples]).map(of);
  const peak = Math.max(...amounts, 1);
  const top = Math.max(peak, Math.min(granted || Infinity, 2 * peak));
  const height = (amount) => 100 - (90 * amount) / top;
  const across = (index) => (100 * index) / (amounts.length - 1);
  const points = amounts.map((amount, index) => `${across(index)},${height(amount)}`).join(" ");
  figure.querySelector("output").textContent = spell(amounts.at(-1));
  figure.querySelector("polyline").setAttribute("points", points);
  figure.querySelector("polygon").setAttribute("points", `0,100 ${points} 100,100`);
  figure.querySelector("path").setAttribute("d", granted && granted <= top ? `M0 ${height(granted)}H100` : "");
}
