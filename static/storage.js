// Lets a page check for WebGPU, and manage what it stores: packs, the site itself, and the visitor's data.
// Errors are one line, fit to be shown.

import { ASK_ABOVE_BYTES, bytes } from "./amounts.js";
import { CACHE_PREFIX, fileUrl, root, stored, storedManifest } from "./pack-files.js";
import { folderUrl, openPack } from "./packs.js";
import { onWarning, warn } from "./warnings.js";

export { onWarning };

const NOTES = "pyweb-notes";
/** A GPU often shares its memory with the system and the tab, so a model may take about this much of it. */
const MEMORY_SHARE = 0.5;
/** For a phone or a tablet whose browser does not tell its memory. */
const ASSUMED_MOBILE_GB = 3;

let persistence;

/** @returns {Promise<string | null>} why no model can run in this browser, or null if one can */
export async function supportProblem() {
  if (!isSecureContext) {
    return "Browsers offer WebGPU only over https or on localhost; open this page at such an address.";
  }
  if (!navigator.gpu) return "This browser has no WebGPU; use a recent Chrome, Edge, Firefox or Safari.";
  if (!(await navigator.gpu.requestAdapter())) {
    return "This browser found no GPU for WebGPU; turn on its hardware acceleration, or update the GPU's driver.";
  }
  return null;
}

/**
 * @param {string} url a pack's folder; a relative one starts from the site's root
 * @returns {Promise<{size: number, cached: number}>} in bytes. Only the manifest is downloaded.
 */
export async function packStatus(url) {
  const pack = await openPack(url);
  return { size: pack.size, cached: await pack.storedBytes() };
}

/**
 * @param {number} size a model's bytes, in memory and in storage
 * @param {number} [missing] those that are not stored yet
 * @returns {Promise<string>} why the model is unlikely to fit this device, or "" if it should
 */
export async function fitProblem(size, missing = size) {
  const memory = navigator.deviceMemory ?? (matchMedia("(pointer: coarse)").matches ? ASSUMED_MOBILE_GB : Infinity);
  if (size > memory * 2 ** 30 * MEMORY_SHARE) {
    return `It needs ${bytes(size)} of memory, which this device is unlikely to have to spare, so it may not start.`;
  }
  // Where the browser gives no estimate, `room` is NaN, and there is no warning.
  const { quota, usage } = await (async () => navigator.storage.estimate())().catch(() => ({}));
  const room = Math.max(quota - usage, 0);
  return missing > room ? `This browser has room for only ${bytes(room)} of it, so each visit would download it.` : "";
}

/**
 * @param {import("./python.js").Site} site a script's, which may load any of its models
 * @returns {Promise<number>} the bytes that are not stored yet, or 0 if the visitor need not be asked about so few
 */
export async function bytesToAskFor({ packs, remote = [] }) {
  const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
  if (sum([...packs, ...remote].map(({ size }) => size)) <= ASK_ABOVE_BYTES) return 0;
  // A pack whose manifest cannot be fetched cannot be downloaded either, and the function that loads it will say why.
  const missingFrom = ({ url }) => packStatus(url).then(({ size, cached }) => size - cached, () => 0);
  const unconverted = async ({ url, size }) => ((await storedManifest(url)) ? 0 : size);
  const missing = sum(await Promise.all([...packs.map(missingFrom), ...remote.map(unconverted)]));
  return missing > ASK_ABOVE_BYTES ? missing : 0;
}

/** @type {(site: import("./python.js").Site, missing: number) => Promise<string>} for a script's largest model */
export const scriptFitProblem = ({ packs, remote = [] }, missing) =>
  fitProblem(Math.max(...[...packs, ...remote].map(({ size, kept = size }) => kept)), missing);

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

/** @param {IDBRequest} request */
export const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

/** @typedef {Record<string, IDBObjectStore>} Stores */

/** An IndexedDB database, which is opened when it is first used. */
export class Database {
  #name;
  #createStores;
  /** @type {IDBDatabase | undefined} */
  #connection;
  /** @type {Set<IDBTransaction>} */
  #unfinished = new Set();

  /**
   * @param {string} name
   * @param {(empty: IDBDatabase) => void} createStores
   */
  constructor(name, createStores) {
    [this.#name, this.#createStores] = [name, createStores];
  }

  /**
   * Runs `work` in one transaction, which no other tab's can interleave with, and waits until it is on the disk.
   * If anything fails, nothing is changed. `work` gets the stores by name, and may await only `resultOf`.
   * @type {<T>(mode: IDBTransactionMode, work: (stores: Stores) => T | Promise<T>) => Promise<T>}
   */
  async transact(mode, work) {
    this.#connection ??= await this.#connect();
    const names = [...this.#connection.objectStoreNames];
    const transaction = this.#connection.transaction(names, mode, { durability: "strict" });
    const ended = new Promise((resolve) => (transaction.oncomplete = transaction.onabort = resolve));
    this.#unfinished.add(transaction);
    ended.then(() => this.#unfinished.delete(transaction));
    let result;
    try {
      result = await work(Object.fromEntries(names.map((name) => [name, transaction.objectStore(name)])));
    } catch (error) {
      if (!transaction.error) transaction.abort();
      throw transaction.error ?? error;
    }
    if ((await ended).type === "abort") throw transaction.error ?? new Error("the browser gave up writing");
    return result;
  }

  /** Aborts this thread's transactions, except those that are being committed. */
  abortUnfinished() {
    for (const transaction of this.#unfinished) {
      try {
        transaction.abort();
      } catch {
        // It is too late for that, which does no harm.
      }
    }
  }

  async #connect() {
    const request = indexedDB.open(this.#name, 1);
    request.onupgradeneeded = () => this.#createStores(request.result);
    const connection = await resultOf(request);
    connection.onclose = connection.onversionchange = () => {
      connection.close();
      this.#connection = undefined;
    };
    return connection;
  }
}
