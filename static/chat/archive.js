// Conversations in localStorage, each under a key of its own so that damage to one spares the others.
// A tab overwrites only the text that it last read or wrote, so it never loses another tab's changes.

import { decode, encode } from "./format.js";

/** @typedef {import("./format.js").Conversation} Conversation */
/** @typedef {{id: string, text: string, conversation?: Conversation, problem?: string}} Entry */

const PREFIX = "pyweb.conversation.";
/** @type {WeakMap<Conversation, string>} */
const lastSeen = new WeakMap();

// `crypto.randomUUID` is missing on plain http.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** @returns {Entry[]} newest first, with unreadable ones at the end */
export function entries() {
  let keys;
  try {
    keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  } catch {
    return []; // Storage is blocked, which the first save reports.
  }
  const time = ({ conversation }) => (conversation ? Date.parse(conversation.updated) : 0);
  return keys.map((key) => read(key.slice(PREFIX.length))).sort((a, b) => time(b) - time(a));
}

/** @returns {Entry} */
function read(id) {
  const text = localStorage.getItem(PREFIX + id);
  try {
    const [conversation, ...others] = decode(text);
    if (conversation?.id !== id || others.length) throw new Error("it is not the conversation that its key names");
    lastSeen.set(conversation, text);
    return { id, text, conversation };
  } catch (error) {
    return { id, text, problem: error.message };
  }
}

/**
 * Saves a conversation. If another tab has changed the stored copy, this one gets a new id and both are kept.
 * @param {Conversation} conversation
 * @throws where storage is full or blocked
 */
export function save(conversation) {
  const stored = localStorage.getItem(PREFIX + conversation.id);
  if (stored !== null && stored !== lastSeen.get(conversation)) conversation.id = newId();
  const text = encode([conversation]);
  localStorage.setItem(PREFIX + conversation.id, text);
  lastSeen.set(conversation, text);
}

/**
 * Whether another tab has saved a later version that we can read.
 * @param {Conversation} conversation
 */
export function hasMovedOn(conversation) {
  const stored = read(conversation.id);
  return Boolean(stored.conversation) && stored.text !== lastSeen.get(conversation);
}

/** @param {string} id */
export function remove(id) {
  localStorage.removeItem(PREFIX + id);
}

/**
 * Adds all of an exported file's conversations that are not here yet, or none.
 * @param {string} text
 * @returns {number} how many were new
 */
export function importFile(text) {
  const content = (conversation) => JSON.stringify({ ...conversation, id: "" });
  const present = new Set(entries().map(({ conversation }) => content(conversation)));
  const fresh = decode(text).filter((conversation) => !present.has(content(conversation)));
  try {
    fresh.forEach(save);
  } catch {
    for (const conversation of fresh) if (lastSeen.has(conversation)) remove(conversation.id);
    throw new Error("the browser's storage is full or blocked");
  }
  return fresh.length;
}
