// The client of the worker that runs Python. A request streams events, and ends in a result or an error.

import { prefetchPack } from "../storage.js";

/** The events that end a request. pyweb/page/chat.py sends them. */
const ENDINGS = ["ready", "inspected", "checked", "reply", "ran", "measured", "heard"];

export class Backend {
  #worker = new Worker(new URL("../worker.js", import.meta.url), { type: "module" });
  /** @type {{resolve: Function, reject: Function, onEvent: Function} | undefined} */
  #request;
  #downloads = new AbortController();

  /** @param {(text: string) => void} onWarning */
  constructor(onWarning) {
    this.#worker.onmessage = ({ data }) => {
      if (data.type === "warning") onWarning(data.text);
      else if (data.type === "audio") import("../pyweb-audio.js").then((audio) => audio.decodeForWorker(data));
      else if (data.type === "error") this.#fail(data.name, data.text);
      else if (ENDINGS.includes(data.type)) this.#end()?.resolve(data);
      else this.#request?.onEvent(data);
    };
    this.#worker.onerror = ({ message }) => {
      this.#fail("WorkerError", message ?? "Python did not start; is the server up?");
    };
  }

  /**
   * Sends a command. Only one request may be in flight.
   * @param {{type: string}} command
   * @param {(event: any) => void} onEvent
   */
  request(command, onEvent) {
    if (command.type === "start" && !command.isConverted && !command.asks) {
      const report = (done, total) => onEvent({ type: "progress", stage: "download", done, total });
      // A failure is only logged here, since Python meets it again when it reads the file, and reports it.
      prefetchPack(command.url, report, this.#downloads.signal).catch(console.warn);
    }
    return new Promise((resolve, reject) => {
      this.#request = { resolve, reject, onEvent };
      this.#worker.postMessage(command);
    });
  }

  /** Asks the request to end early. */
  stop() {
    this.#worker.postMessage({ type: "stop" });
  }

  /** Ends Python, whatever it is doing, and with it the downloads and the model's memory. */
  terminate() {
    this.#worker.terminate();
    this.#downloads.abort();
    this.#fail("AbortError", "Python was stopped.");
  }

  #end() {
    const request = this.#request;
    this.#request = undefined;
    return request;
  }

  #fail(name, text) {
    this.#end()?.reject(Object.assign(new Error(text), { name }));
  }
}
