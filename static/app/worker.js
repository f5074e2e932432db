// Runs a developer's script off the main thread, through pyweb/server/application/calls.py, for pyweb.js.

import { download } from "../download.js";
import { readSite, startPython } from "../python.js";
import { onWarning } from "../storage.js";

const FOLDER = "/app";

onWarning((text) => postMessage({ type: "warning", text }));

async function boot() {
  const site = await readSite();
  const { script, archive, wheels } = site.application;
  const fetchFile = (path) => download(new URL(`../${path}`, import.meta.url).href, { sha256: site.files[path] });
  const [pyodide, folder, ...packages] = await Promise.all([startPython(site), ...[archive, ...wheels].map(fetchFile)]);
  // A global, so that the browser's console can reach Python.
  self.pyodide = pyodide;
  const extractDir = pyodide.pyimport("sysconfig").get_path("purelib");
  for (const wheel of packages) pyodide.unpackArchive(wheel, "zip", { extractDir });
  pyodide.unpackArchive(folder, "zip", { extractDir: FOLDER });
  const { Calls } = pyodide.pyimport("pyweb.server.application.calls");
  const calls = Calls(`${FOLDER}/${script}`, (json) => postMessage(JSON.parse(json)));
  postMessage({ type: "progress", stage: "python", done: 1, total: 1 });
  return calls;
}

const booted = boot();
booted.catch(console.error);

self.onmessage = ({ data }) =>
  booted
    .then((calls) => calls.obey(data))
    .catch((error) => {
      // A Python error's message is its whole traceback.
      const cause = String(error.message ?? error).trim().split("\n").at(-1);
      postMessage({ type: "error", id: JSON.parse(data).id, name: error.name, text: `Python did not start: ${cause}` });
    });
