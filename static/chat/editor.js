// The Python tab: a script, run against the loaded model. Edits to each example are remembered.

import { isPlainEnter, make } from "../dom.js";
import { download } from "../download.js";
import { byId, followingEnd, swapButtons, throttled } from "./dom.js";
import { reportAction, setStatus } from "./notices.js";
import { recall, remember } from "./preferences.js";
import * as session from "./session.js";

/** The files in examples/. */
const EXAMPLES = {
  "stream.py": "Stream an answer",
  "conversation.py": "Hold a conversation",
  "temperatures.py": "Compare temperatures",
  "next_token.py": "Rank the next token",
  "extraction.py": "Extract JSON",
  "semantic_search.py": "Search by meaning",
  "tool_loop.py": "Call a tool",
};
const INDENT = "    ";
const DRAW_EVERY_MS = 50;

const [picker, script, output] = ["example", "script", "output"].map(byId);
const [run, stop, restore] = ["run-script", "stop-script", "restore-example"].map(byId);
const draftName = () => `script.${picker.value}`;
let tabLeaves = false;
let unwritten = "";

async function showExample() {
  const file = picker.value;
  const draft = recall(draftName());
  restore.hidden = draft === null;
  script.value = draft ?? "";
  if (draft !== null) return;
  try {
    const source = await download(new URL(`examples/${file}`, import.meta.url).href);
    if (file === picker.value && restore.hidden) script.value = new TextDecoder().decode(source);
  } catch (error) {
    reportAction(error.message);
  }
}

function write() {
  followingEnd(output, () => output.append(unwritten));
  unwritten = "";
}
const writeSoon = throttled(write, DRAW_EVERY_MS);

async function runScript() {
  if (session.state !== "ready") return;
  output.replaceChildren();
  output.ariaBusy = "true";
  const result = await session.work({ type: "run", source: script.value }, "Running the script…", (event) => {
    if (event.type !== "output") return;
    unwritten += event.text;
    writeSoon();
  });
  write();
  if (result?.traceback) followingEnd(output, () => output.append(make("samp", {}, result.traceback)));
  output.ariaBusy = "false";
  if (result && session.state === "ready") setStatus(`The script ${result.outcome}`);
}

/** Inserts text so that Undo works, which it does not after setting `value`. */
const type = (text) => document.execCommand("insertText", false, text);

script.onkeydown = (event) => {
  const indents = event.key === "Tab" && !event.shiftKey && !tabLeaves;
  tabLeaves = event.key === "Escape";
  if (!indents && !isPlainEnter(event)) return;
  event.preventDefault();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) return runScript();
  const { value, selectionStart, selectionEnd } = script;
  const line = value.slice(0, selectionStart).split("\n").at(-1);
  if (!indents) return type(`\n${line.match(/^ */)[0]}${line.endsWith(":") ? INDENT : ""}`);
  if (selectionStart === selectionEnd) return type(INDENT);
  script.selectionStart -= line.length;
  type(value.slice(script.selectionStart, selectionEnd).replace(/^(?=.)/gm, INDENT));
};
script.oninput = () => {
  remember(draftName(), script.value);
  restore.hidden = false;
};
restore.onclick = () => {
  if (!confirm("Discard your edits to this example?")) return;
  remember(draftName(), null);
  showExample();
  script.focus();
};
picker.append(...Object.entries(EXAMPLES).map(([value, label]) => make("option", { value }, label)));
if (Object.hasOwn(EXAMPLES, recall("example"))) picker.value = recall("example");
picker.onchange = () => {
  remember("example", picker.value);
  showExample();
};
byId("python").addEventListener("shown", showExample, { once: true });
run.onclick = runScript;
stop.onclick = session.stop;
session.onState((state) => {
  if (state === "ready") run.disabled = false;
  swapButtons(run, stop, state === "run");
  run.disabled = state !== "ready";
});
