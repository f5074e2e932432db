// Sizes and speeds of transfers, and their limits, as the chat and a script's form show them.

/** A larger download waits for the visitor's consent. */
export const ASK_ABOVE_BYTES = 500e6;
/** The limit on what a visitor hands to a script, which Python holds in memory. */
export const MAX_UPLOAD_BYTES = 250e6;
const SPEED_WINDOW_MS = 5000;
const LEAST_TIMED_MS = 500;

/** @type {(value: number, digits?: number) => string} */
export const number = (value, digits = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });

/** @param {number} count */
export function bytes(count) {
  if (count >= 1e9) return `${number(count / 1e9, 2)} GB`;
  if (count >= 1e6) return `${number(count / 1e6, count < 1e7 ? 1 : 0)} MB`;
  return count > 0 && count < 1e3 ? `${number(count)} B` : `${number(count / 1e3)} kB`;
}

/**
 * Throws if the files together are over the limit. It reads none of them.
 * @param {Iterable<{size: number}>} files
 */
export function checkUpload(files) {
  const size = [...files].reduce((sum, file) => sum + file.size, 0);
  if (size <= MAX_UPLOAD_BYTES) return;
  const limit = bytes(MAX_UPLOAD_BYTES);
  throw new RangeError(`The files have ${bytes(size)} in all, and the limit is ${limit}; give fewer or smaller ones.`);
}

/** @param {number} seconds */
function timeLeft(seconds) {
  if (seconds >= 5400) return `${number(seconds / 3600, 1)} h left`;
  return seconds >= 90 ? `${Math.round(seconds / 60)} min left` : `${Math.ceil(seconds)} s left`;
}

/** @type {(done: number, total: number) => string} */
export const amount = (done, total) => `${bytes(done)} of ${bytes(total)}`;

export class Transfer {
  /** @type {{time: number, done: number}[]} */
  #samples = [];

  /** The bytes so far, the speed over the last few seconds, and the time left at that speed. */
  describe(done, total) {
    const time = performance.now();
    this.#samples.push({ time, done });
    while (this.#samples.length > 2 && time - this.#samples[1].time > SPEED_WINDOW_MS) this.#samples.shift();
    const [first] = this.#samples;
    if (time - first.time < LEAST_TIMED_MS || done <= first.done) return amount(done, total);
    const perSecond = ((done - first.done) / (time - first.time)) * 1000;
    return `${amount(done, total)} · ${bytes(perSecond)}/s · ${timeLeft((total - done) / perSecond)}`;
  }
}
