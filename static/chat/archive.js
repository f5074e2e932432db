// This site's conversations. The page works on copies in memory, and this module writes them to the database and
// keeps them in step with other tabs. One that cannot be written stays in memory, and is tried again.

import { root } from "../pack-files.js";
import { resultOf } from "../pyweb-database.js";
import { database, EVERY_SITE, filesOf, newId } from "./database.js";
import { decode, encode, overwrite } from "./format.js";
import { migrate, removeWaiting, waitingIds } from "./migration.js";

/** @typedef {import("./format.js").Conversation} Conversation */

/**
 * @typedef {object} Entry
 * @property {string} id
 * @property {string} site
 * @property {Conversation} [conversation] missing if `text` cannot be read, for the reason in `problem`
 * @property {string} [text]
 * @property {string} [problem]
 * @property {string} [revision] of the record that this tab last read or wrote; missing if there is none yet
 * @property {Set<string>} fileKeys the attachments that are stored with that record
 * @property {number} changes how many changes have yet to be written
 * @property {boolean} [failed] whether the last write failed
 * @property {string} [ownLock] held while this tab writes an answer
 * @property {string} [otherLock] held while another tab does
 * @property {string} [waitingId] its id in localStorage, if it could not be moved from there
 */

const RETRY_MS = 5000;

/** @type {Map<string, Entry>} */
const known = new Map();
/** @type {WeakMap<Blob, string>} */
const fileKeys = new WeakMap();
/** Carries the id of each conversation that a tab writes or deletes. */
const channel = new BroadcastChannel("pyweb-conversations");
const listeners = [];
let queue = Promise.resolve();
let retryTimer;

/** Runs this tab's jobs one at a time, so that each sees the revisions that the one before left. */
function enqueue(job) {
  const result = queue.then(job);
  queue = result.catch(console.warn);
  return result;
}

/** @param {() => void} listener called after a change that the page did not make itself, or that has taken time */
export function onChange(listener) {
  listeners.push(listener);
}

const notify = () => listeners.forEach((listener) => listener());

/** @returns {Entry[]} newest first, with unreadable ones at the end */
export function entries() {
  const time = ({ conversation }) => (conversation ? Date.parse(conversation.updated) : 0);
  return [...known.values()].sort((a, b) => time(b) - time(a));
}

/** @type {(id: string) => Entry | undefined} */
export const find = (id) => known.get(id);

/** A title that no conversation has yet, for a copy. Its number leads, since the list cuts long titles short. */
export function titleOfCopy(title) {
  const titles = new Set(entries().map(({ conversation }) => conversation?.title));
  for (let count = 2; ; count++) {
    const numbered = `(${count}) ${title.replace(/^\(\d+\) /, "")}`;
    if (!titles.has(numbered)) return numbered;
  }
}

/** Moves what is in localStorage, and reads every conversation. It throws if the database cannot be read. */
export const load = () =>
  enqueue(async () => {
    const left = await migrate();
    try {
      const sites = [root, EVERY_SITE];
      const ids = await database.transact("readonly", ({ records }) =>
        Promise.all(sites.map((site) => resultOf(records.index("site").getAllKeys(site)))),
      );
      await Promise.all(ids.flat().map(read));
    } finally {
      listWaiting(left);
      notify();
    }
  });

/** Lists the conversations that are still in localStorage, so that they can be read, exported or deleted. */
function listWaiting(records) {
  const listed = new Set();
  for (const record of records) {
    const entry = known.get(record.id);
    const id = entry && !entry.waitingId ? `${record.id.slice(0, 56)}-old` : record.id;
    listed.add(id);
    if (!known.get(id)?.revision && !known.get(id)?.changes) {
      adopt({ ...record, id, revision: undefined }, []).waitingId = record.id;
    }
  }
  for (const { id, waitingId, revision, changes } of entries()) {
    if (waitingId && !listed.has(id) && !revision && !changes) known.delete(id);
  }
}

