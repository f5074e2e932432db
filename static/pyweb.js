// Calls the functions that a site's script exposes. A developer's own page imports this, so its exports are public.

import * as client from "./app/client.js";

/**
 * @typedef {object} Progress
 * @property {string} stage "runtime" (in bytes), "python", then for each model "weights" (in bytes), "compile", "done"
 * @property {string} [model] as the script names it
 * @property {number} done
 * @property {number} total
 */

/**
 * @typedef {object} Options
 * @property {AbortSignal} [signal]
 * @property {(progress: Progress) => void} [onProgress] called with what the function gives to `pyweb.progress`
 */

/**
 * Starts Python and runs the script, once. `call` and `stream` do so themselves.
 * @param {{onProgress?: (progress: Progress) => void, onWarning?: (text: string) => void}} [listener] also
 *   called for models that are loaded later
 * @returns {Promise<{name: string, doc: string, functions: object[]}>} what the script exposes
 */
export function start(listener) {
  if (listener) client.listen(listener);
  return client.start();
}

/**
 * @param {string} name
 * @param {object} [values] by parameter name. Files, blobs, buffers and typed arrays go as bytes.
 * @param {Options} [options]
 * @returns {Promise<any>} what the function returns. Yielded values are joined if all are text, or else an array.
 */
export async function call(name, values, options) {
  const pieces = [];
  for await (const message of invoke(name, values, options)) {
    if (message.type === "piece") pieces.push(message.value);
    else if (!message.streamed) return message.value;
  }
  return pieces.every((piece) => typeof piece === "string") ? pieces.join("") : pieces;
}

/** Like `call`, but gives each value as it is yielded, or the one that is returned. Leaving early cancels the call. */
export async function* stream(name, values, options) {
  for await (const message of invoke(name, values, options)) if (!message.streamed) yield message.value;
}

async function* invoke(name, values = {}, { signal, onProgress } = {}) {
  if (typeof name !== "string" || values?.constructor !== Object) {
    throw new TypeError('Give a name and an object of arguments, as in call("summarize", { text }).');
  }
  for await (const message of client.request({ type: "call", name, values }, signal)) {
    if (message.type !== "status") yield message;
    else onProgress?.({ stage: message.stage, done: message.done, total: message.total });
  }
}
