// Shows a conversation's messages, and follows its end.

import { arrange, byId, followEndOnResize, followingEnd } from "./dom.js";
import { Answer, Question } from "./messages.js";

/** @typedef {import("./format.js").Message} Message */
/** @typedef {{message: Message, status?: import("./messages.js").Status}} Streaming the answer that is being written */

const [log, scroller] = ["log", "scroller"].map(byId);

export class Log {
  /** @type {{user: WeakMap<Message, Question>, assistant: WeakMap<Message, Answer>}} */
  #views = { user: new WeakMap(), assistant: new WeakMap() };
  #askAgain;
  #choose;

  /**
   * @param {(message: Message, question?: string) => void} askAgain regenerates from a message, perhaps edited
   * @param {(answer: Message, position: number) => void} choose shows another of a turn's answers
   */
  constructor(askAgain, choose) {
    this.#askAgain = askAgain;
    this.#choose = choose;
    followEndOnResize(scroller);
  }

  /** @type {(messages: Message[], canAsk: boolean, streaming?: Streaming) => void} */
  draw(messages, canAsk, streaming) {
    followingEnd(scroller, () => {
      const elements = messages.map((message) => {
        const view = this.#viewOf(message);
        const isLast = message === messages.at(-1);
        view.update({ canAsk, isLast, streaming: message === streaming?.message, status: streaming?.status });
        return view.element;
      });
      arrange(log, elements);
    });
    // While the log is marked busy, a screen reader waits, and then reads the answer once.
    log.ariaBusy = String(Boolean(streaming));
  }

  /** @type {(streaming: Streaming) => void} Redraws only that answer, so that a long chat does not slow it down. */
  drawStreaming({ message, status }) {
    const situation = { canAsk: false, isLast: true, streaming: true, status };
    followingEnd(scroller, () => this.#viewOf(message).update(situation));
  }

  /** @returns {HTMLTextAreaElement[]} the boxes of the questions that are being edited */
  openEdits() {
    return [...log.querySelectorAll(".user textarea")];
  }

  /** Has the next `draw` render every answer anew. */
  forget() {
    this.#views.assistant = new WeakMap();
  }

  scrollToEnd() {
    scroller.scrollTop = scroller.scrollHeight;
  }

  #viewOf(message) {
    const views = this.#views[message.role];
    if (!views.has(message)) {
      const View = message.role === "user" ? Question : Answer;
      const askAgain = (question) => this.#askAgain(message, question);
      views.set(message, new View(message, askAgain, (position) => this.#choose(message, position)));
    }
    return views.get(message);
  }
}