/** Brings one entry up to date with the database. */
async function read(id) {
  const [record, files] = await database.transact("readonly", ({ records, files }) =>
    Promise.all([records.get(id), files.getAll(filesOf(id))].map(resultOf)),
  );
  const entry = known.get(id);
  if (!record && entry?.revision) known.delete(id);
  if (![root, EVERY_SITE].includes(record?.site) || record.revision === entry?.revision) return;
  // This tab's own changes must not be overwritten. Its next write will keep both versions.
  if (!entry?.changes && !entry?.ownLock) adopt(record, files);
}

/** @type {(record: import("./database.js").Record, files: {key: string, blob: Blob}[]) => Entry} */
function adopt({ id, site, revision, text, lock, migratedFrom }, files) {
  const earlier = known.get(id);
  const entry = { id, site, revision, fileKeys: new Set(files.map(({ key }) => key)), changes: 0, otherLock: lock };
  known.set(id, entry);
  for (const { key, blob } of files) fileKeys.set(blob, key);
  try {
    const [conversation, ...others] = decode(text, ({ key }) => files.find((file) => file.key === key)?.blob);
    if (conversation?.id !== (migratedFrom ?? id) || others.length) {
      throw new Error("it is not the conversation that its key names");
    }
    entry.conversation = updateInPlace(earlier?.conversation, { ...conversation, id });
  } catch (error) {
    Object.assign(entry, { text, problem: error.message });
  }
  if (lock && lock !== earlier?.otherLock) followAnswer(id, lock);
  return entry;
}

/** Keeps the objects of the conversation and its messages, and so whatever the visitor has open in them. */
function updateInPlace(conversation, later) {
  if (!conversation) return later;
  const messages = later.messages.map((message, index) =>
    conversation.messages[index]?.role === message.role ? overwrite(conversation.messages[index], message) : message,
  );
  return overwrite(conversation, { ...later, messages });
}

/** Waits for the tab that writes an answer to let go of its lock, as it also does by closing or crashing. */
async function followAnswer(id, lock) {
  await navigator.locks.request(lock, { mode: "shared" }, () => {});
  await enqueue(() => read(id));
  if (known.get(id)?.otherLock === lock) known.get(id).otherLock = undefined;
  notify();
}

/**
 * Lists a conversation at once, and writes it soon.
 * @param {Conversation} conversation
 */
export function save(conversation) {
  const { id } = conversation;
  if (!known.has(id)) known.set(id, newEntry(conversation));
  const entry = known.get(id);
  entry.changes++;
  enqueue(() => write(entry));
}

/** @type {(conversation: Conversation) => Entry} */
const newEntry = (conversation) => ({ id: conversation.id, site: root, conversation, fileKeys: new Set(), changes: 0 });

/**
 * Saves a conversation, and tells other tabs that its last answer is under way.
 * @param {Conversation} conversation
 * @returns {() => void} to call when the answer has ended and has been given to `save`
 */
export function beginAnswer(conversation) {
  const lock = `pyweb-answer ${newId()}`;
  const { promise: ended, resolve: release } = Promise.withResolvers();
  const hold = (granted) => navigator.locks.request(lock, () => (granted(), ended));
  // A browser that blocks storage refuses the lock too, which must not hold up the write that reports it.
  enqueue(() => new Promise((granted, refused) => hold(granted).catch(refused)));
  save(conversation);
  const entry = Object.assign(known.get(conversation.id), { ownLock: lock });
  return () => {
    entry.ownLock = undefined;
    enqueue(release);
  };
}

/** Writes an entry's changes. If another tab has changed the record both versions are kept; a deleted one stays so. */
async function write(entry) {
  const { id, changes, failed } = entry;
  if (!changes || known.get(id) !== entry) return;
  try {
    const written = await database.transact("readwrite", async (stores) => {
      const record = await resultOf(stores.records.get(id));
      if (!record && entry.revision) return void known.delete(id);
      if (record?.revision !== entry.revision) becomeCopy(entry);
      return put(entry, stores);
    });
    Object.assign(entry, written, { changes: entry.changes - changes, failed: false });
    channel.postMessage(entry.id);
  } catch (error) {
    console.warn(`Chat ${id} is not saved:`, error);
    entry.failed = true;
    retryTimer ??= setTimeout(retry, RETRY_MS);
  }
  if (entry.id !== id) await read(id).catch(console.warn);
  if (known.get(id) !== entry || entry.failed !== Boolean(failed)) notify();
}

