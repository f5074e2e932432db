// The elements that show a question and an answer.

import { fitToText, isComposing, make } from "../dom.js";
import { markdownBlocks } from "../markdown.js";
import { answersOf } from "./alternatives.js";
import * as archive from "./archive.js";
import { downloadChips } from "./attachments.js";
import { copyButton, iconButton, isSendKey } from "./dom.js";
import { reportAction } from "./notices.js";
import { features } from "./session.js";
import { counted, speed } from "./units.js";

/** @typedef {import("./format.js").Message} Message */
/** @typedef {{text: string, done: number | null, total: number | null}} Status what is happening before a piece */
/** @typedef {{canAsk: boolean, isLast: boolean, streaming: boolean, status?: Status}} Situation */

const ENDINGS = new Map([
  ["length", "Reached the token limit"],
  ["cancelled", "Stopped"],
  ["error", "Failed"],
  [undefined, "Interrupted"],
]);

export class Question {
  #message;
  #content = make("p", { className: "content plain", dir: "auto" });
  #copied = make("p", { className: "hint copied" }, "Edited in a copy of the chat. ");
  #edit = iconButton("edit", "Edit", () => this.#openEditor());
  #chips = make("div");
  #attachments;
  #body;
  #onEdit;
  #canAsk = false;

  /**
   * @param {Message} message
   * @param {(content: string) => void} onEdit
   */
  constructor(message, onEdit) {
    this.#message = message;
    this.#onEdit = onEdit;
    if (message.edited_from) this.#copied.append(make("a", { href: `#${message.edited_from}` }, "Open the original"));
    const copy = copyButton("Copy", () => message.content, reportAction);
    const actions = make("div", { className: "actions" }, copy, this.#edit);
    this.#body = make("div", { className: "body" }, this.#content, this.#copied, actions);
    this.element = make("article", { className: "user", ariaLabel: "You" }, this.#chips, this.#body);
  }

  /** @param {Situation} situation */
  update({ canAsk }) {
    const { content, attachments, edited_from } = this.#message;
    if (attachments !== this.#attachments) this.#chips.replaceChildren(downloadChips(attachments ?? []));
    this.#attachments = attachments;
    setText(this.#content, content);
    this.#content.hidden = !content;
    this.#copied.hidden = !archive.find(edited_from);
    this.#canAsk = canAsk;
    for (const button of [this.#edit, ...this.element.querySelectorAll(".primary")]) button.disabled = !canAsk;
  }

  #openEditor() {
    const box = make("textarea", { value: this.#message.content, ariaLabel: "Your question", dir: "auto" });
    const close = () => {
      form.replaceWith(this.#body);
      this.#edit.focus();
    };
    const cancel = make("button", { type: "button", className: "last", onclick: close }, "Cancel");
    const buttons = make("div", { className: "row" }, cancel, make("button", { className: "primary" }, "Ask again"));
    const form = make("form", {}, box, buttons);
    form.oninput = () => fitToText(box);
    form.onsubmit = (event) => {
      event.preventDefault();
      if (!this.#canAsk || !(box.value.trim() || this.#message.attachments?.length)) return;
      close();
      this.#onEdit(box.value);
    };
    form.onkeydown = (event) => {
      if (event.key === "Escape" && !isComposing(event)) close();
      if (event.target !== box || !isSendKey(event)) return;
      event.preventDefault();
      form.requestSubmit();
    };
    this.#body.replaceWith(form);
    fitToText(box);
    box.focus();
  }
}

export class Answer {
  #message;
  #dropped = make("p", { className: "dropped" });
  #summary = make("summary");
  #thoughts = make("p", { className: "plain", dir: "auto" });
  #reasoning = make("details", { className: "reasoning" }, this.#summary, this.#thoughts);
  #content = make("div", { className: "content markdown" });
  #facts = make("span", { className: "hint" });
  #statusText = make("p");
  #bar = make("progress", { ariaLabel: "Progress" });
  #status = make("div", { className: "status" }, this.#statusText, this.#bar);
  #place = make("span", { className: "place" });
  #previous;
  #next;
  #pager;
  #regenerate;
  #actions;
  #drawnText;
  /** The HTML of each block that is shown, as Markdown rendered it, for finding the blocks that changed. */
  #drawnBlocks = [];

  /**
   * @param {Message} message
   * @param {() => void} onRegenerate
   * @param {(position: number) => void} onChoose shows another of the turn's answers
   */
  constructor(message, onRegenerate, onChoose) {
    this.#message = message;
    const turn = (step, opposite) => {
      onChoose(answersOf(message).position + step);
      if (document.activeElement.matches("body, :disabled")) opposite.focus();
    };
    this.#previous = iconButton("previous", "Previous answer", () => turn(-1, this.#next));
    this.#next = iconButton("next", "Next answer", () => turn(1, this.#previous));
    this.#pager = make("div", { className: "pager" }, this.#previous, this.#place, this.#next);
    this.#regenerate = iconButton("again", "Regenerate", () => onRegenerate());
    const copy = copyButton("Copy", () => message.content, reportAction);
    this.#actions = make("div", { className: "actions" }, this.#pager, copy, this.#regenerate, this.#facts);
    const parts = [this.#dropped, this.#reasoning, this.#content, this.#status, this.#actions];
    this.element = make("article", { className: "assistant", ariaLabel: "Assistant" }, ...parts);
  }

  /** @param {Situation} situation */
  update({ canAsk, isLast, streaming, status }) {
    const { content, reasoning_content, dropped_turns, finish_reason, tokens, model } = this.#message;
    this.element.classList.toggle("streaming", streaming);
    this.#dropped.hidden = !dropped_turns;
    const oldest = dropped_turns === 1 ? "turn was" : `${dropped_turns} turns were`;
    setText(
      this.#dropped,
      dropped_turns ? `The context is full, so the oldest ${oldest} dropped for this answer.` : "",
    );
    this.#reasoning.hidden = !reasoning_content;
    setText(this.#summary, reasoning_content ? (streaming && !content ? "Thinking…" : "Reasoning") : "");
    setText(this.#thoughts, reasoning_content ?? "");
    if (content !== this.#drawnText) this.#drawContent(content);
    this.#drawStatus(streaming ? status : undefined);

    this.#actions.hidden = streaming;
    this.#regenerate.hidden = !isLast;
    this.#regenerate.disabled = !canAsk;
    this.#drawPager();
    const facts = [ENDINGS.get(finish_reason)];
    if (!features.script) facts.push(tokens && counted(tokens, "token"), speed(this.#message));
    setText(this.#facts, streaming ? "" : facts.filter(Boolean).join(" · "));
    this.#facts.title = model ?? "";
  }

  /** @param {Status} [status] */
  #drawStatus({ text = "", done, total } = {}) {
    this.#status.hidden = !text;
    setText(this.#statusText, text);
    if (total > 0 && Number.isFinite(done)) this.#bar.value = done / total;
    else this.#bar.removeAttribute("value");
  }

  #drawPager() {
    const { count, position } = answersOf(this.#message);
    this.#pager.hidden = count === 1;
    setText(this.#place, count === 1 ? "" : `${position + 1} / ${count}`);
    this.#previous.disabled = position === 0;
    this.#next.disabled = position === count - 1;
  }

  /** Replaces only the blocks that changed, so that a selection or a focused button in the others survives. */
  #drawContent(text) {
    const blocks = markdownBlocks(text);
    const sources = blocks.map((block) => block.outerHTML);
    let kept = 0;
    while (kept < sources.length && sources[kept] === this.#drawnBlocks[kept]) kept++;
    while (this.#content.children.length > kept) this.#content.lastChild.remove();
    for (const block of blocks.slice(kept)) this.#content.append(adorned(block));
    this.#drawnText = text;
    this.#drawnBlocks = sources;
  }
}

/** Sets text only if it differs, since a screen reader announces every assignment in the log. */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Makes a block's links open in a new tab, and gives its code a caption and a Copy button. */
function adorned(block) {
  const holder = make("div", { dir: "auto" }, block);
  for (const link of holder.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const scrolling of holder.querySelectorAll("pre, table")) scrolling.tabIndex = 0;
  for (const pre of holder.querySelectorAll("pre")) {
    const language = pre.firstChild.className.replace("language-", "");
    const copy = copyButton("Copy code", () => pre.textContent.replace(/\n$/, ""), reportAction);
    const figure = make("figure", { dir: "ltr" }, make("figcaption", {}, make("span", {}, language), copy));
    pre.replaceWith(figure);
    figure.append(pre);
  }
  return holder;
}
