// Fetches whole files into byte arrays, and refuses those that are not what was asked for.

const REPORT_EVERY_BYTES = 1 << 20;

/** A fault that asking again would not mend. */
class Refusal extends Error {}

/**
 * @param {string} url
 * @param {string} [sha256] the expected hash, in hexadecimal
 * @param {(bytes: number) => void} [onBytes] told how many bytes have arrived so far
 * @returns {Promise<Uint8Array>} or an error of one line that names the URL
 */
export async function download(url, sha256, onBytes) {
  let cause;
  // The second try goes past the browser's cache, which may hold the damaged copy.
  for (const cache of ["default", "reload"]) {
    try {
      return await attempt(url, cache, sha256, onBytes);
    } catch (error) {
      cause = error;
      if (error instanceof Refusal) break;
    }
  }
  throw new Error(`Cannot load ${url}: ${cause.message}; check the address and the server, then try again.`);
}

async function attempt(url, cache, sha256, onBytes) {
  const response = await fetch(url, { cache });
  if (!response.ok) throw new Refusal(`the server answered ${response.status}`);
  const bytes = await readBody(response, onBytes);
  if (isWebPage(bytes)) throw new Refusal("the server sent a web page in its place");
  if (sha256 && (await hash(bytes)) !== sha256) throw new Error("its bytes do not match their SHA-256 hash");
  return bytes;
}

async function readBody(response, onBytes) {
  // Content-Length is no guide, since a server may compress.
  const chunks = [];
  let size = 0;
  let reported = 0;
  const reader = response.body.getReader();
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    chunks.push(read.value);
    size += read.value.length;
    if (size - reported >= REPORT_EVERY_BYTES) {
      reported = size;
      onBytes?.(size);
    }
  }
  onBytes?.(size);

  const bytes = new Uint8Array(size);
  let offset = 0;
  for (const chunk of chunks) {
    bytes.set(chunk, offset);
    offset += chunk.length;
  }
  return bytes;
}

/** Static hosts and captive portals answer any path with a page, and with status 200. */
function isWebPage(bytes) {
  return /^\s*<(!doctype html|html|head|body|!--)/i.test(new TextDecoder().decode(bytes.subarray(0, 256)));
}

async function hash(bytes) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
