// Installs the packages that a script needs, from the files that site.json names.

import { download } from "../download.js";

/**
 * @param {import("../python.js").Site} site
 * @param {Promise<object>} starting the result of `startPython`; the packages download meanwhile
 * @returns {Promise<object>} Pyodide, with the packages installed
 */
export async function installPackages({ application, files }, starting) {
  const fetchFile = (path) => download(new URL(`../${path}`, import.meta.url).href, { sha256: files[path] });
  const [pyodide, ...wheels] = await Promise.all([starting, ...application.wheels.map(fetchFile)]);
  const extractDir = pyodide.pyimport("sysconfig").get_path("purelib");
  for (const wheel of wheels) pyodide.unpackArchive(wheel, "zip", { extractDir });
  return pyodide;
}
