// Reads a file that the visitor picked, and saves one to their disk.

import { make } from "../dom.js";

/**
 * Reads a text file. Unlike `file.text()`, this accepts the UTF-16 that Windows shells write, and refuses bad bytes.
 * @param {File} file
 */
export async function readText(file) {
  const data = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[data.subarray(0, 2).join()] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(data);
  } catch {
    throw new Error("it is not Unicode text; save it as UTF-8");
  }
}

/** @type {(name: string, content: Blob | string) => void} */
export function saveFile(name, content) {
  // With its own type, an attached page could be opened as part of this site.
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
