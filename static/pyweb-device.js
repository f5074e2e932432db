// Says, before a download, whether this device can run a model and has room for it.

import { ASK_ABOVE_BYTES, bytes } from "./amounts.js";
import { storedManifest } from "./pack-files.js";
import { packStatus } from "./storage.js";

/** A GPU often shares its memory with the system and the tab, so a model may take about this much of it. */
const MEMORY_SHARE = 0.5;
/** For a phone or a tablet whose browser does not tell its memory. */
const ASSUMED_MOBILE_GB = 3;

/** A model's bytes once it is stored. One that the tab converts has a `size` to download, and another that is `kept`. */
export const keptOf = ({ size, kept = size }) => kept;

/** @returns {Promise<string | null>} why no model can run in this browser, or null if one can */
export async function supportProblem() {
  if (!isSecureContext) {
    return "Browsers offer WebGPU only over https or on localhost; open this page at such an address.";
  }
  if (!navigator.gpu) return "This browser has no WebGPU; use a recent Chrome, Edge, Firefox or Safari.";
  if (!(await navigator.gpu.requestAdapter())) {
    return "This browser found no GPU for WebGPU; turn on its hardware acceleration, or update the GPU's driver.";
  }
  return null;
}

/**
 * @param {number} size a model's bytes, in memory and in storage
 * @param {number} [missing] those that are not stored yet
 * @returns {Promise<string>} why the model is unlikely to fit this device, or "" if it should
 */
export async function fitProblem(size, missing = size) {
  // A browser may report any large memory as 8 GB, so the warning does not claim to know.
  const memory = navigator.deviceMemory ?? (matchMedia("(pointer: coarse)").matches ? ASSUMED_MOBILE_GB : Infinity);
  if (size > memory * 2 ** 30 * MEMORY_SHARE) {
    return `It needs ${bytes(size)} of memory, which may be more than this device can spare.`;
  }
  // Where the browser gives no estimate, `room` is NaN, and there is no warning.
  const { quota, usage } = await (async () => navigator.storage.estimate())().catch(() => ({}));
  const room = Math.max(quota - usage, 0);
  return missing > room ? `This browser has room for only ${bytes(room)} of it, so each visit would download it.` : "";
}

/**
 * @param {import("./python.js").Site} site a script's, which may load any of its models
 * @returns {Promise<{missing: number, warning: string} | undefined>} the bytes that are not stored yet, and why the
 *   largest model may not fit; undefined if the visitor need not be asked
 */
export async function scriptDownload({ packs, remote = [] }) {
  const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
  const models = [...packs, ...remote];
  const largest = Math.max(0, ...models.map(keptOf));
  const toAsk = async (wanted) => {
    const missing = sum(wanted.map(({ size }) => size));
    const warning = missing ? await fitProblem(largest, sum(wanted.map(keptOf))) : "";
    return missing > ASK_ABOVE_BYTES || warning ? { missing, warning } : undefined;
  };
  // Most sites need no consent even with nothing stored, which spares fetching their manifests.
  if (!(await toAsk(models))) return undefined;
  // A pack whose manifest cannot be fetched cannot be downloaded either, and the function that loads it will say why.
  const nothing = { size: 0 };
  const missingFrom = ({ url }) => packStatus(url).then(({ size, cached }) => ({ size: size - cached }), () => nothing);
  const unconverted = async (model) => ((await storedManifest(model.url)) ? nothing : model);
  return toAsk(await Promise.all([...packs.map(missingFrom), ...remote.map(unconverted)]));
}
