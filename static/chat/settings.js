// The settings dialog. Its fields hold the sampler's settings, and their HTML attributes validate them.

import { byId } from "./dom.js";
import { warn } from "./notices.js";
import { recall, remember } from "./preferences.js";

/** @type {(HTMLInputElement | HTMLSelectElement)[]} */
const fields = [...byId("sampler").querySelectorAll("[name]")];
/** Each field as it was when the dialog opened. */
const opening = new Map();

/** The keywords for `model.stream`. */
export function samplerSettings() {
  const value = (field) => (field.type === "number" ? field.valueAsNumber : field.value === "true");
  return Object.fromEntries(fields.filter((field) => field.value).map((field) => [field.name, value(field)]));
}

/** Sets a field if `text` is valid for it, and returns whether it was. */
function fill(field, text) {
  const before = field.value;
  field.value = text;
  if (field.value === text && field.validity.valid) return true;
  field.value = before;
  return false;
}

function wanted({ type, step, min, max }) {
  if (type !== "number") return "true or false";
  return `${step === "any" ? "a number" : "a whole number"} from ${min} to ${max}`;
}

// Query parameters override the remembered settings for this visit. Unknown ones, such as utm_source, are ignored.
const address = new URLSearchParams(location.search);
for (const field of fields) {
  field.placeholder = "Default";
  fill(field, recall(field.name) ?? "");
  const preset = address.get(field.name);
  if (preset && !fill(field, preset)) {
    warn(`The address sets ${field.name} to “${preset}”, which is ignored; make it ${wanted(field)}.`);
  }
  // An invalid "15" is typed by way of a valid "1", which must not be what is remembered.
  field.oninput = () => remember(field.name, field.validity.valid ? field.value : opening.get(field).remembered);
}

byId("open-settings").onclick = () => {
  for (const field of fields) opening.set(field, { value: field.value, remembered: recall(field.name) });
  byId("settings").showModal();
};
// Closing by Escape or a click outside would skip the validation that Done triggers.
byId("settings").oncancel = (event) => {
  if (event.cancelable && !byId("settings-form").reportValidity()) return event.preventDefault();
  // A browser lets a page refuse only the first Escape.
  for (const field of fields.filter(({ validity }) => !validity.valid)) {
    field.value = opening.get(field).value;
    warn(`${field.labels[0].textContent.trim()} was not changed; make it ${wanted(field)}.`);
  }
};
byId("reset-sampler").onclick = () => {
  for (const field of fields) {
    field.value = "";
    remember(field.name, null);
  }
};
