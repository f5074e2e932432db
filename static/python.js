// Starts Pyodide with pyweb installed, from the files that site.json names.

import { download, hash } from "./download.js";

/**
 * @typedef {object} Site what site.json holds; its URLs start from the site's root
 * @property {{name: string, url: string, size: number}[]} packs
 * @property {number | null} context
 * @property {"dense" | "dash"} attention
 * @property {Record<string, string>} files the SHA-256 of each file outside the packs, by its path
 * @property {Runtime} runtime
 */

/**
 * @typedef {object} Runtime
 * @property {string} pyodide
 * @property {string} tokenizers
 * @property {string[]} core Pyodide's large files
 * @property {string[]} wheels
 * @property {Record<string, number>} sizes the bytes of each of those two lists' files
 */

const root = new URL(".", import.meta.url).href;
const isUnderServiceWorker = () => navigator.serviceWorker?.controller?.scriptURL === `${root}service-worker.js`;

/** @returns {Promise<Site>} */
export async function readSite() {
  const site = JSON.parse(new TextDecoder().decode(await download(`${root}site.json`, { cache: "no-cache" })));
  // Under the service worker, every file is of this version already.
  if (isUnderServiceWorker()) return site;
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

/**
 * @param {Site} site
 * @param {(stage: "runtime" | "python", done: number, total: number) => void} [onProgress] the first counts bytes. The
 *   second is left for the caller to finish.
 */
export async function startPython({ runtime, files }, onProgress = () => {}) {
  // What pyweb/host/browser/scripts.py looks for.
  globalThis.pywebSite = { root, tokenizers: root + runtime.tokenizers, importModule: (url) => import(url) };

  const arrived = {};
  const sum = (sizes) => Object.values(sizes).reduce((total, size) => total + size, 0);
  const report = (path, bytes) => {
    arrived[path] = bytes;
    onProgress("runtime", sum(arrived), sum(runtime.sizes));
  };
  const fetchFile = (path) =>
    download(root + path, { sha256: files[path], size: runtime.sizes[path], onBytes: (bytes) => report(path, bytes) });
  onProgress("runtime", 0, sum(runtime.sizes));
  const core = new Map(runtime.core.map((path) => [root + path, fetchFile(path)]));
  const wheels = runtime.wheels.map(fetchFile);
  const [pyodide] = await Promise.all([
    loadPyodideFrom(root + runtime.pyodide, core),
    Promise.all([...core.values(), ...wheels]).then(() => onProgress("python", 0, 1)),
  ]);
  // Unlike loadPackage, this links an extension module only when it is imported, and most of NumPy's never are.
  const extractDir = pyodide.pyimport("sysconfig").get_path("purelib");
  for (const wheel of wheels) pyodide.unpackArchive(await wheel, "zip", { extractDir });
  return pyodide;
}

/**
 * Pyodide's own downloads tell no progress, and it waits for ever on one that fails. It has no option that takes bytes.
 * @param {string} url its module's
 * @param {Map<string, Promise<Uint8Array>>} downloads by URL
 */
async function loadPyodideFrom(url, downloads) {
  const { loadPyodide } = await import(url);
  const { fetch } = globalThis;
  globalThis.fetch = async (wanted, options) => {
    // Pyodide asks by URL object, and download.js by text, so that a download never waits for itself.
    const bytes = wanted instanceof URL && (await downloads.get(wanted.href));
    // A browser keeps compiled code only for an original response, which a stored site has at hand.
    if (!bytes || isUnderServiceWorker()) return fetch(wanted, options);
    const type = wanted.href.endsWith(".wasm") ? "application/wasm" : "application/zip";
    return new Response(bytes, { headers: { "Content-Type": type } });
  };
  try {
    return await loadPyodide();
  } finally {
    globalThis.fetch = fetch;
  }
}

/** @param {any} error from starting Python, whose own errors have a whole traceback as their message */
export function startFailure(error) {
  const cause = String(error.message ?? error).trim().split("\n").at(-1);
  return { type: "error", name: error.name, text: `Python did not start: ${cause}` };
}
