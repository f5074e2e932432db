// The IndexedDB database of conversations. Attachments have a store of their own, so that saving an answer as it
// grows does not write them again.

import { Database } from "../pyweb-database.js";

/**
 * @typedef {object} Record
 * @property {string} id
 * @property {string} site the address of the site that lists it, or EVERY_SITE
 * @property {string} revision changes with every write, so that a tab can tell when another has written
 * @property {string} text one conversation, as format.js encodes it
 * @property {string} [lock] the Web Lock that a tab holds while it writes the last answer
 * @property {string} [migratedFrom] its id in localStorage, for as long as `text` is what was stored there
 */

/** localStorage did not tell an origin's sites apart, so what came from there is listed by all of them. */
export const EVERY_SITE = "";

// `crypto.randomUUID` is missing on plain http.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** The keys of one conversation's attachments. An array sorts after every string. */
export const filesOf = (id) => IDBKeyRange.bound([id], [id, []]);

export const database = new Database("pyweb-conversations", (empty) => {
  empty.createObjectStore("records", { keyPath: "id" }).createIndex("site", "site");
  empty.createObjectStore("files", { keyPath: ["id", "key"] });
});
