// The loaded model: loading it, and lending it to one job at a time.

import { bytes, number } from "../amounts.js";
import { loadMarkdown } from "../markdown.js";
import { readSite } from "../python.js";
import { scriptDownload, supportProblem } from "../pyweb-device.js";
import { onWarning, workOffline } from "../storage.js";
import { Backend } from "./backend.js";
import { byId } from "./dom.js";
import { offerModels, picker, planModel } from "./models.js";
import { report, setStatus, warn } from "./notices.js";
import { remember } from "./preferences.js";
import { showStages } from "./stages.js";

const STOP_PATIENCE_MS = 3000;
const OUTLOOK = "It runs on this device, and is kept in this browser for your next visit.";

/** @typedef {"checking" | "asking" | "loading" | "failed" | "ready" | "answer" | "run" | "measure"} State */
/** @type {State} While a job runs, the state is its command's type. */
export let state = "checking";
/** @type {{name: string, quantization: string, context: number, adapter: string}} */
export let info;
/** What the page offers. A developer's script, which answers in place of a model, changes it while it loads. */
export const features = { title: "pyweb", about: "", script: false, attachments: false, images: false };

const listeners = [];
/** @type {import("../python.js").Site} */
export let site;
/** @type {Backend | undefined} */
let backend;
/** Numbers the loads, so that a load can tell when a newer one has replaced it. */
let loads = 0;
let stopTimer;

/** @param {(state: State) => void} listener */
export function onState(listener) {
  listeners.push(listener);
}

/** @type {(next: State, status: string) => void} */
function enter(next, status) {
  state = document.body.dataset.state = next;
  setStatus(status);
  byId("consent").hidden = state !== "asking";
  byId("loading").hidden = state !== "loading";
  byId("retry").hidden = state !== "failed";
  byId("dismiss-problem").hidden = state === "failed";
  picker.disabled = ["answer", "run", "measure"].includes(state);
  for (const listener of listeners) listener(state);
}

/** Loads the chosen model in a new worker. It never rejects: a failure is shown, with a way to try again. */
export async function load(agreed = false) {
  const thisLoad = ++loads;
  backend?.terminate();
  byId("adapter").textContent = byId("speed").textContent = "";
  enter("checking", "Loading…");
  try {
    const problem = await supportProblem();
    if (problem) throw new Error(problem);
    if (!site) await offerModels((site = await readSite()));
    const plan = await (site.application ? planScript() : planModel(site));
    const { Kind = Backend, name, command = { site }, stored, converts, consent } = plan;
    if (thisLoad !== loads) return;
    if (!agreed && consent) return askToDownload(consent);

    const onProgress = showStages(name, stored, converts);
    enter("loading", "Loading…");
    backend = new Kind(warn);
    const [ready] = await Promise.all([backend.request({ type: "start", ...command }, onProgress), loadMarkdown(site)]);
    if (thisLoad !== loads) return;
    info = ready.info;
    Object.assign(features, ready.features);
    if (!features.script) {
      byId("adapter").textContent = `${info.adapter} · ${info.quantization} · ${number(info.context)}-token context`;
    }
    enter("ready", "Ready");
    workOffline();
  } catch (error) {
    if (thisLoad !== loads) return;
    backend?.terminate();
    enter("failed", features.script ? "The app did not start" : "The model is not loaded");
    report(error.message);
  }
}

async function planScript() {
  document.body.dataset.mode = "script";
  features.script = true;
  const [{ ScriptBackend }, download] = await Promise.all([import("./script.js"), scriptDownload(site)]);
  const text = "This app downloads each model when it first needs it.";
  const consent = download && { text, amount: `up to ${bytes(download.missing)}`, warning: download.warning };
  return { Kind: ScriptBackend, name: "the app", consent };
}

function askToDownload({ text, amount, warning, smaller }) {
  Object.assign(byId("misfit"), { hidden: !warning, textContent: warning });
  Object.assign(byId("use-smaller"), { hidden: !smaller, textContent: `Use ${smaller?.label} instead` });
  byId("use-smaller").onclick = () => {
    picker.value = smaller.url;
    picker.onchange();
  };
  byId("consent-text").textContent = warning ? text : `${text} ${OUTLOOK}`;
  byId("agree").textContent = `Download ${amount}`;
  enter("asking", `Waiting for your consent to download ${amount}`);
}

/**
 * Runs a job; the state must be "ready". A failure is shown, and the result is then undefined.
 * @param {{type: "answer" | "run" | "measure"}} command
 * @param {string} status
 * @param {(event: any) => void} [onEvent]
 * @returns {Promise<any | undefined>} the event that ended it
 */
export async function work(command, status, onEvent = () => {}) {
  report("");
  enter(command.type, status);
  try {
    const result = await backend.request(command, onEvent);
    if (result.model_is_gone) load();
    else enter("ready", "Ready");
    return result;
  } catch (error) {
    if (error.name === "AbortError") warn("Python would not stop, so it was started again.");
    else report(error.message);
    // These errors lose the weights, so the model is loaded again. The conversation lives in the page, and survives.
    if (["DeviceError", "WorkerError", "AbortError"].includes(error.name)) load();
    else enter("ready", "Ready");
  } finally {
    clearTimeout(stopTimer);
    stopTimer = undefined;
  }
}

export function stop() {
  backend.stop();
  // A script that never awaits cannot be cancelled, so its worker is terminated after a while.
  if (state === "run") stopTimer ??= setTimeout(() => backend.terminate(), STOP_PATIENCE_MS);
}

onWarning(warn);
picker.onchange = () => {
  remember("model", picker.value);
  report("");
  load();
};
byId("agree").onclick = () => load(true);
byId("retry").onclick = () => {
  report("");
  load();
};
