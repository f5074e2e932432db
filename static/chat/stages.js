// The card that shows how far loading has come.

import { amount, bytes, Transfer } from "../amounts.js";
import { make } from "../dom.js";
import { byId } from "./dom.js";

const STAGES = {
  download: { label: "Download the model", countsBytes: true },
  runtime: { label: "Download Python", countsBytes: true },
  python: { label: "Start Python" },
  convert: { label: "Read and convert the model", countsBytes: true },
  weights: { label: "Copy the model to the GPU", countsBytes: true },
  compile: { label: "Compile kernels" },
};

/**
 * @param {string} name what is loading
 * @param {{size: number, cached: number}} [stored] the model's bytes. A script has none, and only Python's stages.
 * @param {boolean} [converts] whether the model is read as its pack is made, so that it has no `stored`
 * @returns {(progress: {stage: string, done: number, total: number}) => void}
 */
export function showStages(name, stored, converts) {
  const model = converts ? ["convert", "compile"] : stored ? ["weights", "compile"] : [];
  const stages = [...(stored ? ["download"] : []), "runtime", "python", ...model];
  const rows = new Map(stages.map((stage) => [stage, new Row(STAGES[stage])]));
  byId("loading-title").textContent = `Loading ${name}`;
  byId("stages").replaceChildren(...[...rows.values()].map((row) => row.element));
  if (stored) {
    rows.get("download").update(stored.cached, stored.size, false);
    if (stored.cached >= stored.size) rows.get("download").finish(`${bytes(stored.size)}, already in this browser`);
  }

  return ({ stage, done, total }) => {
    if (converts) return rows.get(stage === "weights" ? "convert" : stage)?.update(done, total);
    // Stored bytes arrive at once, so they must not count towards the download's speed.
    if (stage !== "download" || done > stored.cached) rows.get(stage)?.update(done, total);
    // A model that cannot be stored is downloaded as it is copied.
    if (stage === "weights" && done >= total) rows.get("download").update(stored.size, stored.size);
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
