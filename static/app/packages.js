// Installs the packages that a script needs, which pyweb/server/packages chose.

import { packageDownloads } from "../python.js";

/** Where Pyodide's dynamic linker looks for the libraries that an extension module names. */
const LIBRARIES = "/usr/lib";

// What installing a wheel takes besides unpacking it: the files in its .data folder, and its .pth files.
const FINISH = `
import pathlib, shutil, site, sys

for scheme, target in ("purelib", packages), ("platlib", packages), ("data", sys.prefix):
    for folder in pathlib.Path(packages).glob(f"*.data/{scheme}"):
        shutil.copytree(folder, target, dirs_exist_ok=True)
site.addsitedir(packages)
`;

/**
 * @param {import("../python.js").Site} site
 * @param {Promise<object>} starting the result of `startPython`
 * @returns {Promise<object>} Pyodide, with the packages installed
 */
export async function installPackages({ application }, starting) {
  const pyodide = await starting;
  const paths = Object.keys(application.packages);
  if (!paths.length) return pyodide;
  const packages = pyodide.pyimport("sysconfig").get_path("purelib");
  for (const path of paths) {
    const extractDir = path.endsWith(".whl") ? packages : LIBRARIES;
    pyodide.unpackArchive(await packageDownloads.get(path), "zip", { extractDir });
    packageDownloads.delete(path);
  }
  pyodide.runPython(FINISH, { globals: pyodide.toPy({ packages }) });
  return pyodide;
}
