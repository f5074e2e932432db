// A developer's `@pyweb.chat` function as the chat's back end. Only a site with such a script has the files of app/.

import { endPython, listen, request, start } from "../app/client.js";
import { statusText, titleAndAbout } from "../app/labels.js";
import { Loading } from "../app/loading.js";
import { storageNotice } from "../app/storage-notice.js";
import { byId } from "./dom.js";
import { setStatus, warn } from "./notices.js";

let loading = new Loading();
/** Where progress goes: to the card of stages at first, and then to the answer that is being written. */
let onProgress = () => {};

listen({ onProgress: (progress) => onProgress(progress), onWarning: warn, onEnd: () => (loading = new Loading()) });
byId("stored").before(storageNotice());

/** It has the methods of `Backend`. */
export class ScriptBackend {
  #answering;

  /**
   * @param {{type: "start" | "answer", messages?: object[]}} command
   * @param {(event: any) => void} onEvent
   */
  request({ type, messages }, onEvent) {
    return type === "start" ? this.#start(onEvent) : this.#answer(messages, onEvent);
  }

  stop() {
    this.#answering?.abort();
  }

  terminate() {
    endPython();
  }

  async #start(onEvent) {
    onProgress = (progress) => (progress.model ? setStatus(describe(progress).text || "Loading…") : onEvent(progress));
    const script = await start();
    const { title, about } = titleAndAbout(script);
    return { info: { name: title }, features: { title, about, attachments: script.attachments } };
  }

  async #answer(messages, onEvent) {
    const { signal } = (this.#answering = new AbortController());
    onProgress = (progress) => onEvent({ type: "status", ...describe(progress) });
    try {
      for await (const message of request({ type: "answer", messages }, signal)) {
        const { type, value, done, total } = message;
        if (type === "status") onEvent({ type, text: statusText(message), done, total: total || null });
        else if (value) onEvent({ type: "piece", ...value });
      }
    } catch (error) {
      // A name such as DeviceError would make the session load again, which `pyweb.shared` does for itself.
      if (!signal.aborted) throw new Error(error.message);
    } finally {
      onProgress = (progress) => loading.describe(progress);
    }
    return { reply: { finish_reason: signal.aborted ? "cancelled" : "stop" } };
  }
}

function describe(progress) {
  const { text, amount, share } = loading.describe(progress);
  const isKnown = Number.isFinite(share);
  return { text: `${text} ${amount.replaceAll(" ", "\u00a0")}`.trim(), done: isKnown ? share : null, total: isKnown ? 1 : null };
}
