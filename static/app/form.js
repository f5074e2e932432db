// A form for one exposed function, made from the description of its signature that pyweb/page/ sends.

import { stream } from "../pyweb.js";

const HINTS = { lines: "One on each line.", json: "As JSON." };

let lastId = 0;
const newId = () => `part-${++lastId}`;

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Unwraps a docstring's lines, and keeps its paragraph breaks. */
export const paragraphs = (doc) => doc.trim().replace(/(?<=\S)\n(?![\s*-])/g, " ");

function labelFor(name) {
  const words = name.replaceAll("_", " ").trim();
  return words.charAt(0).toUpperCase() + words.slice(1);
}

export function functionForm({ name, doc, parameters }) {
  const heading = element("h2", { id: newId(), textContent: labelFor(name) });
  const about = element("p", { className: "note", dir: "auto", textContent: paragraphs(doc), hidden: !doc });
  const fields = parameters.map(field);
  const run = element("button", { type: "submit", textContent: "Run" });
  const stop = element("button", { type: "button", className: "quiet", textContent: "Stop", hidden: true });
  const state = element("span", { className: "note", ariaLive: "polite" });
  const problem = element("p", { className: "problem", role: "alert", hidden: true });
  const output = element("div", { className: "output", role: "log", ariaLabel: "Output", dir: "auto" });
  const actions = element("div", { className: "actions" }, run, stop, state);
  const rows = element("div", { className: "fields" }, ...fields.map(({ row }) => row));
  const form = element("form", {}, heading, about, rows, actions, problem, output);
  form.setAttribute("aria-labelledby", heading.id);

  function setRunning(running, text) {
    const hadFocus = actions.contains(document.activeElement);
    [run.disabled, stop.hidden, output.ariaBusy, state.textContent] = [running, !running, running, text];
    if (hadFocus) (running ? stop : run).focus();
  }

  form.onsubmit = async (event) => {
    event.preventDefault();
    if (run.disabled) return;
    const call = new AbortController();
    stop.onclick = () => call.abort();
    problem.hidden = true;
    output.replaceChildren();
    setRunning(true, "Running…");
    try {
      const values = Object.fromEntries(fields.map(({ name, read }) => [name, read()]));
      for await (const value of stream(name, values, { signal: call.signal })) output.append(asText(value));
      setRunning(false, "Done.");
    } catch (error) {
      if (!call.signal.aborted) Object.assign(problem, { textContent: error.message, hidden: false });
      setRunning(false, call.signal.aborted ? "Stopped." : "");
    }
  };
  return form;
}

function asText(value) {
  if (value === null) return "";
  return typeof value === "string" ? value : `${JSON.stringify(value, null, 2)}\n`;
}

/** The field for one parameter. Its `read` gives undefined to omit the argument, so that Python's default applies. */
function field(parameter) {
  const { name, kind, required, nullable } = parameter;
  const label = element("label", { htmlFor: newId(), textContent: labelFor(name) });
  const [control, value] = controlFor(parameter, label.textContent);
  Object.assign(control, { id: label.htmlFor, name, required: required && !nullable && kind !== "boolean" });
  const row = element("div", { className: `field ${kind}` }, label, control);
  if (HINTS[kind]) {
    const hint = element("span", { id: newId(), className: "note", textContent: HINTS[kind] });
    control.setAttribute("aria-describedby", hint.id);
    row.append(hint);
  }
  const whenEmpty = nullable ? null : kind === "text" ? "" : undefined;
  const keepsDefault = !required && !("default" in parameter);
  return { name, row, read: () => (control.value !== "" ? value() : keepsDefault ? undefined : whenEmpty) };
}

/** @returns {[HTMLElement, () => any]} a control, and a function that reads its value when it is not empty */
function controlFor({ kind, choices, nullable, required, default: initial }, label) {
  if (kind === "boolean" && !nullable) {
    const box = element("input", { type: "checkbox", checked: initial === true });
    return [box, () => box.checked];
  }
  if (kind === "choice" || kind === "boolean") {
    const values = choices ?? [true, false];
    const options = values.map((value, index) => new Option(String(value), index, false, value === initial));
    const select = element("select", {}, ...(nullable || required ? [new Option("", "")] : []), ...options);
    return [select, () => values[select.value]];
  }
  if (kind === "integer" || kind === "number") {
    const input = element("input", { type: "number", step: kind === "integer" ? 1 : "any", value: initial ?? "" });
    return [input, () => input.valueAsNumber];
  }
  const text = kind === "json" ? JSON.stringify(initial) : initial;
  const area = element("textarea", { rows: 2, dir: "auto", value: text ?? "" });
  if (kind === "lines") return [area, () => area.value.split("\n").filter((line) => line.trim())];
  if (kind === "json") return [area, () => parseJson(area.value, label)];
  area.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    area.form.requestSubmit();
  };
  return [area, () => area.value];
}

function parseJson(text, label) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`${label} is not JSON: ${error.message}`);
  }
}
