// Manages what a page keeps in the browser's caches: packs, the site itself, and notes. Errors are one line, to be shown.

import { CACHE_PREFIX, fileUrl, root, stored, storedManifest } from "./pack-files.js";
import { folderUrl, openPack } from "./packs.js";
import { onWarning, warn } from "./warnings.js";

export { onWarning };

const NOTES = "pyweb-notes";

let persistence;

/**
 * @param {string} url a pack's folder; a relative one starts from the site's root
 * @returns {Promise<{size: number, cached: number}>} in bytes. Only the manifest is downloaded.
 */
export async function packStatus(url) {
  const pack = await openPack(url);
  return { size: pack.size, cached: await pack.storedBytes() };
}

/**
 * Stores the files that `pyweb.load` will read. Call it on the page's thread: a worker's downloads stall while Python
 * starts in it. Where the pack cannot be stored, this resolves early.
 * @param {string} url
 * @param {(done: number, total: number) => void} [onProgress] in bytes, stored ones included
 * @param {AbortSignal} [signal] ends the downloads
 */
export async function prefetchPack(url, onProgress, signal) {
  const pack = await openPack(url);
  await pack.watch(onProgress);
  signal?.throwIfAborted();
  signal?.addEventListener("abort", () => pack.stop());
  await pack.fill();
}

/**
 * @typedef {object} StoredPack
 * @property {string} name
 * @property {string} url
 * @property {number} bytes
 * @property {{size: number, embeds: boolean, origin: object | null, isWhole: boolean}} [conversion] for a model that
 *   was converted here: the record of pyweb/tab/store.py
 */

/** @returns {Promise<StoredPack[]>} this site's stored packs, even partial ones */
export async function listStored() {
  const packs = await Promise.all((await storedUrls()).map(describe));
  return packs.filter(({ bytes }) => bytes > 0);
}

/** @param {string} [url] one pack; without it, all of this site's */
export async function deleteStored(url) {
  for (const each of await storedUrls()) {
    if (url && each !== folderUrl(url)) continue;
    // Emptying the cache first frees its space at once, even if another tab has it open.
    const cache = await caches.open(CACHE_PREFIX + each);
    for (const key of await cache.keys()) await cache.delete(key);
    await caches.delete(CACHE_PREFIX + each);
  }
}

/**
 * Has service-worker.js store the site's own files. A failure is only a warning, since the page still works online.
 * @returns {Promise<boolean>} whether they are now all stored
 */
export async function workOffline() {
  try {
    if (!navigator.serviceWorker) throw new Error("the browser offers this page no service worker");
    // Registering needs the server, so an existing registration is reused. The browser updates its script by itself.
    const known = await navigator.serviceWorker.getRegistration(root);
    const isOurs = known?.scope === root && known.active;
    const registration = isOurs ? known : await navigator.serviceWorker.register(`${root}service-worker.js`);
    const { port1, port2 } = new MessageChannel();
    (registration.active ?? registration.waiting ?? registration.installing).postMessage("keep", [port2]);
    const { data: problem } = await new Promise((resolve) => (port1.onmessage = resolve));
    if (problem) warn(problem);
    return !problem;
  } catch (error) {
    warn(`This page will not work offline: ${error.message}.`);
    return false;
  }
}

/**
 * Asks the browser, once a visit, not to delete the site's data by itself. It may otherwise do so when its disk is low,
 * and Safari does after a week without a visit.
 * @returns {Promise<boolean>} whether it agreed
 */
export async function askToPersist() {
  return (persistence ??= navigator.storage.persist().catch(() => false));
}

// The cache wants an http(s) URL for a key, and never fetches it.
const noteUrl = (key) => `https://pyweb.invalid/${encodeURIComponent(key)}`;

/** Keeps a small result that pyweb could work out again, such as its timing of the GPU, if the browser lets it. */
export async function remember(key, text) {
  try {
    await (await caches.open(NOTES)).put(noteUrl(key), new Response(text));
  } catch {}
}

/** @returns {Promise<string>} what `remember` kept, or "" */
export async function recall(key) {
  try {
    return await (await caches.match(noteUrl(key), { cacheName: NOTES })).text();
  } catch {
    return "";
  }
}

export async function storedUrls() {
  // A browser that forbids storage throws at the mere mention of `caches`.
  const names = await (async () => caches.keys())().catch(() => []);
  return names.filter((name) => name.startsWith(CACHE_PREFIX)).map((name) => name.slice(CACHE_PREFIX.length));
}

async function describe(url) {
  const manifest = await (await storedManifest(url))?.json().catch(() => null);
  const files = await (await caches.open(CACHE_PREFIX + url)).matchAll();
  const bytes = files.reduce((sum, file) => sum + Number(file.headers.get("Content-Length")), 0);
  const record = await (await stored(url, fileUrl(url, "conversion.json")))?.json().catch(() => null);
  const conversion = record && { conversion: { ...record, isWhole: Boolean(manifest) } };
  return { name: manifest?.name ?? record?.name ?? url, url, bytes, ...conversion };
}
