// Starts Pyodide with pyweb installed, from the files that site.json names.

import { download, hash } from "./download.js";

/**
 * @typedef {object} Site what site.json holds; its URLs start from the site's root
 * @property {{name: string, url: string, size: number}[]} packs
 * @property {number | null} context
 * @property {Record<string, string>} files the SHA-256 of each file outside the packs, by its path
 * @property {{pyodide: string, tokenizers: string, wheels: string[]}} runtime
 */

const root = new URL(".", import.meta.url).href;

/** @returns {Promise<Site>} */
export async function readSite() {
  const site = JSON.parse(new TextDecoder().decode(await download(`${root}site.json`, { cache: "no-cache" })));
  // Under the service worker, every file is of this version already.
  if (navigator.serviceWorker?.controller?.scriptURL === `${root}service-worker.js`) return site;
  const code = Object.entries(site.files).filter(([path]) => /^(?!runtime\/).*\.(js|css)$/.test(path));
  if (!(await Promise.all(code.map(replaceIfOld))).includes(true)) return site;
  self.location.reload?.(); // which a worker cannot
  throw new Error("This site has been updated; reload the page.");
}

/** @returns {Promise<boolean>} whether the HTTP cache held an earlier deployment's copy, which may be running now */
async function replaceIfOld([path, sha256]) {
  const matches = async (cache) => (await hash(await (await fetch(root + path, { cache })).arrayBuffer())) === sha256;
  try {
    return !(await matches("force-cache")) && (await matches("reload"));
  } catch {
    return false; // Whoever needs the file will say that it is missing.
  }
}

/** @param {Site} site */
export async function startPython({ runtime, files }) {
  // What pyweb/host/browser/scripts.py looks for.
  globalThis.pywebSite = { root, tokenizers: root + runtime.tokenizers, importModule: (url) => import(url) };

  const [pyodide, ...wheels] = await Promise.all([
    import(root + runtime.pyodide).then(({ loadPyodide }) => loadPyodide()),
    ...runtime.wheels.map((url) => download(root + url, { sha256: files[url] })),
  ]);
  // Unlike loadPackage, this links an extension module only when it is imported, and most of NumPy's never are.
  const extractDir = pyodide.pyimport("sysconfig").get_path("purelib");
  for (const wheel of wheels) pyodide.unpackArchive(wheel, "zip", { extractDir });
  return pyodide;
}
