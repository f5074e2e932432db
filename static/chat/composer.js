// The box in which a question is written, with Send and Stop.

import { number } from "../amounts.js";
import { byId, isPlainEnter, swapButtons } from "./dom.js";
import { report } from "./notices.js";
import * as session from "./session.js";

/** The longest paste, which is more than a context holds. A few times as much would freeze the page for minutes. */
const MAX_PASTED = 1_000_000;

const [form, box, send, stop] = ["composer", "box", "send", "stop"].map(byId);

/** @param {(question: string) => void} ask */
export function onQuestion(ask) {
  form.onsubmit = (event) => {
    event.preventDefault();
    const question = box.value;
    if (session.state !== "ready" || !question.trim()) return;
    box.value = "";
    ask(question);
  };
}

/** Returns an unanswered question to the box, before anything typed since. */
export function giveBack(question) {
  box.value = [question, box.value].filter(Boolean).join("\n");
}

/** Focuses the box, except on a phone, whose keyboard would cover the answer. */
export function focusBox() {
  if (!matchMedia("(pointer: coarse)").matches) box.focus();
}

session.onState((state) => {
  swapButtons(send, stop, state === "answer", box);
  send.disabled = state !== "ready";
});
box.onkeydown = (event) => {
  if (event.key === "Escape" && session.state === "answer") session.stop();
  if (!isPlainEnter(event)) return;
  event.preventDefault();
  form.requestSubmit();
};
stop.onclick = session.stop;
// Refuses a huge paste into any field. `maxlength` would truncate it silently.
addEventListener("paste", (event) => {
  const { length } = event.clipboardData.getData("text/plain");
  if (length <= MAX_PASTED) return;
  event.preventDefault();
  report(`That text has ${number(length)} characters, and the page takes ${number(MAX_PASTED)}; paste a part of it.`);
});
