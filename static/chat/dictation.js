// The microphone's button, which writes what is said into the message box. Only a site with a speech model has it.
// The model has a worker of its own, so that dictation works during an answer, and beside a script.

import { amount, ASK_ABOVE_BYTES, bytes } from "../amounts.js";
import { dataUrl, make } from "../dom.js";
import { storedManifest } from "../pack-files.js";
import { record } from "../pyweb-audio.js";
import { packStatus } from "../storage.js";
import { Backend } from "./backend.js";
import { focusBox } from "./composer.js";
import { byId, iconButton } from "./dom.js";
import { reportAction, warn } from "./notices.js";

const MAX_MINUTES = 10;

const box = byId("box");
const note = make("span", { id: "dictation", className: "hint" });
const button = Object.assign(iconButton("microphone", "Dictate", press), { id: "dictate" });

let site, pack;
/** @type {"idle" | "starting" | "recording" | "transcribing"} */
let state = "idle";
let recording;
/** @type {{backend: Backend, ready: Promise<unknown>} | undefined} */
let model;

/** @type {(listing: import("../python.js").Site, choice: import("./models.js").Choice) => void} */
export function offerDictation(listing, choice) {
  [site, pack] = [listing, choice];
  box.after(note, button);
}

function enter(next, text = "") {
  state = button.dataset.state = next;
  button.title = button.ariaLabel = { recording: "End dictation", transcribing: "Cancel dictation" }[state] ?? "Dictate";
  note.textContent = text;
}

function press() {
  if (state === "idle") dictate();
  else if (state === "recording") recording.stop();
  else if (state === "transcribing") unload();
}

function unload() {
  model?.backend.terminate();
  model = undefined;
}

async function dictate() {
  const url = pack.isConverted ? pack.name : new URL(`../${pack.url}`, import.meta.url).href;
  reportAction("");
  enter("starting");
  try {
    if (!model && !(await isAgreed(url))) return;
    recording = await record((clock) => enter("recording", `Listening… ${clock}`), MAX_MINUTES);
    const { backend, ready } = (model ??= load(url)); // It loads while the visitor speaks.
    ready.catch(recording.stop);
    const file = await recording.file;
    enter("transcribing", "Transcribing…");
    await ready;
    const { text } = await backend.request({ type: "transcribe", audio: await dataUrl(file) }, () => {});
    if (text) insert(text);
    else reportAction("No speech was heard; check the microphone, and try again.");
  } catch (error) {
    if (error.name !== "AbortError") reportAction(error.message);
    if (error.name !== "BadArgument") unload();
  } finally {
    enter("idle");
  }
}

async function isAgreed(url) {
  if (pack.isConverted) {
    const question = `Dictation needs ${pack.name}, from another site. Download ${bytes(pack.size)}?`;
    return (await storedManifest(pack.url)) || confirm(question);
  }
  const { size, cached } = await packStatus(url);
  return size - cached <= ASK_ABOVE_BYTES || confirm(`Dictation needs ${pack.name}. Download ${bytes(size - cached)}?`);
}

function load(url) {
  const backend = new Backend(warn);
  const onProgress = ({ stage, done, total }) => {
    if (state !== "transcribing" || stage !== (pack.isConverted ? "weights" : "download")) return;
    note.textContent = done < total ? amount(done, total) : "Transcribing…";
  };
  // The site's options are for the models that chat.
  const plain = { ...site, context: null, attention: "dense", application: undefined };
  const command = { type: "start", site: plain, url, isConverted: pack.isConverted };
  return { backend, ready: backend.request(command, onProgress) };
}

/** Puts the text after the caret or the selection, so that nothing typed is lost. */
function insert(text) {
  const at = box.selectionEnd;
  const [before, after] = [box.value[at - 1], box.value[at]].map((next) => (next?.trim() ? " " : ""));
  box.setRangeText(before + text + after, at, at, "end");
  box.dispatchEvent(new Event("input", { bubbles: true }));
  focusBox();
}
