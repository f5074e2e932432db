// Starts Pyodide with pyweb installed, from the files that site.json names.

import { download } from "./download.js";

/**
 * @typedef {object} Site what site.json holds; its URLs start from the site's root
 * @property {{name: string, url: string, size: number}[]} packs
 * @property {number | null} context
 * @property {{pyodide: string, tokenizers: string, wheels: string[]}} runtime
 */

const root = new URL(".", import.meta.url).href;

/** @returns {Promise<Site>} */
export async function readSite() {
  return JSON.parse(new TextDecoder().decode(await download(`${root}site.json`)));
}

/** @param {Site} site */
export async function startPython({ runtime }) {
  // What pyweb/host/browser/scripts.py looks for.
  globalThis.pywebSite = { root, tokenizers: root + runtime.tokenizers, importModule: (url) => import(url) };

  const [pyodide, ...wheels] = await Promise.all([
    import(root + runtime.pyodide).then(({ loadPyodide }) => loadPyodide()),
    ...runtime.wheels.map((url) => download(root + url)),
  ]);
  // Unlike loadPackage, this links an extension module only when it is imported, and most of NumPy's never are.
  const extractDir = pyodide.pyimport("sysconfig").get_path("purelib");
  for (const wheel of wheels) pyodide.unpackArchive(wheel, "zip", { extractDir });
  return pyodide;
}
