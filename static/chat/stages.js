// The card that shows how far loading has come.

import { byId, make } from "./dom.js";
import { bytes, timeLeft } from "./units.js";

const STAGES = {
  download: { label: "Download the model", countsBytes: true },
  python: { label: "Start Python" },
  weights: { label: "Copy it to the GPU", countsBytes: true },
  compile: { label: "Compile kernels" },
};
const SPEED_WINDOW_MS = 5000;
const LEAST_TIMED_MS = 500;

/**
 * @param {string} name the model's
 * @param {{size: number, cached: number}} stored
 * @returns {(progress: {stage: string, done: number, total: number}) => void}
 */
export function showStages(name, { size, cached }) {
  const rows = new Map(Object.entries(STAGES).map(([stage, each]) => [stage, new Row(each)]));
  byId("loading-title").textContent = `Loading ${name}`;
  byId("stages").replaceChildren(...[...rows.values()].map((row) => row.element));
  const download = rows.get("download");
  download.update(cached, size, false);
  if (cached >= size) download.finish(`${bytes(size)}, already in this browser`);

  return ({ stage, done, total }) => {
    // What was stored arrives at once, and says nothing about the network's speed.
    if (stage !== "download" || done > cached) rows.get(stage)?.update(done, total);
  };
}

class Row {
  #bar;
  #detail = make("span", { className: "hint" }, "Waiting");
  #countsBytes;
  #finished = false;
  /** @type {{time: number, done: number}[]} */
  #samples = [];

  constructor({ label, countsBytes = false }) {
    this.#countsBytes = countsBytes;
    this.#bar = make("progress", { value: 0, ariaLabel: label });
    this.element = make("li", {}, make("span", {}, label), this.#detail, this.#bar);
  }

  update(done, total, timed = true) {
    if (this.#finished) return;
    if (total > 0 && done >= total) return this.finish(this.#countsBytes ? bytes(total) : "Done");
    if (this.#countsBytes) {
      this.#bar.value = done / total;
      const pace = timed ? this.#pace(done, total) : [];
      this.#detail.textContent = [`${bytes(done)} of ${bytes(total)}`, ...pace].join(" · ");
    } else {
      this.#bar.removeAttribute("value");
      this.#detail.textContent = "Working…";
    }
  }

  finish(text) {
    this.#finished = true;
    this.#bar.value = 1;
    this.#detail.textContent = text;
  }

  /** The speed over the last few seconds, and the time left at that speed. */
  #pace(done, total) {
    const time = performance.now();
    this.#samples.push({ time, done });
    while (this.#samples.length > 2 && time - this.#samples[1].time > SPEED_WINDOW_MS) this.#samples.shift();
    const [first] = this.#samples;
    if (time - first.time < LEAST_TIMED_MS || done <= first.done) return [];
    const perSecond = ((done - first.done) / (time - first.time)) * 1000;
    return [`${bytes(perSecond)}/s`, timeLeft((total - done) / perSecond)];
  }
}
