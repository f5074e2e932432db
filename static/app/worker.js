// Runs a developer's script off the main thread, through pyweb/page/calls.py, for pyweb.js.

import { download } from "../download.js";
import { readSite, startFailure, startPython } from "../python.js";
import { onWarning } from "../storage.js";
import { installPackages } from "./packages.js";

const FOLDER = "/app";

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
  pyodide.unpackArchive(folder, "zip", { extractDir: FOLDER });
  const { Calls } = pyodide.pyimport("pyweb.page.calls");
  const calls = Calls(`${FOLDER}/${script}`, (json) => postMessage(JSON.parse(json)));
  progress("python", 1, 1);
  return calls;
}

const booted = boot();
booted.catch(console.error);

self.onmessage = ({ data }) =>
  booted
    .then((calls) => calls.obey(data))
    .catch((error) => postMessage({ ...startFailure(error), id: JSON.parse(data).id }));
