// A form for one exposed function, made from the description of its signature that pyweb/page/ sends.

import { make } from "../dom.js";
import { request } from "./client.js";
import { field, newId } from "./fields.js";
import { labelFor, paragraphs, statusText } from "./labels.js";
import { Output } from "./views.js";

export function functionForm({ name, doc, parameters }) {
  const heading = make("h2", { id: newId(), textContent: labelFor(name) });
  const about = make("p", { className: "note", dir: "auto", textContent: paragraphs(doc), hidden: !doc });
  const fields = parameters.map(field);
  const run = make("button", { type: "submit", textContent: "Run" });
  const stop = make("button", { type: "button", className: "quiet", textContent: "Stop", hidden: true });
  const state = make("span", { className: "note", dir: "auto", ariaLive: "polite" });
  const bar = make("progress", { ariaLabel: "Progress", hidden: true });
  const problem = make("p", { className: "problem", role: "alert", hidden: true });
  const output = new Output();
  const actions = make("div", { className: "actions" }, run, stop, state, bar);
  const rows = make("div", { className: "fields" }, ...fields.map(({ row }) => row));
  const form = make("form", {}, heading, about, rows, actions, problem, output.element);
  form.setAttribute("aria-labelledby", heading.id);

  function setRunning(running, text) {
    const hadFocus = actions.contains(document.activeElement);
    [run.disabled, stop.hidden, output.element.ariaBusy, state.textContent] = [running, !running, running, text];
    bar.hidden = true;
    if (hadFocus) (running ? stop : run).focus();
  }

  function showStatus(status) {
    state.textContent = statusText(status) || "Running…";
    bar.hidden = !(status.total > 0);
    if (!bar.hidden) Object.assign(bar, { max: status.total, value: status.done });
  }

  form.onsubmit = async (event) => {
    event.preventDefault();
    if (run.disabled) return;
    const call = new AbortController();
    stop.onclick = () => call.abort();
    problem.hidden = true;
    output.clear();
    setRunning(true, "Running…");
    try {
      const values = Object.fromEntries(fields.map(({ name, read }) => [name, read()]));
      for await (const message of request({ type: "show", name, values }, call.signal)) {
        if (message.type === "status") showStatus(message);
        else for (const view of message.value ?? []) await output.add(view);
      }
      setRunning(false, "Done.");
    } catch (error) {
      if (!call.signal.aborted) Object.assign(problem, { textContent: error.message, hidden: false });
      setRunning(false, call.signal.aborted ? "Stopped." : "");
    }
  };
  return form;
}
