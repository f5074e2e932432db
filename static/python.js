// Starts Pyodide with pyweb installed, from the files that site.json names.

import { download, hash } from "./download.js";

/**
 * @typedef {object} Site the contents of site.json; its URLs are relative to the site's root
 * @property {{name: string, url: string, size: number, transcribes?: boolean}[]} packs
 * @property {import("./chat/models.js").Choice[]} remote the models that the site names on the Hub
 * @property {string} [hub] a mirror to use in the Hub's place
 * @property {boolean} add_models whether visitors may add their own
 * @property {number | null} context
 * @property {"dense" | "dash"} attention
 * @property {"f16" | "q8"} kv_cache
 * @property {boolean} exact
 * @property {Record<string, string>} files the SHA-256 of each file outside the packs, by its path
 * @property {Runtime} runtime
 * @property {{packages: Record<string, number>}} [application] a script, with the size of each package's file
 */

/**
 * @typedef {object} Runtime
 * @property {string} pyodide
 * @property {string} tokenizers
 * @property {string[]} core Pyodide's large files
 * @property {string[]} wheels
 * @property {Record<string, number>} sizes the size in bytes of each file in `core` and `wheels`
 */

const root = new URL(".", import.meta.url).href;
const isUnderServiceWorker = () => navigator.serviceWorker?.controller?.scriptURL === `${root}service-worker.js`;

/**
 * The files of a script's packages, by path. `startPython` downloads them with the runtime, so that one progress bar
 * counts both, and app/packages.js takes them from here.
 * @type {Map<string, Promise<Uint8Array>>}
 */
export const packageDownloads = new Map();

/** @returns {Promise<Site>} */
export async function readSite() {
  const site = JSON.parse(new TextDecoder().decode(await download(`${root}site.json`, { cache: "no-cache" })));
  // The service worker serves every file from one version of the site. The HTTP cache alone may mix versions.
  if (isUnderServiceWorker()) return site;
  const code = Object.entries(site.files).filter(([path]) => /^(?!runtime\/).*\.(js|css)$/.test(path));
  if (!(await Promise.all(code.map(replaceIfOld))).includes(true)) return site;
  self.location.reload?.(); // A worker has no `reload`.
  throw new Error("This site has been updated; reload the page.");
}

/** @returns {Promise<boolean>} whether the HTTP cache held an earlier deployment's copy, which may be running now */
async function replaceIfOld([path, sha256]) {
  const matches = async (cache) => (await hash(await (await fetch(root + path, { cache })).arrayBuffer())) === sha256;
  try {
    return !(await matches("force-cache")) && (await matches("reload"));
  } catch {
    return false; // The code that needs the file reports that it is missing.
  }
}

/**
 * @param {Site} site
 * @param {(stage: "runtime" | "python", done: number, total: number) => void} [onProgress] "runtime" counts bytes.
 *   The caller reports the end of "python".
 */
export async function startPython({ runtime, files, application, hub }, onProgress = () => {}) {
  // pyweb/host/browser/scripts.py finds the site's files through this global.
  globalThis.pywebSite = { root, tokenizers: root + runtime.tokenizers, importModule: (url) => import(url) };

  const sizes = { ...runtime.sizes, ...application?.packages };
  const arrived = {};
  const sum = (bytes) => Object.values(bytes).reduce((total, size) => total + size, 0);
  const report = (path, bytes) => {
    arrived[path] = bytes;
    onProgress("runtime", sum(arrived), sum(sizes));
  };
  const fetchFile = (path) =>
    download(root + path, { sha256: files[path], size: sizes[path], onBytes: (bytes) => report(path, bytes) });
  onProgress("runtime", 0, sum(sizes));
  const core = new Map(runtime.core.map((path) => [root + path, fetchFile(path)]));
  const wheels = runtime.wheels.map(fetchFile);
  for (const path in application?.packages) packageDownloads.set(path, fetchFile(path));
  const [pyodide] = await Promise.all([
    loadPyodideFrom(root + runtime.pyodide, core, hub ? { HF_ENDPOINT: hub } : {}),
    Promise.all([...core.values(), ...wheels, ...packageDownloads.values()]).then(() => onProgress("python", 0, 1)),
  ]);
  // Unlike loadPackage, this links an extension module only when it is imported, and most of NumPy's never are.
  const extractDir = pyodide.pyimport("sysconfig").get_path("purelib");
  for (const wheel of wheels) pyodide.unpackArchive(await wheel, "zip", { extractDir });
  return pyodide;
}

/**
 * Loads Pyodide from our own downloads, since its own report no progress and hang when they fail. Pyodide has no
 * option that takes bytes, so `fetch` is replaced while it loads.
 * @param {string} url the URL of pyodide.mjs
 * @param {Map<string, Promise<Uint8Array>>} downloads by URL
 * @param {Record<string, string>} env
 */
async function loadPyodideFrom(url, downloads, env) {
  const { loadPyodide } = await import(url);
  const { fetch } = globalThis;
  globalThis.fetch = async (wanted, options) => {
    // Pyodide passes a URL object and download.js a string, so a download never waits for itself here.
    const bytes = wanted instanceof URL && (await downloads.get(wanted.href));
    // A browser caches compiled wasm only for an original response, which the service worker has stored.
    if (!bytes || isUnderServiceWorker()) return fetch(wanted, options);
    const type = wanted.href.endsWith(".wasm") ? "application/wasm" : "application/zip";
    return new Response(bytes, { headers: { "Content-Type": type } });
  };
  try {
    return await loadPyodide({ env });
  } finally {
    globalThis.fetch = fetch;
  }
}

/** The message that a worker posts when Python fails to start. It keeps only the last line of a traceback. */
export function startFailure(error) {
  const cause = String(error.message ?? error).trim().split("\n").at(-1);
  return { type: "error", name: error.name, text: `Python did not start: ${cause}` };
}
