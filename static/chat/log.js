// Shows a conversation's messages, and follows its end.

import { byId, followEndOnResize, followingEnd } from "./dom.js";
import { Answer, Question } from "./messages.js";

/** @typedef {import("./format.js").Message} Message */

const [log, scroller] = ["log", "scroller"].map(byId);

export class Log {
  /** @type {WeakMap<Message, Question | Answer>} */
  #views = new WeakMap();
  #askAgain;

  /** @param {(message: Message, question?: string) => void} askAgain regenerates from a message, perhaps edited */
  constructor(askAgain) {
    this.#askAgain = askAgain;
    followEndOnResize(scroller);
  }

  /** @type {(messages: Message[], canAsk: boolean, streaming?: Message) => void} */
  draw(messages, canAsk, streaming) {
    followingEnd(scroller, () => {
      let next = log.firstChild;
      for (const message of messages) {
        const view = this.#viewOf(message);
        view.update({ canAsk, isLast: message === messages.at(-1), streaming: message === streaming });
        if (next === view.element) next = next.nextSibling;
        else log.insertBefore(view.element, next);
      }
      while (next?.isConnected) log.lastChild.remove();
    });
    // While the log is marked busy, a screen reader waits, and then reads the answer once.
    log.ariaBusy = String(Boolean(streaming));
  }

  /** Redraws only the streaming answer, so that a long conversation does not slow it down. */
  drawStreaming(message) {
    followingEnd(scroller, () => this.#viewOf(message).update({ canAsk: false, isLast: true, streaming: true }));
  }

  /** Has the next `draw` render every message anew. */
  forget() {
    this.#views = new WeakMap();
  }

  scrollToEnd() {
    scroller.scrollTop = scroller.scrollHeight;
  }

  #viewOf(message) {
    if (!this.#views.has(message)) {
      const View = message.role === "user" ? Question : Answer;
      this.#views.set(message, new View(message, (question) => this.#askAgain(message, question)));
    }
    return this.#views.get(message);
  }
}
