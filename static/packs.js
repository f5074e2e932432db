// Opens a pack by its URL. The manifest, from the server or else the cache, decides which version is read.

import { download, failure, Refusal } from "./download.js";
import { fileUrl, MANIFEST, Pack, root, storedManifest } from "./pack-files.js";

/** The pack format's version and the manifest's size limit, which must match those in pyweb/weights/. */
const VERSION = 1;
const LARGEST_MANIFEST = 16 << 20;
/** For a stored pack: how long to wait for the server, and how long to skip it after it has failed to answer. */
const STORED_TIMEOUT_MS = 3000;
const BACKOFF_MS = 60_000;

/** @type {Map<string, Pack>} the latest version of each pack, by URL */
const packs = new Map();
/** @type {Map<string, number>} when each pack's server last failed to answer */
const unreachable = new Map();

/** Reads one file of a pack, for pyweb/host/browser/fetch.py. Only files that a manifest lists are stored. */
export async function readFile(folder, name, sha256, onBytes) {
  const url = folderUrl(folder);
  if (name === MANIFEST) return (await readManifest(url)).bytes;
  const pack = packs.get(url);
  const file = [...(pack?.files ?? []), ...(pack?.onDemand ?? [])].find((file) => file.name === name && file.sha256 === sha256);
  if (!file) return download(fileUrl(url, name), { sha256, onBytes, cache: "no-cache" });
  return pack.read(file, onBytes).catch((error) => Promise.reject(explainOffline(url, error)));
}

/** Ends this thread's downloads from a pack. The files that are whole stay stored, so a later load resumes. */
export function stopDownloads(folder) {
  packs.get(folderUrl(folder))?.stop();
}

/** `fetch` throws a TypeError when no server answers, but also when another origin does not allow the request. */
function explainOffline(folder, error) {
  const isOffline = error.cause instanceof TypeError && (folder.startsWith(root) || !navigator.onLine);
  if (!isOffline) return error;
  const text = `the model at ${folder} is not stored in this browser yet, so it needs a connection`;
  return new Error(`${text}; go online, then try again`, { cause: error.cause });
}

/** @returns {Promise<Pack>} */
export async function openPack(folder) {
  const { pack, problem } = await readManifest(folderUrl(folder));
  if (!pack) throw problem;
  return pack;
}

export function folderUrl(folder) {
  const url = new URL(folder, root);
  url.pathname = url.pathname.replace(/\/*$/, "/");
  url.hash = "";
  return url.href;
}

/** Prefers the server's manifest to the stored one, since only it can announce a new version of the pack. */
async function fetchManifest(folder) {
  const copy = await storedManifest(folder);
  if (!(copy && Date.now() - unreachable.get(folder) < BACKOFF_MS)) {
    try {
      const wanted = { cache: "no-cache", mostBytes: LARGEST_MANIFEST, silenceMs: copy && STORED_TIMEOUT_MS };
      return await download(fileUrl(folder, MANIFEST), wanted);
    } catch (error) {
      if (!copy || error.cause instanceof Refusal) throw explainOffline(folder, error);
      unreachable.set(folder, Date.now());
    }
  }
  return new Uint8Array(await copy.arrayBuffer());
}

async function readManifest(folder) {
  const bytes = await fetchManifest(folder);
  const text = new TextDecoder().decode(bytes);
  if (packs.get(folder)?.manifest !== text) {
    try {
      packs.set(folder, new Pack(folder, text, parseManifest(folder, text)));
    } catch (error) {
      packs.delete(folder);
      // The bytes are still returned, so that Python can give its own, more precise error.
      const cause = new Error("it is not a pack's manifest");
      return { bytes, problem: error instanceof TooNew ? error : failure(fileUrl(folder, MANIFEST), cause) };
    }
  }
  return { bytes, pack: packs.get(folder) };
}

/** A pack in a newer format. It is refused before its files can replace a stored version that still loads. */
class TooNew extends Error {}

function parseManifest(url, text) {
  const manifest = JSON.parse(text);
  const { format, version } = manifest;
  if (format !== "pyweb-pack") throw new TypeError("not a pack");
  if (version > VERSION) {
    throw new TooNew(`${url} has pack version ${version}, and this site reads up to ${VERSION}; upgrade its pyweb`);
  }
  return manifest;
}
