// The box in which a question is written, with Send and Stop.

import { number } from "../amounts.js";
import { fitToText, isComposing } from "../dom.js";
import { attached, reading, showAttached } from "./attachments.js";
import { byId, isSendKey, isTouchScreen, swapButtons } from "./dom.js";
import { reportAction } from "./notices.js";
import * as session from "./session.js";

/** @typedef {{content: string, attachments?: import("./format.js").Attachment[]}} Draft */

/** The longest paste, which is more than a context holds. A few times as much would freeze the page for minutes. */
const MAX_PASTED = 1_000_000;

const [form, box, send, stop] = ["composer", "box", "send", "stop"].map(byId);

/** @param {(question: Draft) => void} ask */
export function onQuestion(ask) {
  form.onsubmit = async (event) => {
    event.preventDefault();
    const files = attached;
    if (reading) await reading;
    if (send.disabled || files !== attached || !(box.value.trim() || files.length)) return;
    const { content } = swapDraft();
    ask(files.length ? { content, attachments: files } : { content });
  };
}

/** @type {(draft?: Draft) => Draft} Puts a draft in the composer, and returns the one that was there. */
export function swapDraft({ content = "", attachments = [] } = {}) {
  const earlier = { content: box.value, attachments: attached };
  box.value = content;
  fitToText(box);
  showAttached(attachments);
  return earlier;
}

/** @type {(question: Draft) => void} Returns an unanswered question to the box, before anything added since. */
export function giveBack({ content, attachments = [] }) {
  box.value = [content, box.value].filter(Boolean).join("\n");
  fitToText(box);
  attached.unshift(...attachments);
  showAttached(attached);
}

/** Focuses the box, except on a phone, whose keyboard would cover the answer. */
export function focusBox() {
  if (!isTouchScreen()) box.focus();
}

/** @param {boolean} canAsk */
export function drawComposer(canAsk) {
  send.disabled = !canAsk;
  swapButtons(send, stop, session.state === "answer", isTouchScreen() ? undefined : box);
}

box.oninput = () => fitToText(box);
addEventListener("resize", box.oninput);
box.onkeydown = (event) => {
  if (event.key === "Escape" && !isComposing(event) && session.state === "answer") session.stop();
  if (!isSendKey(event)) return;
  event.preventDefault();
  form.requestSubmit();
};
stop.onclick = session.stop;
// Refuses a huge paste into any field. `maxlength` would truncate it silently.
addEventListener("paste", (event) => {
  const { length } = event.clipboardData.getData("text/plain");
  if (length <= MAX_PASTED) return;
  event.preventDefault();
  const limit = number(MAX_PASTED);
  reportAction(`That text has ${number(length)} characters, and the page takes ${limit}; paste a part of it.`);
});
