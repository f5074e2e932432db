// The elements that show a question and an answer.

import { markdownBlocks } from "../markdown.js";
import { copyButton, iconButton, isPlainEnter, make } from "./dom.js";
import { report } from "./notices.js";
import { counted, speed } from "./units.js";

/** @typedef {import("./format.js").Message} Message */

const ENDINGS = new Map([
  ["length", "Reached the token limit"],
  ["cancelled", "Stopped"],
  [undefined, "Interrupted"],
]);

export class Question {
  #message;
  #content;
  #actions;
  #edit = iconButton("edit", "Edit", () => this.#openEditor());
  #onEdit;
  #canAsk = false;

  /**
   * @param {Message} message
   * @param {(content: string) => void} onEdit
   */
  constructor(message, onEdit) {
    this.#message = message;
    this.#onEdit = onEdit;
    this.#content = make("p", { className: "content plain", dir: "auto" }, message.content);
    this.#actions = make(
      "div",
      { className: "actions" },
      copyButton("Copy", () => message.content, report),
      this.#edit,
    );
    this.element = make("article", { className: "user", ariaLabel: "You" }, this.#content, this.#actions);
  }

  /** @param {{canAsk: boolean}} situation */
  update({ canAsk }) {
    this.#canAsk = canAsk;
    for (const button of [this.#edit, ...this.element.querySelectorAll(".primary")]) button.disabled = !canAsk;
  }

  #openEditor() {
    const box = make("textarea", { value: this.#message.content, ariaLabel: "Your question", dir: "auto" });
    const close = () => {
      this.element.replaceChildren(this.#content, this.#actions);
      this.#edit.focus();
    };
    const cancel = make("button", { type: "button", className: "last", onclick: close }, "Cancel");
    const buttons = make("div", { className: "row" }, cancel, make("button", { className: "primary" }, "Ask again"));
    const form = make("form", {}, box, buttons);
    form.onsubmit = (event) => {
      event.preventDefault();
      if (!this.#canAsk || !box.value.trim()) return;
      close();
      this.#onEdit(box.value);
    };
    form.onkeydown = (event) => {
      if (event.key === "Escape") close();
      if (event.target !== box || !isPlainEnter(event)) return;
      event.preventDefault();
      form.requestSubmit();
    };
    this.element.replaceChildren(form);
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
  #regenerate;
  #actions;
  #drawnText;
  /** The HTML of each block that is shown, as Markdown rendered it, for finding the blocks that changed. */
  #drawnBlocks = [];

  /**
   * @param {Message} message
   * @param {() => void} onRegenerate
   */
  constructor(message, onRegenerate) {
    this.#message = message;
    this.#regenerate = iconButton("again", "Regenerate", () => onRegenerate());
    const copy = copyButton("Copy", () => message.content, report);
    this.#actions = make("div", { className: "actions" }, copy, this.#regenerate, this.#facts);
    const parts = [this.#dropped, this.#reasoning, this.#content, this.#actions];
    this.element = make("article", { className: "assistant", ariaLabel: "Assistant" }, ...parts);
  }

  /** @param {{canAsk: boolean, isLast: boolean, streaming: boolean}} situation */
  update({ canAsk, isLast, streaming }) {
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

    this.#actions.hidden = streaming;
    this.#regenerate.hidden = !isLast;
    this.#regenerate.disabled = !canAsk;
    const facts = [ENDINGS.get(finish_reason), tokens && counted(tokens, "token"), speed(this.#message)];
    setText(this.#facts, streaming ? "" : facts.filter(Boolean).join(" · "));
    this.#facts.title = model ?? "";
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

function adorned(block) {
  const holder = make("div", { dir: "auto" }, block);
  for (const link of holder.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const scrolling of holder.querySelectorAll("pre, table")) scrolling.tabIndex = 0;
  for (const pre of holder.querySelectorAll("pre")) {
    const language = pre.firstChild.className.replace("language-", "");
    const copy = copyButton("Copy code", () => pre.textContent.replace(/\n$/, ""), report);
    const figure = make("figure", { dir: "ltr" }, make("figcaption", {}, make("span", {}, language), copy));
    pre.replaceWith(figure);
    figure.append(pre);
  }
  return holder;
}
