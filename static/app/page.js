// The default page for a script: its docstring, a form for each function, and the progress of loading.

import { ASK_ABOVE_BYTES, bytes, Transfer } from "../amounts.js";
import { readSite } from "../python.js";
import { start } from "../pyweb.js";
import { packStatus, supportProblem } from "../storage.js";
import { element, functionForm, paragraphs } from "./form.js";

const $ = (id) => document.getElementById(id);

/** The progress of each load, by model. A script may load several at once. */
const loading = new Map();

function showProgress({ stage, model, done, total }) {
  if (stage === "done" || (stage === "python" && done === total)) loading.delete(model);
  else {
    const transfer = loading.get(model)?.transfer ?? new Transfer();
    const amount = ["runtime", "weights"].includes(stage) ? transfer.describe(done, total) : "";
    loading.set(model, { stage, model, transfer, amount, share: stage === "python" ? NaN : done / total });
  }
  const [first = {}] = loading.values();
  showLoading(first);
}

function showLoading({ stage, model, amount = "", share }) {
  const texts = { runtime: "Downloading Python…", python: "Starting Python…", compile: `Preparing ${model}…` };
  const text = stage ? (texts[stage] ?? `Loading ${model}…`) : "";
  // A screen reader announces every assignment, even of the same text.
  if ($("stage").textContent !== text) $("stage").textContent = text;
  $("amount").textContent = amount;
  $("bar").hidden = !stage;
  if (Number.isFinite(share)) $("bar").value = share;
  else $("bar").removeAttribute("value");
}

function showWarning(text) {
  $("warnings").append(element("p", { textContent: text }));
}

function pressed(label) {
  return new Promise((resolve) => {
    const onclick = () => {
      $("begin").hidden = true;
      resolve();
    };
    Object.assign($("begin"), { textContent: label, hidden: false, onclick }).focus();
  });
}

async function agreeToDownload() {
  const { packs } = await readSite();
  if (packs.reduce((sum, { size }) => sum + size, 0) <= ASK_ABOVE_BYTES) return;
  const statuses = await Promise.all(packs.map(({ url }) => packStatus(url)));
  const missing = statuses.reduce((sum, { size, cached }) => sum + size - cached, 0);
  if (missing > ASK_ABOVE_BYTES) await pressed(`Start, and download up to ${bytes(missing)}`);
}

async function open() {
  const problem = await supportProblem();
  if (problem) throw new Error(problem);
  await agreeToDownload();
  const { name, doc, functions } = await start({ onProgress: showProgress, onWarning: showWarning });
  const [title, ...rest] = doc.split("\n");
  document.title = $("title").textContent = title.replace(/\.$/, "") || name;
  $("about").textContent = paragraphs(rest.join("\n"));
  $("about").hidden = !$("about").textContent;
  $("functions").append(...functions.map(functionForm));
}

open().catch(async (error) => {
  showLoading({});
  Object.assign($("problem"), { textContent: error.message, hidden: false });
  await pressed("Try again");
  location.reload();
});
