// Stores the site's own files, so that it opens offline. pack-files.js stores the packs.
//
// A version of the site is its site.json, which gives every other file's hash. A version is served only once all its
// files are stored, and a page keeps the version that it opened with. So nobody gets a mix of old and new files.
// The exception is the libraries in `runtime.onDemand`, whose paths have their hashes: each is stored once it is used.

const root = registration.scope;
const CACHE = `pyweb-site ${root}`;
const LISTING = "site.json";
const CURRENT = `${root}?current`;
const CLIENT = `${root}?client=`;
/** How long a stored page waits for the server before it opens offline. */
const TIMEOUT_MS = 3000;
const FILE_TIMEOUT_MS = 300_000;
/** How long a page's version is kept regardless, since a page that is still opening is not yet in `clients`. */
const OPENING_MS = 60_000;
/** Chromium fails requests once a thousand or two are under way. */
const FETCHES_AT_ONCE = 16;

/** The server answers, but no longer hosts this site. */
class Withdrawn extends Error {}
/** Something else answers in the site's place, such as a login page or a captive portal. That may pass. */
class Refused extends Error {}

self.oninstall = () => skipWaiting();

self.onmessage = (event) => event.waitUntil(keep(event));

/** Stores the latest version, and the on-demand file that a page says it has `used`, if any. */
async function keep({ data, ports }) {
  const problem = await update();
  ports[0]?.postMessage(problem);
  const version = await readVersion(CURRENT);
  if (version?.onDemand.includes(data.used)) await store(version, data.used);
}

self.onfetch = (event) => {
  const { url, method, cache } = event.request;
  if (method !== "GET" || cache === "no-store" || !url.startsWith(root) || url.startsWith(`${root}packs/`)) return;
  event.respondWith(answer(event));
};

/** The pages that opened before any version was stored, and their workers. The first one stored may be older. */
const networkOnly = new Set();

async function answer({ request, clientId, resultingClientId }) {
  const path = pathOf(request.url);
  const opening = request.mode === "navigate";
  let version = (!opening && (await readVersion(CLIENT + clientId))) || (await readVersion(CURRENT));
  if (opening ? !version : networkOnly.has(clientId)) {
    if (resultingClientId) networkOnly.add(resultingClientId);
    return fetch(request);
  }
  // Opening one of our pages checks for a new version. Other paths under our root may belong to another site.
  if (opening && version?.has(path)) {
    await update();
    version = await readVersion(CURRENT);
  }
  if (!version?.has(path)) {
    // Static hosts send `help` on to `help/`, where the page's relative links work.
    const isFolder = opening && version?.has(`${path}/index.html`);
    return isFolder ? Response.redirect(`${urlOf(path)}/${new URL(request.url).search}`) : fetch(request);
  }
  // A worker inherits its page's version. If the disk is too full to record that, both must still start.
  if (resultingClientId) await writeVersion(CLIENT + resultingClientId, version).catch(() => {});
  if (path === LISTING) return new Response(version.text, { headers: { "Content-Type": "application/json" } });
  return (await match(version.key(path))) ?? fetchChecked(path, version.files[path]);
}

function pathOf(url) {
  const path = new URL(url).pathname.replace(/\/$/, "/index.html").slice(new URL(root).pathname.length);
  try {
    return decodeURIComponent(path);
  } catch {
    return path;
  }
}

const urlOf = (path) => root + path.split("/").map(encodeURIComponent).join("/");
const match = (key) => caches.match(key, { cacheName: CACHE, ignoreVary: true }).catch(() => undefined);

class Version {
  constructor(text) {
    const { files, runtime } = JSON.parse(text);
    if (!files || !runtime) throw new TypeError("not a pyweb site");
    Object.assign(this, { text, files, onDemand: runtime.onDemand ?? [] });
  }

  has(path) {
    return path === LISTING || Object.hasOwn(this.files, path);
  }

  key(path) {
    return `${urlOf(path)}?sha256=${this.files[path]}`;
  }
}

async function readVersion(key) {
  try {
    return new Version(await (await match(key)).text());
  } catch {
    return null;
  }
}

async function writeVersion(key, version) {
  await (await caches.open(CACHE)).put(key, new Response(version.text, { headers: { "X-Written": Date.now() } }));
}

