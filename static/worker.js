// Runs pyweb/page/chat.py off the main thread, and carries its messages to and from chat/backend.js.

import { startFailure, startPython } from "./python.js";
import { onWarning } from "./storage.js";

const progress = (stage, done, total) => postMessage({ type: "progress", stage, done, total });

/** A file is read without waiting, so that a later command cannot overtake the one that it is in. */
function withFilesAsText(_, value) {
  if (!(value instanceof File)) return value;
  return { name: value.name, data: new FileReaderSync().readAsDataURL(value.slice()).split(",")[1] ?? "" };
}

/** @param {{site: import("./python.js").Site, url?: string, files?: File[], asks?: "inspect" | "check"}} command */
async function start({ site, url, files, revision, quant, token, asks = "load" }) {
  onWarning((text) => postMessage({ type: "warning", text }));
  // A global, so that the browser's console can reach Python.
  self.pyodide = await startPython(site, progress);
  const page = self.pyodide.pyimport("pyweb.page.chat").Page((json) => postMessage(JSON.parse(json)));
  progress("python", 1, 1);
  self.onmessage = ({ data }) => page.obey(JSON.stringify(data, withFilesAsText));
  const { context, attention, kv_cache, exact } = site;
  const options = { revision, quant, context, attention, kv_cache, exact };
  await page.obey(JSON.stringify({ type: asks, url, token, ...options }), files);
}

self.onmessage = ({ data }) =>
  start(data).catch((error) => {
    console.error(error);
    postMessage(startFailure(error));
  });
