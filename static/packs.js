// Opens a pack by its address: its manifest, from the server or else the cache, says which version is read.

import { download, failure, Refusal } from "./download.js";
import { fileUrl, MANIFEST, Pack, root, storedManifest } from "./pack-files.js";

/** These two are pyweb/weights/'s own. */
const VERSION = 1;
const LARGEST_MANIFEST = 16 << 20;
/** How long a silent server holds up a pack that is stored, and how long it is then left alone. */
const STORED_PATIENCE_MS = 3000;
const LEFT_ALONE_MS = 60_000;

/** @type {Map<string, Pack>} the latest version of each, by URL */
const packs = new Map();
/** @type {Map<string, number>} when each one's server last failed to answer */
const unreachable = new Map();

/** What pyweb/host/browser/fetch.py calls. A file that no manifest has listed is not kept. */
export async function readFile(folder, name, sha256, onBytes) {
  const url = folderUrl(folder);
  if (name === MANIFEST) return (await readManifest(url)).bytes;
  const pack = packs.get(url);
  const file = pack?.files.find((file) => file.name === name && file.sha256 === sha256);
  return file ? pack.read(file, onBytes) : download(fileUrl(url, name), { sha256, onBytes, cache: "no-cache" });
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

/** The server's manifest comes first: it alone says which version of every other file is wanted. */
async function fetchManifest(folder) {
  const copy = await storedManifest(folder);
  if (!(copy && Date.now() - unreachable.get(folder) < LEFT_ALONE_MS)) {
    try {
      const wanted = { cache: "no-cache", mostBytes: LARGEST_MANIFEST, silenceMs: copy && STORED_PATIENCE_MS };
      return await download(fileUrl(folder, MANIFEST), wanted);
    } catch (error) {
      if (!copy || error.cause instanceof Refusal) throw error;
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
      // Python takes the bytes, and says for itself what is wrong with them.
      const cause = new Error("it is not a pack's manifest");
      return { bytes, problem: error instanceof TooNew ? error : failure(fileUrl(folder, MANIFEST), cause) };
    }
  }
  return { bytes, pack: packs.get(folder) };
}

/** Refused before its files can take the place of a stored version that still loads. */
class TooNew extends Error {}

function parseManifest(url, text) {
  const manifest = JSON.parse(text);
  const { format, version } = manifest;
  if (format !== "pyweb-pack") throw new TypeError("not a pack");
  if (version > VERSION) {
    throw new TooNew(`${url} has pack version ${version}, and this site reads up to ${VERSION}; upgrade its pyweb.`);
  }
  return manifest;
}
