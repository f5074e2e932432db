// The IndexedDB database of conversations. Attachments have a store of their own, so that saving an answer as it
// grows does not write them again.

/**
 * @typedef {object} Record
 * @property {string} id
 * @property {string} site the address of the site that lists it, or EVERY_SITE
 * @property {string} revision changes with every write, so that a tab can tell when another has written
 * @property {string} text one conversation, as format.js encodes it
 * @property {string} [lock] the Web Lock that a tab holds while it writes the last answer
 * @property {string} [migratedFrom] its id in localStorage, for as long as `text` is what was stored there
 *
 * @typedef {{records: IDBObjectStore, files: IDBObjectStore}} Stores
 */

/** localStorage did not tell an origin's sites apart, so what came from there is listed by all of them. */
export const EVERY_SITE = "";

/** @type {IDBDatabase | undefined} */
let connection;
/** @type {Set<IDBTransaction>} */
const unfinished = new Set();

// `crypto.randomUUID` is missing on plain http.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** The keys of one conversation's attachments. An array sorts after every string. */
export const filesOf = (id) => IDBKeyRange.bound([id], [id, []]);

/** @param {IDBRequest} request */
export const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function connect() {
  const request = indexedDB.open("pyweb-conversations", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("records", { keyPath: "id" }).createIndex("site", "site");
    request.result.createObjectStore("files", { keyPath: ["id", "key"] });
  };
  const database = await resultOf(request);
  database.onclose = database.onversionchange = () => {
    database.close();
    connection = undefined;
  };
  return database;
}

/**
 * Runs `work` in one transaction, which no other tab's can interleave with, and waits until it is on the disk.
 * If anything fails, nothing is changed. `work` may await only `resultOf`.
 * @type {<T>(mode: IDBTransactionMode, work: (stores: Stores) => T | Promise<T>) => Promise<T>}
 */
export async function transact(mode, work) {
  connection ??= await connect();
  const transaction = connection.transaction(["records", "files"], mode, { durability: "strict" });
  const ended = new Promise((resolve) => (transaction.oncomplete = transaction.onabort = resolve));
  unfinished.add(transaction);
  ended.then(() => unfinished.delete(transaction));
  const stores = { records: transaction.objectStore("records"), files: transaction.objectStore("files") };
  let result;
  try {
    result = await work(stores);
  } catch (error) {
    if (!transaction.error) transaction.abort();
    throw transaction.error ?? error;
  }
  if ((await ended).type === "abort") throw transaction.error ?? new Error("the browser gave up writing");
  return result;
}

/** Aborts this page's transactions, except those that are being committed. */
export function abortUnfinished() {
  for (const transaction of unfinished) {
    try {
      transaction.abort();
    } catch {
      // It is too late for that, which does no harm.
    }
  }
}
