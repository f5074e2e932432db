// Exports conversations to a file, and imports them from one. In a file, attachments are in base64.

import { bytes } from "../amounts.js";
import { dataUrl } from "../dom.js";
import * as archive from "./archive.js";
import { readText, saveFile } from "./files.js";
import { decode, encode } from "./format.js";

/** @typedef {import("./format.js").Conversation} Conversation */

/** A file is read as one string, and Chromium's longest has 537 million characters. */
const LARGEST_FILE = 500e6;

/** @param {Blob} blob */
const toBase64 = async (blob) => (await dataUrl(blob)).split(";base64,")[1] ?? "";

function fromBase64({ data }) {
  if (typeof data !== "string") return undefined;
  try {
    const binary = atob(data);
    const content = new Uint8Array(binary.length);
    for (let index = 0; index < binary.length; index++) content[index] = binary.charCodeAt(index);
    return new Blob([content]);
  } catch {
    return undefined;
  }
}

/** @type {(conversations: Conversation[]) => Promise<string>} It refuses to make a file that could not be imported. */
async function fileText(conversations) {
  const blobs = [];
  // Encoding first takes a snapshot, since an answer that is under way goes on changing while the blobs are read.
  const outline = encode(conversations, (blob) => ({ data: "", key: blobs.push(blob) - 1 }), 2);
  const size = blobs.reduce((sum, blob) => sum + 4 * Math.ceil(blob.size / 3), new Blob([outline]).size);
  if (size > LARGEST_FILE) {
    const excess = `the file would have ${bytes(size)}, and the limit is ${bytes(LARGEST_FILE)}`;
    throw new Error(`${excess}; export one chat at a time, or download attachments by themselves`);
  }
  const copies = decode(outline, ({ key }) => blobs[key]);
  const data = new Map(await Promise.all(blobs.map(async (blob) => [blob, await toBase64(blob)])));
  return encode(copies, (blob) => ({ data: data.get(blob) }), 2);
}

/** @type {(name: string, conversations: Conversation[]) => Promise<void>} */
export async function exportFile(name, conversations) {
  saveFile(name, await fileText(conversations));
}

/** Whether the archive has this conversation already, under any id. */
async function isPresent(conversation) {
  const content = (each) => fileText([{ ...each, id: "any" }]);
  for (const { conversation: other } of archive.entries()) {
    if (other?.updated === conversation.updated && other.title === conversation.title) {
      if ((await content(other)) === (await content(conversation))) return true;
    }
  }
  return false;
}

/**
 * Adds all of a file's conversations that are not here yet, or none.
 * @param {File} file
 * @returns {Promise<number>} how many were new
 */
export async function importFile(file) {
  if (file.size > LARGEST_FILE) throw new Error(`it is over ${bytes(LARGEST_FILE)}; import fewer chats`);
  const fresh = [];
  for (const conversation of decode(await readText(file), fromBase64)) {
    if (!(await isPresent(conversation))) fresh.push(conversation);
  }
  try {
    await archive.add(fresh);
  } catch {
    throw new Error("the browser's storage is full or blocked");
  }
  return fresh.length;
}
