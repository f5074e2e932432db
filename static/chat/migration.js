// Moves conversations from localStorage, where pyweb used to keep them, to the database. The text is copied as it
// is, damaged or not, and is removed only once the copy has been read back.

import { resultOf } from "../pyweb-database.js";
import { database, EVERY_SITE, newId } from "./database.js";
import { decode } from "./format.js";

/** @typedef {import("./database.js").Record} Record */

const PREFIX = "pyweb.conversation.";

/** @returns {string[]} the ids of the conversations in localStorage */
export function waitingIds() {
  try {
    return Object.keys(localStorage)
      .filter((key) => key.startsWith(PREFIX))
      .map((key) => key.slice(PREFIX.length));
  } catch {
    return []; // Storage is blocked, which the first save reports.
  }
}

/** @param {string} id */
export function removeWaiting(id) {
  localStorage.removeItem(PREFIX + id);
}

/** @returns {Promise<Record[]>} the conversations that could not be copied, and so stay in localStorage */
export async function migrate() {
  const left = [];
  for (const id of waitingIds()) {
    const text = localStorage.getItem(PREFIX + id);
    if (text === null) continue;
    const record = { id, site: EVERY_SITE, revision: newId(), text, migratedFrom: id };
    try {
      const place = await database.transact("readwrite", ({ records }) => copy(record, records));
      const stored = await database.transact("readonly", ({ records }) => resultOf(records.get(place)));
      if (stored?.text !== text) throw new Error("its copy differs");
      // A tab of an earlier release may have written since, and that text has yet to be copied.
      if (localStorage.getItem(PREFIX + id) === text) removeWaiting(id);
    } catch (error) {
      console.warn(`Chat ${id} stays in localStorage for now:`, error);
      left.push(record);
    }
  }
  return left;
}

/**
 * An earlier release's tab may store a conversation again after it was moved. That text replaces the first copy only
 * if it holds all of it, and is otherwise kept beside it, under the id with a number.
 * @returns {Promise<string>} the copy's id
 */
async function copy(record, records) {
  for (let count = 1; ; count++) {
    const id = count === 1 ? record.id : `${record.id.slice(0, 56)}-${count}`;
    const stored = await resultOf(records.get(id));
    const isEarlierCopy = stored?.migratedFrom === record.id;
    if (isEarlierCopy && stored.text === record.text) return id;
    if (!stored || (isEarlierCopy && continues(record.text, stored.text))) {
      return resultOf(records.put({ ...record, id }));
    }
  }
}

function continues(laterText, earlierText) {
  try {
    const [[later], [earlier]] = [decode(laterText), decode(earlierText)];
    const grew = (field, index) =>
      (later.messages[index][field] ?? "").startsWith(earlier.messages[index][field] ?? "");
    return (
      later.system === earlier.system &&
      earlier.messages.every((_, index) => grew("content", index) && grew("reasoning_content", index))
    );
  } catch {
    return false; // One of them is damaged, or the later one has fewer messages.
  }
}
