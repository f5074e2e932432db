// Downloads files, resumes interrupted transfers, and checks sizes and hashes.

const REPORT_EVERY_BYTES = 1 << 20;
/** The pause before each retry. Receiving any byte resets the count of retries. */
const RETRY_AFTER_MS = [250, 1000, 3000];
export const SILENCE_MS = 30_000;
/** A server that asks for a longer pause than this is not waited for. */
const LONGEST_PAUSE_MS = 30_000;

/** A permanent failure, which is not retried. */
export class Refusal extends Error {}

/**
 * @typedef {object} Wanted
 * @property {string} [sha256] the expected hash, in hexadecimal
 * @property {number} [size] the expected bytes
 * @property {number} [mostBytes] the size limit for a file of unknown size
 * @property {number} [offset] where the `size` bytes begin, if only a range is wanted
 * @property {boolean} [isPinned] whether the URL or `check` rules out that the file changes between two requests
 * @property {(response: Response) => void} [check] throws if an answer will not do
 * @property {Record<string, string>} [headers]
 * @property {RequestCache} [cache]
 * @property {number} [silenceMs] how long the server may send nothing
 * @property {AbortSignal} [signal] ends the download, which then rejects with the signal's reason
 * @property {(bytes: number) => void} [onBytes] called with the number of bytes received so far
 */

/**
 * @param {string} url
 * @param {Wanted} [wanted]
 * @returns {Promise<Uint8Array>} the file; rejects with a one-line error that names the URL
 */
export async function download(url, wanted = {}) {
  let cause = new Error("its bytes do not match their SHA-256 hash");
  // The second try bypasses the HTTP cache, which may hold a damaged copy.
  for (const cache of [wanted.cache, "reload"]) {
    try {
      const bytes = await join(chunksOf(url, { ...wanted, cache }), wanted.size);
      if (!wanted.sha256 || (await hash(bytes)) === wanted.sha256) return bytes;
    } catch (error) {
      cause = error;
      // `chunksOf` has already retried a file that has a hash.
      if (error instanceof Refusal || wanted.sha256) break;
    }
  }
  throw failure(url, cause);
}

/** The error for a failed download. Python raises its message as a `pyweb.LoadError`. */
export function failure(url, cause) {
  if (cause.name === "AbortError") return cause;
  const reason = cause.message.replace(/\.$/, "");
  return new Error(`cannot load ${url}: ${reason}; check the address and the server, then try again`, { cause });
}

/**
 * Yields a file's bytes as they arrive, without checking `sha256`. Only a file that has a hash or is pinned is
 * resumed, since nothing else would reveal that it changed between two requests.
 * @param {string} url
 * @param {Wanted} wanted
 * @returns {AsyncGenerator<Uint8Array>}
 */
export async function* chunksOf(url, wanted) {
  const { sha256, size, offset, isPinned, mostBytes, onBytes } = wanted;
  let arrived = 0;
  let reported = 0;
  for (let failures = 0; ; failures++) {
    try {
      for await (const chunk of chunksFrom(arrived, url, wanted)) {
        if (!arrived && !offset && isWebPage(chunk)) throw new Refusal("the server sent a web page in its place");
        arrived += chunk.length;
        if (arrived > size) throw new Refusal(`it has more than the ${size} bytes that its manifest lists`);
        if (arrived > mostBytes) throw new Refusal(`it is over ${mostBytes >> 20} MiB`);
        if (arrived - reported >= REPORT_EVERY_BYTES) onBytes?.((reported = arrived));
        failures = 0;
        yield chunk;
      }
      if (arrived < size) throw new Error(`it ended after ${arrived} of ${size} bytes`);
      onBytes?.(arrived);
      return;
    } catch (error) {
      wanted.signal?.throwIfAborted();
      const canResume = sha256 || isPinned || (error.status === 429 && !arrived);
      const pause = Math.max(RETRY_AFTER_MS[failures] ?? Infinity, error.pauseMs ?? 0);
      if (error instanceof Refusal || !canResume || pause > LONGEST_PAUSE_MS) throw error;
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
  }
}

/** The error for an answer with a bad status. `kind` is the Hub's own code for it. */
export function statusError({ status, headers }) {
  const isTransient = status >= 500 || status === 408 || status === 429;
  // The Hub lets a page read only `RateLimit`, whose `t` is the seconds until its count of requests starts again.
  const untilReset = status === 429 && headers.get("RateLimit")?.match(/;\s*t=(\d+)/)?.[1];
  const pauseMs = (headers.get("Retry-After") ?? untilReset) * 1000 || 0;
  const details = { status, kind: headers.get("X-Error-Code") ?? "", pauseMs };
  return Object.assign(new (isTransient ? Error : Refusal)(`the server answered ${status}`), details);
}

/** Yields the wanted bytes after the first `skipped`, in a single request. */
async function* chunksFrom(skipped, url, wanted) {
  const { offset, size, cache, check, signal: stopping, silenceMs = SILENCE_MS } = wanted;
  const request = new AbortController();
  const unlessSilent = (promise) => {
    const timer = setTimeout(() => request.abort(new Error("the server stopped answering")), silenceMs);
    return promise.finally(() => clearTimeout(timer));
  };
  const [start, last] = [(offset ?? 0) + skipped, offset === undefined ? "" : offset + size - 1];
  const headers = { ...wanted.headers, ...((start || last !== "") && { Range: `bytes=${start}-${last}` }) };
  const signal = stopping ? AbortSignal.any([request.signal, stopping]) : request.signal;
  let ended = false;
  try {
    const response = await unlessSilent(fetch(url, { cache, headers, signal }));
    if (!response.ok) throw statusError(response);
    check?.(response);
    // A host without range support sends the whole file, so the bytes that we already have are skipped.
    let surplus = response.status === 206 ? 0 : start;
    const reader = response.body.getReader();
    for (let read; !(read = await unlessSilent(reader.read())).done; ) {
      if (read.value.length > surplus) yield read.value.subarray(surplus);
      surplus = Math.max(0, surplus - read.value.length);
    }
    ended = true;
  } finally {
    if (!ended) request.abort();
  }
}

/** Concatenates the chunks. `size` cannot come from Content-Length, since the server may compress. */
export async function join(chunks, size) {
  if (size === undefined) {
    const all = [];
    for await (const chunk of chunks) all.push(chunk);
    return join(all, all.reduce((sum, chunk) => sum + chunk.length, 0));
  }
  const bytes = new Uint8Array(size);
  let offset = 0;
  for await (const chunk of chunks) {
    bytes.set(chunk, offset);
    offset += chunk.length;
  }
  return bytes;
}

/** Static hosts and captive portals answer any path with a page, and with status 200. */
function isWebPage(bytes) {
  return /^\s*<(!doctype html|html|head|body|!--)/i.test(new TextDecoder().decode(bytes.subarray(0, 256)));
}

/** @returns {Promise<string>} the SHA-256, in hexadecimal */
export async function hash(bytes) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
