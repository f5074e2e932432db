// The messages between a page and its script: JSON, with bytes sent beside it. pyweb/page/wire.py is the other end.

import { checkUpload } from "../amounts.js";

const TAG = "\0";

/** JSON that only Python parses, so that large integers keep their digits and objects their order. */
export const rawJson = (text) => ({ [TAG]: "json", text });

/** @returns {{text: string, blobs: Blob[]}} no file has been read yet; this throws if they are over the limit */
export function encode(message) {
  const parts = [];
  // NaN, which is the number in an empty field, stays JSON's null.
  const text = JSON.stringify(message, (_, value) => {
    if (typeof value === "bigint" || value === Infinity || value === -Infinity) return rawJson(`${value}`);
    if (!(value instanceof Blob || value instanceof ArrayBuffer || ArrayBuffer.isView(value))) return value;
    return { [TAG]: "file", index: parts.push(value) - 1, name: value.name ?? "", type: value.type ?? "" };
  });
  checkUpload(parts.map((part) => ({ size: part.size ?? part.byteLength })));
  return { text, blobs: parts.map((part) => (part instanceof Blob ? part : new Blob([part]))) };
}

/** @type {(text: string, arrays: Uint8Array[]) => any} */
export function decode(text, arrays) {
  const untag = {
    integer: ({ text }) => BigInt(text),
    number: ({ text }) => Number(text),
    bytes: ({ index }) => arrays[index],
    file: ({ index, name, type }) => new File([arrays[index]], name, { type }),
  };
  return JSON.parse(text, (_, value) => (Object.hasOwn(untag, value?.[TAG]) ? untag[value[TAG]](value) : value));
}
