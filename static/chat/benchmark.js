// The Benchmark tab. `pyweb bench --browser` fills in its form, and reads its JSON.

import { bytes, number } from "../amounts.js";
import { make } from "../dom.js";
import { byId, swapButtons } from "./dom.js";
import { setStatus } from "./notices.js";
import * as session from "./session.js";
import { rate } from "./units.js";

/** @typedef {{kernel: string, dispatches: number, seconds: number, bytes_per_second: number, share: number}} Kernel */

const [form, run, stop] = ["trial", "run-trial", "stop-trial"].map(byId);

function figure(name, value, ...details) {
  const hints = details.map((detail) => make("dd", { className: "hint" }, detail));
  return make("div", {}, make("dt", {}, name), make("dd", {}, value), ...hints);
}

/** @type {(kernel: Kernel, largest: number) => HTMLElement} */
function kernelRow({ kernel, dispatches, seconds, bytes_per_second, share }, largest) {
  const bar = make("div", { className: "bar" });
  bar.style.width = `${(100 * share) / largest}%`;
  const percent = `${number(share * 100, 1)}%`;
  const cells = [percent, number(seconds * 1e3, 3), rate(bytes_per_second / 1e9), number(dispatches)];
  return make("tr", {}, make("th", { scope: "row" }, kernel, bar), ...cells.map((text) => make("td", {}, text)));
}

function draw(result) {
  const range = (speeds) => speeds.map(rate).join(" to ");
  const summed = result.streams > 1 ? `, over ${result.streams} streams` : "";
  byId("figures").replaceChildren(
    figure("Prefill", rate(result.prefill_tok_s), "tokens/s", range(result.prefill_tok_s_range)),
    figure("Decode", rate(result.decode_tok_s), `tokens/s${summed}`, range(result.decode_tok_s_range)),
    figure("Dispatches", number(result.dispatches_per_token), "for each token"),
    figure("GPU memory", bytes(result.gpu_bytes), result.adapter),
  );
  const kernels = result.profile ?? [];
  const largest = Math.max(...kernels.map(({ share }) => share));
  byId("kernels").hidden = !kernels.length;
  byId("kernel-rows").replaceChildren(...kernels.map((kernel) => kernelRow(kernel, largest)));
  byId("results-json").textContent = JSON.stringify(result, null, 2);
}

function showResults(shown) {
  byId("results").hidden = !shown;
  byId("no-results").hidden = shown;
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (session.state !== "ready") return;
  const value = (input) => (input.type === "checkbox" ? input.checked : input.valueAsNumber);
  const trial = Object.fromEntries([...form.querySelectorAll("input")].map((input) => [input.name, value(input)]));
  showResults(false);
  const ending = await session.work({ type: "measure", trial }, "Measuring…");
  if (!ending) return;
  setStatus(ending.result ? "Measured" : "Stopped");
  if (!ending.result) return;
  draw(ending.result);
  showResults(true);
};
stop.onclick = session.stop;
session.onState((state) => {
  if (state === "checking") showResults(false); // The results were for the previous model.
  if (state === "ready") run.disabled = false; // A disabled button could not take the focus back below.
  swapButtons(run, stop, state === "measure");
  run.disabled = state !== "ready";
});
