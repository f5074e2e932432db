// Downloads a pack's files into the browser's Cache Storage, several at once, and reads them back one at a time.

import { chunksOf, download, failure, hash } from "./download.js";
import { warn } from "./warnings.js";

export const MANIFEST = "manifest.json";
const DOWNLOADS_AT_ONCE = 4;
/** How many shards are prefetched into memory when the pack cannot be stored. */
const SHARDS_AHEAD = 2;

export const root = new URL(".", import.meta.url).href;
/** A pack's cache is named by this prefix and its URL, so that sites on one origin keep their packs apart. */
export const CACHE_PREFIX = `pyweb-pack ${root} `;

export function fileUrl(folder, name) {
  const url = new URL(folder);
  url.pathname += name.split("/").map(encodeURIComponent).join("/");
  return url.href;
}

/** The stored response, or undefined if there is none or the browser forbids storage. */
export async function stored(folder, key) {
  try {
    return await caches.match(key, { cacheName: CACHE_PREFIX + folder });
  } catch {
    return undefined;
  }
}

const total = (numbers) => numbers.reduce((sum, number) => sum + number, 0);

export const storedManifest = (folder) => stored(folder, fileUrl(folder, MANIFEST));

/** One version of a pack. Its files are stored under their hashes, so versions never mix. */
export class Pack {
  #shards;
  #prepared;
  #cannotStore = false;
  #filling;
  #storing = new Map();
  #ahead = new Map();
  #onProgress;
  #downloads = new AbortController();

