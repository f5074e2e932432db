// Calls the functions that a site's script exposes. A developer's own page imports this, so its exports are public.

import { onWarning, supportProblem, workOffline } from "./storage.js";

/**
 * @typedef {object} Progress
 * @property {string} stage "runtime" (in bytes), "python", then for each model "weights" (in bytes), "compile", "done"
 * @property {string} [model] as the script names it
 * @property {number} done
 * @property {number} total
 */

const listeners = new Set();
/** The message handler of each request in flight, by id. */
const requests = new Map();
let worker;
let starting;
let lastId = 0;

const tell = (name, value) => listeners.forEach((listener) => listener[name]?.(value));
onWarning(warn);

/**
 * Starts Python and runs the script, once. `call` and `stream` do so themselves.
 * @param {{onProgress?: (progress: Progress) => void, onWarning?: (text: string) => void}} [listener] also
 *   called for models that are loaded later
 * @returns {Promise<{name: string, doc: string, functions: object[]}>} what the script exposes
 */
export function start(listener) {
  if (listener) listeners.add(listener);
  starting ??= boot().catch((error) => {
    // Forget the failed start, so that the next call tries again.
    worker?.terminate();
    starting = undefined;
    throw error;
  });
  return starting;
}

/**
 * @param {string} name
 * @param {object} [values] by parameter name
 * @param {{signal?: AbortSignal}} [options]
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

async function* invoke(name, values = {}, { signal } = {}) {
  if (typeof name !== "string" || values?.constructor !== Object) {
    throw new TypeError('Give a name and an object of arguments, as in call("summarize", { text }).');
  }
  await start();
  yield* request({ type: "call", name, values }, signal);
}

async function boot() {
  const problem = await supportProblem();
  if (problem) throw new Error(problem);
  worker = new Worker(new URL("app/worker.js", import.meta.url), { type: "module" });
  worker.onmessage = ({ data: { type, ...fields } }) => {
    if (type === "progress") tell("onProgress", fields);
    else if (type === "warning") warn(fields.text);
    else requests.get(fields.id)?.({ type, ...fields });
  };
  worker.onerror = ({ message = "app/worker.js did not load" }) => {
    const text = `Python stopped: ${message}; reload the page.`;
    requests.forEach((receive) => receive({ type: "error", name: "Error", text }));
  };
  for await (const { value } of request({ type: "start" })) {
    workOffline();
    return value;
  }
}

/** Yields the request's pieces and then its result, or throws its error. */
async function* request(message, signal) {
  signal?.throwIfAborted();
  const id = ++lastId;
  const waiting = [];
  let wake;
  const rouse = () => wake?.();
  requests.set(id, (answer) => (waiting.push(answer), rouse()));
  signal?.addEventListener("abort", rouse);
  try {
    worker.postMessage(JSON.stringify({ id, ...message }));
    for (let answer; answer?.type !== "result"; ) {
      if (!waiting.length && !signal?.aborted) await new Promise((resolve) => (wake = resolve));
      signal?.throwIfAborted();
      answer = waiting.shift();
      if (answer.type === "error") throw Object.assign(new Error(answer.text), { name: answer.name });
      yield answer;
    }
  } finally {
    requests.delete(id);
    signal?.removeEventListener("abort", rouse);
    worker.postMessage(JSON.stringify({ type: "cancel", id }));
  }
}

function warn(text) {
  console.warn(text);
  tell("onWarning", text);
}
