// Moves bytes for pyweb/host/browser/model_files.py: ranges of a model's files in, and the converted pack to storage.

import { chunksOf, join as joinChunks, Refusal, SILENCE_MS, statusError } from "./download.js";
import { CACHE_PREFIX, fileUrl, stored } from "./pack-files.js";

const MOST_PICKED_FILES = 10_000;
/** A model's files are at most one folder down, as in `1_Pooling/config.json`. */
const DEEPEST_FOLDER = 1;

const refusal = (kind) => Object.assign(new Refusal(kind), { kind });

/** What tells one version of a file from another. Another origin's ETag can be read only if it is exposed. */
const versionOf = ({ headers }) => headers.get("ETag")?.replace(/^W\//, "") ?? headers.get("Last-Modified") ?? "";

/** `fetch` throws a TypeError when no server answers, but also when another origin does not allow the request. */
const labelled = (error) => (error instanceof TypeError ? Object.assign(error, { kind: "Unreachable" }) : error);

/** @returns {Promise<{size: number, version: string} | undefined>} undefined if there is no such file */
export async function describe(url, { signal }) {
  // A browser asks for a range uncompressed, so the length is the file's own.
  const request = { method: "HEAD", headers: { Range: "bytes=0-" }, cache: "no-store" };
  request.signal = AbortSignal.any([signal, AbortSignal.timeout(SILENCE_MS)]);
  const response = await fetch(url, request).catch((error) => Promise.reject(labelled(error)));
  // For a missing file, object stores answer 403 and single-page sites their page.
  const isPage = response.ok && response.headers.get("Content-Type")?.startsWith("text/html");
  if (isPage || [403, 404, 410].includes(response.status)) return undefined;
  if (response.status === 416) return { size: 0, version: "empty" };
  if (!response.ok) throw statusError(response);
  if (!response.headers.has("Content-Length")) throw new Refusal("the server does not say how large it is");
  return { size: Number(response.headers.get("Content-Length")), version: versionOf(response) };
}

/**
 * Reads a file or a range of it. A transfer that is cut goes on from where it was.
 * @param {string | Blob} source
 * @param {(bytes: number) => void} [onBytes] called with the size of each part that arrives
 * @returns {Promise<Uint8Array>}
 */
export async function read(source, onBytes, { start = 0, stop, size, mostBytes, version, token, signal }) {
  if (source instanceof Blob) return new Uint8Array(await source.slice(start, stop).arrayBuffer());
  const isPart = start > 0 || stop < size;
  let reported = 0;
  const wanted = {
    // A server may give a compressed answer another ETag, and it never compresses a range.
    offset: stop || (version && size) ? start : undefined,
    size: stop ? stop - start : size,
    mostBytes,
    signal,
    cache: "no-store",
    // The browser drops this header when a redirect leads to another origin.
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    isPinned: size !== undefined,
    check(response) {
      if (isPart && response.status !== 206) throw refusal("NoRanges");
      if (version && versionOf(response) !== version) throw refusal("Changed");
    },
    onBytes(bytes) {
      onBytes?.(bytes - reported);
      reported = bytes;
    },
  };
  return joinChunks(chunksOf(source, wanted), wanted.size).catch((error) => Promise.reject(labelled(error)));
}

/** @param {Uint8Array[]} parts */
export function join(parts) {
  const whole = new Uint8Array(parts.reduce((sum, part) => sum + part.length, 0));
  parts.reduce((offset, part) => (whole.set(part, offset), offset + part.length), 0);
  return whole;
}

/**
 * @param {(File | FileSystemHandle | Iterable<File | FileSystemHandle>)[]} choice
 * @returns {Promise<{folder: string, files: [string, File][]}>} the files by path, without the folder that has them all
 */
export async function pickedFiles(choice) {
  const files = [];
  const add = async (item, path, depth) => {
    if (item?.kind === "directory") {
      if (depth > DEEPEST_FOLDER || item.name.startsWith(".")) return;
      for await (const inner of item.values()) await add(inner, `${path}${item.name}/`, depth + 1);
    } else if (item?.kind === "file" || item instanceof File) {
      const file = item instanceof File ? item : await item.getFile();
      if (files.push([file.webkitRelativePath || path + file.name, file]) > MOST_PICKED_FILES) {
        throw new RangeError(`over ${MOST_PICKED_FILES} files were picked; pick only the model's own folder`);
      }
    } else throw new TypeError(`a model is named by a Hub id, a URL, or files that were picked, not by ${item}`);
  };
  const isList = (item) => Array.isArray(item) || (self.FileList && item instanceof FileList);
  for (const item of choice.flatMap((item) => (isList(item) ? [...item] : item))) await add(item, "", 0);
  if (!files.length) throw new RangeError("no file was picked; pick a GGUF file, or a checkpoint's files");
  const [folder] = files[0][0].split("/");
  if (!files.every(([path]) => path.startsWith(`${folder}/`))) return { folder: "", files };
  return { folder, files: files.map(([path, file]) => [path.slice(folder.length + 1), file]) };
}

export const isStored = async (folder, name) => Boolean(await stored(folder, fileUrl(folder, name)));

/** @returns {Promise<Uint8Array | undefined>} */
export async function readStored(folder, name) {
  const buffer = await (await stored(folder, fileUrl(folder, name)))?.arrayBuffer().catch(() => undefined);
  return buffer && new Uint8Array(buffer);
}

/** @returns {Promise<string | undefined>} why the file could not be stored, if so */
export async function store(folder, name, bytes) {
  try {
    if (!self.caches) return "it offers this page no cache";
    const response = new Response(bytes, { headers: { "Content-Length": bytes.length } });
    await (await caches.open(CACHE_PREFIX + folder)).put(fileUrl(folder, name), response);
  } catch (error) {
    return error.name === "QuotaExceededError" ? "it has no room" : error.message;
  }
}

export async function deleteFile(folder, name) {
  if (await isStored(folder, name)) await (await caches.open(CACHE_PREFIX + folder)).delete(fileUrl(folder, name));
}
