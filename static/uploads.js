// The limit on what a visitor hands to a script. Python holds it all in memory, beside what it makes of it.

import { bytes } from "./amounts.js";

export const MAX_UPLOAD_BYTES = 250e6;

/**
 * Throws if the files together are over the limit. It reads none of them.
 * @param {Iterable<{size: number}>} files
 */
export function checkUpload(files) {
  const size = [...files].reduce((sum, file) => sum + file.size, 0);
  if (size <= MAX_UPLOAD_BYTES) return;
  const limit = bytes(MAX_UPLOAD_BYTES);
  throw new RangeError(`The files have ${bytes(size)} in all, and the limit is ${limit}; give fewer or smaller ones.`);
}
