// A form's field for each kind of parameter that pyweb/page/signature.py describes.

import { bytes, checkUpload, MAX_UPLOAD_BYTES } from "../amounts.js";
import { fitToText, isPlainEnter, make } from "../dom.js";
import { labelFor } from "./labels.js";
import { rawJson } from "./wire.js";

let lastId = 0;
export const newId = () => `part-${++lastId}`;

const HINTS = {
  lines: "One on each line.",
  json: "As JSON.",
  file: `Or drop one here, of up to ${bytes(MAX_UPLOAD_BYTES)}.`,
  files: `Or drop them here, up to ${bytes(MAX_UPLOAD_BYTES)} in all.`,
};

/** @returns {{name: string, row: HTMLElement, read: () => any}} `read` gives undefined to use the default */
export function field(parameter) {
  const { name, kind, required, nullable } = parameter;
  const label = make("label", { htmlFor: newId(), textContent: labelFor(name) });
  const [control, value] = controlFor(parameter, label.textContent);
  Object.assign(control, { id: label.htmlFor, name, required: required && !nullable && kind !== "boolean" });
  const hint = HINTS[kind] && make("span", { id: newId(), className: "note", textContent: HINTS[kind] });
  if (hint) control.setAttribute("aria-describedby", hint.id);
  const parts = control.type === "file" ? [dropZone(control, hint, parameter.audio)] : [control, hint ?? ""];
  const row = make("div", { className: `field ${kind}` }, label, ...parts);

  const initial = control.value;
  const whenEmpty = nullable ? null : { text: "", lines: [] }[kind];
  // Only a string or a number survives being written in a field. Any other default, such as a tuple, stays in Python.
  const isExact = "default" in parameter || control.type === "checkbox";
  const keepsDefault = () => !required && !isExact && control.value === initial;
  return { name, row, read: () => (keepsDefault() ? undefined : control.value === "" ? whenEmpty : value()) };
}

/** @returns {[HTMLElement, () => any]} a control, and a function that reads its value when it is not empty */
function controlFor({ kind, choices, nullable, required, default: initial, text = "" }, label) {
  if (kind === "boolean" && !nullable) {
    const box = make("input", { type: "checkbox", checked: initial === true });
    return [box, () => box.checked];
  }
  if (kind === "choice" || kind === "boolean") {
    const values = choices ?? [true, false];
    const options = values.map((value, index) => new Option(String(value), index, false, value === initial));
    const select = make("select", {}, ...(nullable || required ? [new Option("", "")] : []), ...options);
    return [select, () => values[select.value]];
  }
  if (kind === "integer" || kind === "number") {
    const input = make("input", { type: "number", step: kind === "integer" ? 1 : "any", value: text });
    const digits = () => kind === "integer" && /^(-?\d+)(\.0*)?$/.exec(input.value)?.[1];
    return [input, () => (digits() ? BigInt(digits()) : input.valueAsNumber)];
  }
  if (kind === "file" || kind === "files") {
    const picker = make("input", { type: "file", multiple: kind === "files" });
    return [picker, () => (picker.multiple ? [...picker.files] : picker.files[0])];
  }
  const area = make("textarea", { rows: 2, dir: "auto", value: text });
  if (!CSS.supports("field-sizing", "content")) area.oninput = () => fitToText(area);
  if (kind === "lines") return [area, () => area.value.split("\n").filter((line) => line.trim())];
  if (kind === "json") return [area, () => checkedJson(area.value, label)];
  area.onkeydown = (event) => {
    if (!isPlainEnter(event)) return;
    event.preventDefault();
    area.form.requestSubmit();
  };
  return [area, () => area.value];
}

function checkedJson(text, label) {
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Error(`${label} is not JSON: ${error.message}`);
  }
  return rawJson(text);
}

/** Surrounds a file picker with an area that takes dropped files, and lists the chosen ones. */
function dropZone(picker, hint, records) {
  const list = make("ul", { ariaLive: "polite" });
  const refusal = make("p", { className: "problem", role: "alert", hidden: true });
  const zone = make("div", { className: "drop" }, picker, hint, list, refusal);
  let chosen = [];

  /** Files add to those that are chosen, where the field takes several. If they are refused, the choice stays. */
  function add(files, folders = 0) {
    try {
      if (folders) throw new Error("That is a folder; open it, and drop its files.");
      if (files.length > 1 && !picker.multiple) throw new Error("This takes one file; drop only one.");
      const isReplaced = (old) => !picker.multiple || files.some((file) => isSame(file, old));
      const all = files.length ? [...chosen.filter((old) => !isReplaced(old)), ...files] : chosen;
      checkUpload(all);
      choose(all);
    } catch (error) {
      choose(chosen);
      Object.assign(refusal, { textContent: error.message, hidden: false });
    }
  }

  function choose(files) {
    const transfer = new DataTransfer();
    files.forEach((file) => transfer.items.add(file));
    [chosen, picker.files, refusal.hidden] = [files, transfer.files, true];
    list.replaceChildren(...files.map(row));
  }

  function row(file) {
    const onclick = () => (choose(chosen.filter((each) => each !== file)), picker.focus());
    const ariaLabel = `Remove ${file.name}`;
    const remove = make("button", { type: "button", className: "quiet", ariaLabel, onclick }, "×");
    const size = make("span", { className: "note" }, bytes(file.size));
    return make("li", {}, make("bdi", {}, file.name), size, remove);
  }

  if (records) {
    picker.accept = "audio/*,video/*";
    const refuse = ({ message }) => Object.assign(refusal, { textContent: message, hidden: false });
    picker.after(recordButton(picker, (file) => add([file]), refuse));
  }
  picker.onchange = () => add([...picker.files]);
  zone.ondragover = (event) => (event.preventDefault(), zone.classList.add("over"));
  zone.ondragleave = () => zone.classList.remove("over");
  zone.ondrop = (event) => {
    event.preventDefault();
    zone.classList.remove("over");
    const { files, items } = event.dataTransfer;
    add([...files], [...items].filter((item) => item.webkitGetAsEntry()?.isDirectory).length);
  };
  return zone;
}

/** While it records, the picker is invalid, so that the form is not sent without the recording. */
function recordButton(picker, onFile, onError) {
  const button = make("button", { type: "button", className: "quiet", textContent: "Record", onclick: begin });

  async function begin() {
    button.onclick = null;
    try {
      const { record } = await import("../pyweb-audio.js");
      const { stop, file } = await record((clock) => (button.textContent = `End recording (${clock})`));
      picker.setCustomValidity("End the recording first.");
      button.onclick = stop;
      onFile(await file);
    } catch (error) {
      onError(error);
    }
    picker.setCustomValidity("");
    Object.assign(button, { textContent: "Record", onclick: begin });
  }

  return button;
}

const isSame = (one, other) => ["name", "size", "lastModified"].every((key) => one[key] === other[key]);