function becomeCopy(entry) {
  const title = titleOfCopy(entry.conversation.title);
  known.delete(entry.id);
  Object.assign(entry, newEntry(Object.assign(entry.conversation, { id: newId(), title })), {
    revision: undefined,
    changes: entry.changes,
  });
  known.set(entry.id, entry);
}

/** Requests the writes for an entry, and returns the fields that it will have once they are made. */
function put({ id, site, conversation, ownLock, fileKeys: stored }, { records, files }) {
  const used = new Set();
  const text = encode([conversation], (blob) => {
    if (!fileKeys.has(blob)) fileKeys.set(blob, newId());
    const key = fileKeys.get(blob);
    if (!stored.has(key) && !used.has(key)) files.put({ id, key, blob });
    used.add(key);
    return { key };
  });
  for (const key of stored) if (!used.has(key)) files.delete([id, key]);
  const revision = newId();
  records.put({ id, site, revision, text, lock: ownLock });
  return { revision, fileKeys: used };
}

function retry() {
  clearTimeout(retryTimer);
  retryTimer = undefined;
  const failed = [...known.values()].filter((entry) => entry.failed);
  // If Chromium first measures the freed room during a write, it counts that write twice, and remembers the result.
  if (failed.length) enqueue(() => navigator.storage.estimate());
  for (const entry of failed) enqueue(() => write(entry));
}

function migrateAgain() {
  if (waitingIds().length) load();
}

/** Deletes a conversation, and tries again what there was no room for. */
export function remove(id) {
  const entry = known.get(id);
  known.delete(id);
  return enqueue(async () => {
    try {
      if (entry?.waitingId) removeWaiting(entry.waitingId);
      if (!entry?.revision) return;
      await database.transact("readwrite", ({ records, files }) => [records.delete(id), files.delete(filesOf(id))]);
      // A read that was under way may have listed it again. An entry with no revision is a new chat with that id.
      if (known.get(id)?.revision) known.delete(id);
      channel.postMessage(id);
    } catch (error) {
      known.set(id, entry);
      throw error;
    } finally {
      retry();
      migrateAgain();
      notify();
    }
  });
}

/**
 * Adds all of these conversations, or none. One whose id is taken gets another.
 * @param {Conversation[]} conversations
 */
export const add = (conversations) =>
  enqueue(async () => {
    const added = await database.transact("readwrite", async (stores) => {
      const added = [];
      for (const conversation of conversations) {
        const { id } = conversation;
        const isTaken = known.has(id) || (await resultOf(stores.records.count(id))) > 0;
        const entry = newEntry({ ...conversation, id: isTaken ? newId() : id });
        added.push(Object.assign(entry, put(entry, stores)));
      }
      return added;
    });
    for (const entry of added) {
      known.set(entry.id, entry);
      channel.postMessage(entry.id);
    }
    notify();
  });

channel.onmessage = ({ data: id }) => enqueue(() => read(id)).then(notify);
// A tab that still runs an earlier release may have written to localStorage while the visitor was away from this one.
addEventListener("focus", migrateAgain);
addEventListener("beforeunload", (event) => {
  if (entries().some(({ failed }) => failed)) event.preventDefault();
});
// A page that is closing gets no reply from the database. So these writes can neither check the revision first, nor
// wait behind a transaction that does.
addEventListener("pagehide", () => {
  const changed = entries().filter(({ failed, changes, ownLock }) => !failed && (changes || ownLock));
  if (!changed.length) return;
  database.abortUnfinished();
  database.transact("readwrite", (stores) => {
    for (const entry of changed) Object.assign(entry, put(entry, stores));
    stores.records.transaction.commit();
  });
});