  /** `manifest` is the text that is stored, and the last argument is that text parsed. */
  constructor(url, manifest, { name, files, shards, tensors = {} }) {
    Object.assign(this, { url, manifest, name });
    const describe = (name) => {
      const { size, sha256 } = files[name];
      return { name, size, sha256, url: fileUrl(url, name), key: fileUrl(url, `${sha256}/${name}`), arrived: 0 };
    };
    const isOnDemand = ({ slices = [] }) => slices.length > 0 && slices.every(({ tensor }) => tensors[tensor]?.on_demand);
    this.#shards = shards.filter((shard) => !isOnDemand(shard)).map(({ file }) => describe(file));
    /** Shards that only some requests need, such as a vision tower's. They are not in `files`, nor in `size`. */
    this.onDemand = shards.filter(isOnDemand).map(({ file }) => describe(file));
    const large = new Set(shards.map(({ file }) => file));
    const small = Object.keys(files).filter((name) => !large.has(name));
    this.files = [...small.map(describe), ...this.#shards];
    this.size = total(this.files.map(({ size }) => size));
  }

  async storedBytes() {
    return total(await Promise.all(this.files.map((file) => this.#storedSize(file))));
  }

  /** Starts reporting progress. The first report has the stored bytes, so that they do not inflate the speed. */
  async watch(onProgress) {
    for (const file of this.files) if (!this.#storing.has(file)) file.arrived = await this.#storedSize(file);
    this.#onProgress = onProgress;
    this.#report(this.files[0], this.files[0].arrived);
  }

  /** Resolves once every file is stored, or once it is clear that they cannot be. */
  fill() {
    const waiting = this.files.values();
    const { signal } = this.#downloads;
    const lane = async () => {
      for (const file of waiting) await this.#store(file, signal);
    };
    const lanes = () => Promise.all(Array.from({ length: DOWNLOADS_AT_ONCE }, lane));
    this.#filling ??= lanes().finally(() => (this.#filling = null));
    return this.#filling;
  }

  /** Aborts the downloads under way, and those that `fill` has yet to start. */
  stop() {
    this.#downloads.abort();
    this.#downloads = new AbortController();
    this.#ahead.clear();
    this.files.forEach((file) => (file.arrived = 0));
  }

  /** If the pack cannot be stored, prefetches the next shards into memory, from index `first`. */
  async #readAhead(first) {
    if (!this.#cannotStore) return;
    const { signal } = this.#downloads;
    for (const file of this.#shards.slice(first, first + SHARDS_AHEAD)) {
      if (this.#storing.has(file) || (await stored(this.url, file.key)) || this.#ahead.has(file)) continue;
      // A failure is ignored here, since `read` downloads the shard again and reports it.
      this.#ahead.set(file, this.#download(file, signal).catch(() => null));
    }
  }

  /** @returns {Promise<Uint8Array>} the file, from the cache or the network, checked against its hash */
  async read(file, onBytes) {
    const index = this.#shards.indexOf(file);
    // The bulk download waits for the first shard, since Python may still refuse the model's config.
    // Each file's own `read` reports its failure.
    if (index === 0) this.fill().catch(() => {});
    file.onBytes = onBytes;
    const { signal } = this.#downloads;
    try {
      await this.#store(file, signal);
      const early = this.#ahead.get(file);
      this.#ahead.delete(file);
      const bytes = (await early) ?? (await this.#fromCache(file));
      signal.throwIfAborted();
      const coming = bytes ?? this.#download(file, signal);
      const [whole] = await Promise.all([coming, index >= 0 && this.#readAhead(index + 1)]);
      if (!bytes) await this.#put(file.key, whole, file.size);
      this.#report(file, file.size);
      return whole;
    } finally {
      file.onBytes = null;
    }
  }

  async #storedSize({ key, size }) {
    return (await stored(this.url, key)) ? size : 0;
  }

  async #fromCache(file) {
    const copy = await stored(this.url, file.key);
    if (!copy) return null;
    const buffer = await copy.arrayBuffer().catch(() => null);
    if (buffer && (await hash(buffer)) === file.sha256) return new Uint8Array(buffer);
    await (await this.#cache()).delete(file.key);
    return null;
  }

  #download(file, signal) {
    return download(file.url, this.#wanted(file, signal));
  }

  #wanted(file, signal) {
    const onBytes = (bytes) => this.#report(file, bytes);
    // The HTTP cache would hold a second copy, which no button deletes.
    return { sha256: file.sha256, size: file.size, cache: "no-store", signal, onBytes };
  }

  /** A lock makes the page, its worker and other tabs wait for one download of a file, in place of repeating it. */
  #store(file, signal) {
    const store = async () => {
      await this.#prepare();
      const stream = () => this.#stream(file, signal);
      await (this.#cannotStore ? stream() : navigator.locks.request(file.key, { signal }, stream));
    };
    if (!this.#storing.has(file)) this.#storing.set(file, store().finally(() => this.#storing.delete(file)));
    return this.#storing.get(file);
  }

  /** Streams a file into the cache without holding it in memory. Its hash is checked when it is read. */
  async #stream(file, signal) {
    if (await stored(this.url, file.key)) return this.#report(file, file.size);
    if (this.#cannotStore) return;
    const chunks = chunksOf(file.url, this.#wanted(file, signal));
    let cause;
    const body = new ReadableStream({
      async pull(controller) {
        const { done, value } = await chunks.next().catch((error) => Promise.reject((cause = error)));
        if (done) controller.close();
        else controller.enqueue(value);
      },
    });
    await this.#put(file.key, body, file.size, () => cause);
    await chunks.return(); // A cache that failed may have stopped reading.
    if (cause) throw failure(file.url, cause);
  }

  async #put(key, body, size, networkFault) {
    if (this.#cannotStore) return;
    try {
      await (await this.#cache()).put(key, new Response(body, { headers: { "Content-Length": size } }));
    } catch (error) {
      if (networkFault?.()) return;
      this.#giveUpStoring(error.name === "QuotaExceededError" ? "it has no room" : error.message);
    }
  }

  /** Stores this version's manifest and deletes other versions' files. Runs again if the visitor deletes the pack. */
  #prepare() {
    const prepare = async () => {
      if (this.#cannotStore || (await (await storedManifest(this.url))?.text()) === this.manifest) return;
      const cache = await this.#cache();
      const current = new Set([...this.files, ...this.onDemand].map(({ key }) => key));
      for (const { url } of await cache.keys()) if (!current.has(url)) await cache.delete(url);
      const { quota, usage } = (await navigator.storage?.estimate?.()) ?? {};
      if (quota - usage < this.size - (await this.storedBytes())) throw new Error("it has no room");
      await this.#put(fileUrl(this.url, MANIFEST), this.manifest, 0);
    };
    this.#prepared ??= prepare()
      .catch((error) => this.#giveUpStoring(error.message))
      .finally(() => (this.#prepared = null));
    return this.#prepared;
  }

  /** The cache is opened for each use, since a browser does not free a deleted cache while a handle is held. */
  async #cache() {
    if (!self.caches) throw new Error("it offers this page no cache");
    return caches.open(CACHE_PREFIX + this.url);
  }

  #giveUpStoring(cause) {
    if (this.#cannotStore) return;
    this.#cannotStore = true;
    const size = `${Math.ceil(this.size / 1e6)} MB`;
    warn(`The browser cannot keep ${this.name} (${size}): ${cause}. It loads anyway, and downloads again next time.`);
  }

  #report(file, bytes) {
    file.arrived = Math.max(file.arrived, bytes);
    file.onBytes?.(bytes);
    this.#onProgress?.(total(this.files.map(({ arrived }) => arrived)), this.size);
  }
}
