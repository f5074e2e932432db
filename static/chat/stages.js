// The card that shows how far loading has come.

import { amount, bytes, Transfer } from "../amounts.js";
import { byId, make } from "./dom.js";

const STAGES = {
  download: { label: "Download the model", countsBytes: true },
  runtime: { label: "Download Python", countsBytes: true },
  python: { label: "Start Python" },
  weights: { label: "Copy the model to the GPU", countsBytes: true },
  compile: { label: "Compile kernels" },
};

/**
 * @param {string} name the model's name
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
    // Stored bytes arrive at once, so they must not count towards the download's speed.
    if (stage !== "download" || done > cached) rows.get(stage)?.update(done, total);
  };
}

class Row {
  #bar;
  #detail = make("span", { className: "hint" }, "Waiting");
  #countsBytes;
  #finished = false;
  #transfer = new Transfer();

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
      this.#detail.textContent = timed ? this.#transfer.describe(done, total) : amount(done, total);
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
}
