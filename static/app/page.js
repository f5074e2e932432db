// The default page for a script: its docstring, a form for each function, and the progress of loading.

import { bytes } from "../amounts.js";
import { make } from "../dom.js";
import { readSite } from "../python.js";
import { scriptDownload, supportProblem } from "../pyweb-device.js";
import { listen, start } from "./client.js";
import { functionForm } from "./form.js";
import { titleAndAbout } from "./labels.js";
import { Loading } from "./loading.js";
import { storageNotice } from "./storage-notice.js";

const $ = (id) => document.getElementById(id);

let loading = new Loading();

function showLoading({ text = "", amount = "", share }) {
  // A screen reader announces every assignment, even of the same text.
  if ($("stage").textContent !== text) $("stage").textContent = text;
  $("amount").textContent = amount;
  $("bar").hidden = !text;
  if (Number.isFinite(share)) $("bar").value = share;
  else $("bar").removeAttribute("value");
}

function showWarning(text) {
  const isNew = [...$("warnings").children].every(({ textContent }) => textContent !== text);
  if (isNew) $("warnings").append(make("p", {}, text));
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

async function open() {
  const problem = await supportProblem();
  if (problem) throw new Error(problem);
  const { missing, warning } = (await scriptDownload(await readSite())) ?? {};
  if (missing) {
    if (warning) showWarning(`This app's largest model may not fit. ${warning}`);
    await pressed(`Start, and download up to ${bytes(missing)}`);
  }
  const script = await start();
  const { title, about } = titleAndAbout(script);
  document.title = $("title").textContent = title;
  Object.assign($("about"), { textContent: about, hidden: !about });
  $("functions").append(...script.functions.map(functionForm));
}

listen({
  onProgress: (progress) => showLoading(loading.describe(progress)),
  onWarning: showWarning,
  onEnd() {
    loading = new Loading();
    showLoading({});
  },
});

// A file that is dropped beside its field would otherwise replace the page.
for (const name of ["dragover", "drop"]) {
  addEventListener(name, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}
document.querySelector("footer").append(storageNotice());
open().catch(async (error) => {
  Object.assign($("problem"), { textContent: error.message, hidden: false });
  await pressed("Try again");
  location.reload();
});
