// Draws a function's results, from the views that pyweb/page/display.py makes of them.

import { bytes, number } from "../amounts.js";
import { dataUrl, make } from "../dom.js";
import { loadMarkdown, markdownBlocks } from "../markdown.js";
import { readSite } from "../python.js";

const DRAW_EVERY_MS = 50;

let markdownLoaded;

export class Output {
  element = make("div", { className: "output", role: "log", ariaLabel: "Output" });
  /** @type {{kind: string, block: HTMLElement, text: string, timer?: number} | undefined} the open text */
  #last;
  #urls = [];

  clear() {
    this.element.replaceChildren();
    this.#urls.splice(0).forEach((url) => URL.revokeObjectURL(url));
    this.#last = undefined;
  }

  async add(view) {
    if (view.kind === "text" || view.kind === "markdown") return this.#write(view);
    this.#last = undefined;
    this.element.append(view.kind === "table" ? table(view) : await this.#file(view.file));
  }

  /** Pieces of one kind that are yielded in a row form one text. The parts of a tuple stand `apart`. */
  async #write({ kind, text, apart }) {
    if (apart || this.#last?.kind !== kind) {
      const block = this.element.appendChild(make("div", { className: kind, dir: "auto" }));
      this.#last = { kind, text: "", block };
    }
    const last = this.#last;
    if (apart) this.#last = undefined;
    if (kind === "text") return last.block.append(text);
    last.text += text;
    // Without the libraries, the text is shown as it is.
    await (markdownLoaded ??= readSite().then(loadMarkdown).catch(console.warn));
    const draw = () => {
      last.timer = undefined;
      last.block.replaceChildren(...markdownBlocks(last.text));
    };
    if (last.block.hasChildNodes()) last.timer ??= setTimeout(draw, DRAW_EVERY_MS);
    else draw();
  }

  /** @param {File} file */
  async #file(file) {
    // Under its own type, a page or an SVG that was opened from the link could run scripts as this site.
    const href = this.#url(new Blob([file], { type: "application/octet-stream" }));
    const link = make("a", { href, download: file.name }, "Download ", make("bdi", {}, file.name));
    const caption = make("figcaption", {}, link, " ", make("span", { className: "note" }, bytes(file.size)));
    const figure = make("figure", { className: "file" }, caption);
    // An image gets a data URL, which unlike a blob URL does not have this site's origin.
    if (file.type.startsWith("image/")) figure.prepend(make("img", { src: await dataUrl(file), alt: file.name }));
    if (/^audio\/[\w.-]+(;[^,]*)?$/.test(file.type)) {
      figure.prepend(make("audio", { src: this.#url(file), controls: true, ariaLabel: file.name }));
    }
    return figure;
  }

  #url(blob) {
    this.#urls.push(URL.createObjectURL(blob));
    return this.#urls.at(-1);
  }
}

function table({ columns, numeric, rows, count }) {
  const cell = (tag, text, index) => make(tag, { className: numeric[index] ? "numeric" : "", dir: "auto" }, text);
  const row = (tag, cells) => make("tr", {}, ...cells.map((text, index) => cell(tag, text, index)));
  const head = make("thead", {}, row("th", columns));
  const body = make("tbody", {}, ...rows.map((cells) => row("td", cells)));
  const scroller = make("div", { className: "table", tabIndex: 0 }, make("table", {}, head, body));
  const more = make("p", { className: "note" }, `The first ${number(rows.length)} of ${number(count)} rows.`);
  return make("div", {}, scroller, count > rows.length ? more : "");
}
