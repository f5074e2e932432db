// The dialog that checks the GPU's kernels, and shows a report to paste into a bug report.

import { readSite } from "../python.js";
import { supportProblem } from "../pyweb-device.js";
import { Backend } from "./backend.js";
import { byId, copyButton } from "./dom.js";
import { sentence, warn } from "./notices.js";
import { closeDrawer } from "./sidebar.js";

const WRONG = "Some of this GPU's results are wrong. Update the browser and the GPU's driver, and please report this.";

const [dialog, verdict, text] = ["check", "check-verdict", "check-report"].map(byId);
const copy = copyButton("Copy the report", () => text.textContent, (problem) => (verdict.textContent = problem));

/** @type {Backend | undefined} A worker of its own, so that the check also runs where no model loads. */
let checker;

function show(summary, report) {
  verdict.textContent = summary;
  text.textContent = report ? JSON.stringify({ browser: navigator.userAgent, ...report }, null, 2) : "";
  text.hidden = copy.hidden = !report;
}

byId("open-check").onclick = async () => {
  closeDrawer();
  show("Checking the GPU. This can take a minute…");
  dialog.showModal();
  const own = (checker = new Backend(warn));
  try {
    const problem = await supportProblem();
    if (problem) throw new Error(problem);
    const site = { ...(await readSite()), application: undefined }; // The check needs none of a script's packages.
    const { report } = await own.request({ type: "start", asks: "check", site }, () => {});
    const meanwhile = report.portable_kernels_agree ? " Meanwhile, models run on slower kernels that are right." : "";
    show(report.agrees_with_numpy ? "This GPU's results are right." : WRONG + meanwhile, report);
  } catch (error) {
    if (own === checker) show(sentence(error.message), { problem: error.message });
  } finally {
    own.terminate();
  }
};
dialog.onclose = () => {
  const own = checker;
  checker = undefined;
  own?.terminate();
};
dialog.querySelector(".row").prepend(copy);