let updating;

/** @returns {Promise<string | null>} a warning for the visitor, or null once the latest version is stored */
function update() {
  updating ??= tryUpdate().finally(() => (updating = null));
  return updating;
}

async function tryUpdate() {
  const current = await readVersion(CURRENT);
  try {
    const latest = await fetchListing(current ? TIMEOUT_MS : FILE_TIMEOUT_MS);
    if (!latest) return current ? null : "This page will not work offline: its server did not answer.";
    if (latest.text !== current?.text) await install(latest);
    await prune(latest);
    return null;
  } catch (error) {
    const full = error.name === "QuotaExceededError";
    if (current && !full && !(error instanceof Withdrawn)) {
      const cause = error instanceof Refused ? error.message : `the newer one is not whole: ${error.message}`;
      return `This is the stored version of the page, since ${cause}.`;
    }
    // With the cache deleted, every request goes to the network.
    await caches.delete(CACHE).catch(() => {});
    if (error instanceof Withdrawn) await registration.unregister();
    return `This page will not work offline: ${full ? "the browser has no room for it" : error.message}.`;
  }
}

/** The server's version of the site, or null if the server is unreachable or failing. */
async function fetchListing(timeoutMs) {
  let response, text;
  try {
    // Servers that answer unknown paths with their own page give a 404 to a request that accepts only JSON.
    const headers = { Accept: "application/json" };
    response = await fetch(urlOf(LISTING), { headers, cache: "no-cache", signal: AbortSignal.timeout(timeoutMs) });
    text = await response.text();
  } catch {
    return null;
  }
  if (response.status >= 500 || response.status === 429) return null;
  try {
    return new Version(text);
  } catch {
    if ([404, 410].includes(response.status) && !response.redirected) throw new Withdrawn(`${response.url} is gone`);
    throw new Refused(`the server sent ${response.ok ? "something else" : response.status} for ${urlOf(LISTING)}`);
  }
}

async function install(version) {
  const waiting = Object.keys(version.files).values();
  const lane = async () => {
    for (const path of waiting) if (!version.onDemand.includes(path)) await store(version, path);
  };
  await Promise.all(Array.from({ length: FETCHES_AT_ONCE }, lane));
  await writeVersion(CURRENT, version);
}

async function store(version, path) {
  if (await match(version.key(path))) return;
  await (await caches.open(CACHE)).put(version.key(path), await fetchChecked(path, version.files[path]));
}

/** Deletes what neither the current version nor any open page needs. */
async function prune(current) {
  const cache = await caches.open(CACHE);
  const keys = (await cache.keys()).map(({ url }) => url);
  const needed = new Set([CURRENT]);
  const versions = [current];
  for (const key of keys.filter((key) => key.startsWith(CLIENT))) {
    const age = Date.now() - (await match(key))?.headers.get("X-Written");
    if (!(age < OPENING_MS || (await clients.get(key.slice(CLIENT.length))))) continue;
    needed.add(key);
    versions.push(await readVersion(key));
  }
  for (const version of versions) for (const path in version?.files) needed.add(version.key(path));
  await Promise.all(keys.filter((key) => !needed.has(key)).map((key) => cache.delete(key)));
}

async function fetchChecked(path, sha256) {
  // On a first visit the page has just fetched the same file, so the HTTP cache is tried first.
  for (const cache of ["force-cache", "reload"]) {
    const response = await fetch(urlOf(path), { cache, signal: AbortSignal.timeout(FILE_TIMEOUT_MS) });
    const bytes = await response.clone().arrayBuffer();
    const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
    if (Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("") !== sha256) continue;
    // The runtime is immutable, and is stored as it came: a browser caches compiled code only for an original response.
    if (path.startsWith("runtime/") && !response.redirected) return response;
    // Other files are copied with `no-cache`, or a tab would reuse an old version from its memory without asking us.
    // Copying also clears the `redirected` flag, with which a browser refuses to open a page.
    const headers = new Headers(response.headers);
    headers.set("Cache-Control", "no-cache");
    return new Response(bytes, { headers });
  }
  throw new Error(`${urlOf(path)} is not the file that ${LISTING} lists`);
}
