// Runs a developer's script off the main thread, through pyweb/page/calls.py, and saves its files around each call.

import { download } from "../download.js";
import { readSite, startFailure, startPython } from "../python.js";
import { onWarning } from "../storage.js";
import { installPackages } from "./packages.js";
import { SavedFolder } from "./saved-files.js";
import { decode } from "./wire.js";

const FOLDER = "/app";
const SAVE_EVERY_MS = 1000;

/** @type {Map<number, {savedAt: number, failure?: object}>} the calls that Python is running, by id */
const running = new Map();
/** @type {SavedFolder} */
let storage;
let calls;

const progress = (stage, done, total) => postMessage({ type: "progress", stage, done, total });
onWarning((text) => postMessage({ type: "warning", text }));

async function boot() {
  const site = await readSite();
  const { script, archive } = site.application;
  const [pyodide, folder] = await Promise.all([
    installPackages(site, startPython(site, progress)),
    download(new URL(`../${archive}`, import.meta.url).href, { sha256: site.files[archive] }),
  ]);
  // A global, so that the browser's console can reach Python.
  self.pyodide = pyodide;
  // pyweb/host/browser/scripts.py finds the folder through this global.
  self.pywebStorage = storage = new SavedFolder(pyodide.FS);
  pyodide.unpackArchive(folder, "zip", { extractDir: FOLDER });
  // Python refuses to print more than 4,300 digits, to protect servers. A worker has no window to draw figures in.
  pyodide.runPython("import os, sys; sys.set_int_max_str_digits(0); os.environ['MPLBACKEND'] = 'agg'");
  const { Calls } = pyodide.pyimport("pyweb.page.calls");
  calls = Calls(`${FOLDER}/${script}`, (text, blobs) => relay(decode(text, blobs.toJs())));
  progress("python", 1, 1);
}

const booted = boot();
booted.catch(console.error);

let queue = Promise.resolve();
/** Runs jobs one after another, so that a `cancel` never overtakes its call, and saves never overlap. */
const enqueue = (job) => (queue = queue.then(job).catch(console.error));

/** @param {{id?: number, cancels?: number, text: string, blobs: Blob[]}} request */
async function obey({ id, text, blobs }) {
  const [arrays] = await Promise.all([Promise.all(blobs.map((blob) => blob.arrayBuffer())), id && storage.load()]);
  if (id) {
    running.set(id, { savedAt: -Infinity });
    postMessage({ type: "running", id, running: true });
  }
  const buffers = self.pyodide.toPy(arrays);
  calls.obey(text, buffers);
  buffers.destroy();
}

function relay(message) {
  const call = running.get(message.id);
  if (message.type === "result" || message.type === "error") {
    postMessage({ type: "running", id: message.id, running: false });
    return void enqueue(() => finish(message));
  }
  postMessage(message);
  if (message.type !== "piece" || performance.now() - call.savedAt < SAVE_EVERY_MS) return;
  call.savedAt = performance.now();
  // A failure is left for the save at the call's end to report.
  enqueue(() => save(true).catch(() => {}));
}

/** Posts a call's ending once its files are saved. If they cannot be, every running call has lost its changes. */
async function finish(ending) {
  try {
    await save(running.size > 1);
  } catch (error) {
    await storage.load(true);
    const cause = error.name === "QuotaExceededError" ? "the browser's storage is full" : error.message;
    const text = `no change was saved (${cause}), so the files are as they were; make room, then try again`;
    running.forEach((call) => (call.failure = { type: "error", name: "OSError", text }));
  }
  postMessage({ ...ending, ...running.get(ending.id).failure });
  running.delete(ending.id);
}

async function save(skipOpen) {
  if (await storage.save(skipOpen)) postMessage({ type: "saved" });
}

self.onmessage = ({ data }) => {
  if (running.has(data.cancels)) return void obey(data); // It must not wait for a long save.
  const refuse = (fields) => postMessage({ ...fields, id: data.id });
  // A file that was changed or deleted since the visitor picked it cannot be read.
  const unread = ({ name, message }) => (running.delete(data.id), refuse({ type: "error", name, text: message }));
  enqueue(() => booted.then(() => obey(data).catch(unread), (error) => refuse(startFailure(error))));
};
