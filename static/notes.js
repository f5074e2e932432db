// Small results that pyweb could work out again, such as its timing of the GPU. A browser may refuse to keep them.

const cacheName = "pyweb-notes";
// The cache wants an http(s) URL for a key, and never fetches it.
const address = (key) => `https://pyweb.invalid/${encodeURIComponent(key)}`;

export async function remember(key, text) {
  try {
    await (await caches.open(cacheName)).put(address(key), new Response(text));
  } catch {}
}

export async function recall(key) {
  try {
    return await (await caches.match(address(key), { cacheName })).text();
  } catch {
    return "";
  }
}
