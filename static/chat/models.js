// The menu of models: the site's own, those that it names on the Hub, and those that the visitor has added.

import { ASK_ABOVE_BYTES, bytes } from "../amounts.js";
import { make } from "../dom.js";
import { root } from "../pack-files.js";
import { fitProblem, keptOf } from "../pyweb-device.js";
import { listStored, packStatus } from "../storage.js";
import { byId } from "./dom.js";
import { recall, remember } from "./preferences.js";

/**
 * @typedef {object} Choice
 * @property {string} name
 * @property {string} url its pack, or where the browser stores it once it is converted
 * @property {number} size the bytes to fetch
 * @property {number} [kept] the bytes of its pack, if the tab converts it
 * @property {boolean} [isConverted] whether the tab makes its pack
 * @property {{source?: string, revision?: string, quant?: string, files?: File[], token?: string}} [origin] its source
 */

export const picker = byId("model");
/** @type {Map<string, Choice & {isAdded?: boolean}>} by URL */
const choices = new Map();

const withoutOwner = (name) => name.replace(/^[\w.-]+\//, "");
const labelOf = ({ name, size }) => `${withoutOwner(name)} (${bytes(size)})`;
const canChat = ({ embeds, transcribes }) => !embeds && !transcribes;

function offer(choice) {
  if (!choices.has(choice.url)) {
    picker.append(make("option", { value: choice.url }, labelOf(choice)));
  }
  choices.set(choice.url, { ...choices.get(choice.url), ...choice });
}

/** @param {import("../python.js").Site} site */
export async function offerModels(site) {
  const own = [...site.packs, ...(site.remote ?? []).map((model) => ({ ...model, isConverted: true }))];
  // An embedding or speech model cannot chat, so the menu omits it. A script can still load it by name.
  const chatModels = own.filter(canChat);
  const speechModel = own.find(({ transcribes }) => transcribes);
  if (speechModel) import("./dictation.js").then((it) => it.offerDictation(site, speechModel));
  (chatModels.length ? chatModels : own).forEach(offer);
  // The visitor's models are those that the browser has stored from elsewhere, so deleting one takes it off the menu.
  for (const { name, url, bytes, conversion } of site.add_models ? await listStored().catch(() => []) : []) {
    const canLoad = !conversion || (canChat(conversion) && (conversion.isWhole || conversion.origin));
    if (!canLoad || url.startsWith(root) || choices.has(url)) continue;
    offer({ name, url, size: bytes, ...conversion, isConverted: Boolean(conversion), isAdded: true });
  }
  if (choices.has(recall("model"))) picker.value = recall("model");
}

/** @param {Choice} choice becomes the chosen one */
export function addModel(choice) {
  const url = [...choices.keys()].find((known) => new URL(known, root).href === choice.url) ?? choice.url;
  offer({ ...choice, url, ...(!choices.has(url) && { isAdded: true }) });
  remember("model", (picker.value = url));
}

/** How to load the chosen model: `command` is for the worker, and `consent` is what to ask the visitor first. */
export async function planModel(site) {
  const choice = choices.get(picker.value);
  // The site's context and attention were checked only against its own models.
  const options = choice.isAdded ? { context: null, attention: "dense" } : {};
  const { command, ...plan } = await planOf(choice);
  if (plan.consent?.warning) plan.consent.smaller = await largestThatFits(choice);
  Object.assign(command, { isConverted: choice.isConverted, site: { ...site, ...options } });
  return { ...plan, name: withoutOwner(choice.name), command };
}

const planOf = (choice) => (choice.isConverted ? planConversion(choice) : planPack(choice));

/** @returns {Promise<{label: string, url: string} | undefined>} one that is stored already needs no more room */
async function largestThatFits(refused) {
  const smaller = [...choices.values()].filter((each) => !each.isAdded && keptOf(each) < keptOf(refused));
  for (const each of smaller.sort((one, other) => keptOf(other) - keptOf(one))) {
    const plan = await planOf(each).catch(console.warn);
    if (plan && !plan.consent?.warning) return { label: labelOf(each), url: each.url };
  }
}

async function planPack({ name, url: relative }) {
  const url = new URL(relative, root).href;
  const stored = await packStatus(url);
  const missing = stored.size - stored.cached;
  const already = stored.cached ? `, of which ${bytes(stored.cached)} is already here` : "";
  const text = `${name} is ${bytes(stored.size)}${already}.`;
  const warning = missing > 0 && (await fitProblem(stored.size, missing));
  const consent = (missing > ASK_ABOVE_BYTES || warning) && { text, amount: bytes(missing), warning };
  return { command: { url }, stored, consent };
}

/** However small a model is, nothing is fetched from another site without a click. */
async function planConversion({ name, url, size, kept = size, origin }) {
  const found = (await listStored()).find((each) => each.url === url);
  if (found?.conversion?.isWhole) return { command: { url }, stored: { size: found.bytes, cached: found.bytes } };
  if (!origin) throw new Error(`${name} is no longer stored in this browser; add it again.`);
  const { source, ...rest } = origin;
  const text = `${name} is ${bytes(size)}, and comes from another site.`;
  const warning = await fitProblem(kept, kept - (found?.bytes ?? 0));
  const consent = !origin.files && { text, amount: found ? `up to ${bytes(size)}` : bytes(size), warning };
  return { command: { url: source, ...rest }, converts: true, consent };
}
