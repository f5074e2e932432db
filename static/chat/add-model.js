// The dialog that adds a model from the Hub or from a GGUF file. It reads the model's headers, and then asks.

import { bytes } from "../amounts.js";
import { fitProblem } from "../pyweb-device.js";
import { Backend } from "./backend.js";
import { byId } from "./dom.js";
import { addModel, picker } from "./models.js";
import { report, sentence, warn } from "./notices.js";
import { load, onState, site } from "./session.js";
import { closeDrawer } from "./sidebar.js";

const [dialog, opener, field, token, filePicker, finding, confirm] = ["add-model", "open-add-model"]
  .concat(["source", "token", "files", "finding", "confirm"].map((part) => `add-${part}`))
  .map(byId);
const MOST_CHARACTERS = 2000;

/** @type {Backend | undefined} A worker of its own, so that the loaded model stays until the visitor agrees. */
let inspector;
/** A link's `?model=` only fills the field in. */
let suggestion = new URLSearchParams(location.search).get("model");

const isAllowed = () => Boolean(site?.add_models && !site.application);

function forget() {
  inspector?.terminate();
  inspector = undefined;
  finding.textContent = "";
  confirm.hidden = true;
}

function open() {
  forget();
  closeDrawer();
  if (!dialog.open) dialog.showModal();
}

/** @param {{source?: string, token?: string, files?: File[]}} origin */
async function inspect(origin) {
  open();
  finding.textContent = "Looking it up…";
  const own = (inspector = new Backend(warn));
  try {
    const { source: url, ...rest } = origin;
    const { choice } = await own.request({ type: "start", asks: "inspect", site, url, ...rest }, () => {});
    const isHere = Boolean(origin.files || choice.isStored);
    const warning = !choice.isStored && (await fitProblem(choice.kept ?? choice.size));
    const outlook = warning || "It runs on this device, and is kept here.";
    finding.textContent = `${choice.name} is ${bytes(choice.size)}. ${outlook}`;
    confirm.textContent = isHere ? "Open it" : `Download ${bytes(choice.size)}`;
    confirm.onclick = () => {
      addModel({ ...choice, origin: { ...origin, ...choice.origin } });
      dialog.close();
      report("");
      load(true);
    };
    confirm.hidden = false;
    confirm.focus();
  } catch (error) {
    if (own === inspector) finding.textContent = sentence(error.message);
  } finally {
    own.terminate();
  }
}

onState(() => {
  opener.hidden = !isAllowed();
  opener.disabled = picker.disabled;
  if (!suggestion || !isAllowed()) return;
  [field.value, suggestion] = [suggestion.slice(0, MOST_CHARACTERS), null];
  open();
});
opener.onclick = open;
field.maxLength = MOST_CHARACTERS;
field.oninput = token.oninput = forget;
dialog.onclose = () => {
  forget();
  token.value = "";
};
dialog.querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  inspect({ source: field.value.trim(), token: token.value.trim() });
};
byId("add-cancel").onclick = () => dialog.close();
byId("add-pick").onclick = () => filePicker.click();
filePicker.onchange = () => {
  inspect({ files: [...filePicker.files] });
  filePicker.value = "";
};

const canDrop = ({ dataTransfer }) => isAllowed() && !opener.disabled && dataTransfer.types.includes("Files");

// attachments.js has refused the drop by now, if the model takes no files.
addEventListener("dragover", (event) => {
  if (canDrop(event)) event.dataTransfer.dropEffect = "copy";
});
addEventListener(
  "drop",
  (event) => {
    const files = [...event.dataTransfer.files];
    const isModel = files.length && (dialog.open || files.every(({ name }) => /\.gguf$/i.test(name)));
    if (!canDrop(event) || !isModel) return;
    event.preventDefault();
    event.stopPropagation();
    document.body.classList.remove("dropping");
    inspect({ files });
  },
  { capture: true },
);
