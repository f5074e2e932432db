// Starts the worker that runs a script, and sends it requests. pyweb.js, the form and the chat all go through here.

import { supportProblem } from "../pyweb-device.js";
import { askToPersist, onWarning, workOffline } from "../storage.js";
import { encode } from "./wire.js";

/** How long a cancelled call may go on before Python is restarted. */
const STOP_PATIENCE_MS = 3000;

/**
 * @typedef {object} Listener
 * @property {(progress: import("../pyweb.js").Progress) => void} [onProgress]
 * @property {(text: string) => void} [onWarning]
 * @property {() => void} [onSaved] called when the files of `pyweb.storage()` have changed
 * @property {() => void} [onEnd] called when Python has been ended, and its loads with it
 */

/**
 * @typedef {object} Pending a request in flight
 * @property {{id: number, text: string, blobs: Blob[]}} sent
 * @property {(message: object) => void} receive
 * @property {boolean} isStart whether it imports the script, which the others wait for
 * @property {boolean} [posted] whether the worker has been sent it
 * @property {boolean} [running] unset until Python begins it, and false while its files are being saved
 * @property {boolean} [cancelled]
 */

const listeners = new Set();
/** @type {Map<number, Pending>} */
const requests = new Map();
let worker;
let starting;
let lastId = 0;

const tell = (name, value) => listeners.forEach((listener) => listener[name]?.(value));
onWarning(warn);

/** @param {Listener} listener */
export function listen(listener) {
  listeners.add(listener);
}

/** @returns {Promise<{name: string, doc: string, functions: object[], attachments?: boolean}>} */
export function start() {
  const attempt = (starting ??= boot().catch((error) => {
    if (starting !== attempt) return start(); // `endPython` interrupted it.
    // Forget the failed start, so that the next call tries again.
    endPython();
    throw error;
  }));
  return attempt;
}

/**
 * Yields a request's `status` and `piece` messages and then its `result`, or throws its error.
 * Leaving early, or aborting `signal`, cancels it.
 * @param {{type: string}} message
 * @param {AbortSignal} [signal]
 */
export async function* request(message, signal) {
  signal?.throwIfAborted();
  const id = ++lastId;
  const waiting = [];
  let wake;
  const rouse = () => wake?.();
  const pending = { sent: { id, ...encode({ id, ...message }) }, receive: (answer) => (waiting.push(answer), rouse()) };
  requests.set(id, pending);
  signal?.addEventListener("abort", rouse);
  pending.isStart = message.type === "start";
  if (pending.isStart) worker.postMessage(pending.sent);
  else sendOnceStarted(pending);
  try {
    for (let answer; answer?.type !== "result"; ) {
      if (!waiting.length && !signal?.aborted) await new Promise((resolve) => (wake = resolve));
      signal?.throwIfAborted();
      answer = waiting.shift();
      if (answer.type === "error") throw Object.assign(new Error(answer.text), { name: answer.name });
      yield answer;
    }
  } finally {
    signal?.removeEventListener("abort", rouse);
    cancel(id);
  }
}

/** Ends Python, whatever it is doing. It starts again for the next request, or at once if one was still waiting. */
export function endPython(reason = "Python was restarted; try again.") {
  worker?.terminate();
  worker = starting = undefined;
  tell("onEnd");
  for (const pending of requests.values()) {
    if (pending.isStart || pending.running !== undefined || pending.cancelled) fail(pending, new Error(reason));
    else if (pending.posted) sendOnceStarted(pending);
  }
}

function sendOnceStarted(pending) {
  pending.posted = false;
  start().then(
    () => {
      pending.posted = requests.has(pending.sent.id);
      if (pending.posted) worker.postMessage(pending.sent);
    },
    (error) => fail(pending, error),
  );
}

function fail(pending, { name, message }) {
  requests.delete(pending.sent.id);
  pending.receive({ type: "error", name, text: message });
}

function cancel(id) {
  const pending = requests.get(id);
  if (!pending?.posted) return void requests.delete(id);
  pending.cancelled = true;
  worker.postMessage({ cancels: id, ...encode({ type: "cancel", id }) });
  restartUnlessEnded(pending);
}

/** Python hears a `cancel` only when it awaits, so a function that just loops can be stopped in no other way. */
function restartUnlessEnded(pending) {
  setTimeout(() => {
    if (!(requests.has(pending.sent.id) && pending.running)) return;
    endPython("Python was restarted to stop a function that would not; try again.");
    warn("The function would not stop, so Python was restarted.");
  }, STOP_PATIENCE_MS);
}

function hear({ data: { type, ...fields } }) {
  if (type === "progress") return tell("onProgress", fields);
  if (type === "warning") return warn(fields.text);
  if (type === "audio") return import("../pyweb-audio.js").then((audio) => audio.decodeForWorker(fields));
  if (type === "saved") {
    askToPersist();
    return tell("onSaved");
  }
  const pending = requests.get(fields.id);
  if (!pending) return;
  if (type === "running") {
    pending.running = fields.running;
    if (pending.cancelled) restartUnlessEnded(pending);
    return;
  }
  if (type === "result" || type === "error") requests.delete(fields.id);
  if (!pending.cancelled) pending.receive({ type, ...fields });
}

async function boot() {
  const problem = await supportProblem();
  if (problem) throw new Error(problem);
  worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  worker.onmessage = hear;
  worker.onerror = ({ message = "app/worker.js did not load" }) => {
    for (const pending of requests.values()) fail(pending, new Error(`Python stopped: ${message}; reload the page.`));
  };
  for await (const { type, value } of request({ type: "start" })) {
    if (type !== "result") continue;
    workOffline();
    return value;
  }
}

function warn(text) {
  console.warn(text);
  tell("onWarning", text);
}
