// Describes the loading of Python and of a script's models, several of which may load at once.

import { Transfer } from "../amounts.js";

export class Loading {
  /** The latest progress of each load, by model. */
  #loads = new Map();

  /**
   * @param {import("../pyweb.js").Progress} progress
   * @returns {{text: string, amount: string, share: number}} the oldest load; the text is empty if there is none
   */
  describe({ stage, model, done, total }) {
    if (stage === "done" || (stage === "python" && done === total)) this.#loads.delete(model);
    else {
      const transfer = this.#loads.get(model)?.transfer ?? new Transfer();
      const texts = { runtime: "Downloading Python…", python: "Starting Python…", compile: `Preparing ${model}…` };
      const amount = ["runtime", "weights"].includes(stage) ? transfer.describe(done, total) : "";
      const share = stage === "python" ? NaN : done / total;
      this.#loads.set(model, { transfer, text: texts[stage] ?? `Loading ${model}…`, amount, share });
    }
    const [oldest = { text: "", amount: "", share: NaN }] = this.#loads.values();
    return oldest;
  }
}
