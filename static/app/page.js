// The page of a script that brings none: its docstring, a form for each function, and how loading is going.

import { readSite } from "../python.js";
import { start } from "../pyweb.js";
import { packStatus, supportProblem } from "../storage.js";
import { element, functionForm, paragraphs } from "./form.js";

const ASK_ABOVE_BYTES = 500e6;

const $ = (id) => document.getElementById(id);
const megabytes = (bytes) => `${(bytes / 1e6).toLocaleString("en", { maximumFractionDigits: bytes < 1e7 ? 1 : 0 })} MB`;

/** What is loading now, by model. A script may load several at once. */
const loading = new Map();

function showProgress(progress) {
  const finished = progress.stage === "done" || (progress.stage === "python" && progress.done === progress.total);
  if (finished) loading.delete(progress.model);
  else loading.set(progress.model, progress);
  const [{ stage, model, done, total } = {}] = loading.values();
  const text = { python: "Starting Python…", compile: `Preparing ${model}…` }[stage] ?? `Loading ${model}…`;
  // A screen reader speaks at every change.
  if ($("stage").textContent !== text) $("stage").textContent = stage ? text : "";
  $("amount").textContent = stage === "weights" ? `${megabytes(done)} of ${megabytes(total)}` : "";
  $("bar").hidden = !stage;
  if (model && total) $("bar").value = done / total;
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
  if (missing > ASK_ABOVE_BYTES) await pressed(`Start, and download up to ${megabytes(missing)}`);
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
  loading.clear();
  showProgress({ stage: "done" });
  Object.assign($("problem"), { textContent: error.message, hidden: false });
  await pressed("Try again");
  location.reload();
});
