// The elements <pyweb-code> and <pyweb-math>, which hold their source as text. Once on the page, they replace it with
// highlighted code or MathML. If that fails for any reason, the source stays.
//
// The libraries load on first need, and run in a worker, since a few lines of TeX can keep one busy for ever.

import { readFormula } from "./formulas.js";

const PATIENCE_MS = 3000;
/** How long a library that did not load is left alone. */
const RETRY_MS = 5000;
/** Longer markup would take the page too long to lay out. */
const LONGEST_MARKUP = 300_000;
const MOST_REMEMBERED = 1000;
const PLAIN = /^(text|txt|plain|plaintext|output|)$/i;

const words = (text) => text.split(/\s+/);
const MATHML_ATTRIBUTES = words(`accent accentunder columnalign data-style depth display displaystyle fence form height
  largeop linethickness lspace mathvariant maxsize minsize movablelimits notation rspace scriptlevel separator stretchy
  symmetric voffset width`);
const ALLOWED = {
  ALLOWED_TAGS: words(`span math menclose mfrac mi mmultiscripts mn mo mover mpadded mphantom mprescripts mroot mrow
    mspace msqrt mstyle msub msubsup msup mtable mtd mtext mtr munder munderover none`),
  ALLOWED_ATTR: ["class", ...MATHML_ATTRIBUTES],
  ADD_URI_SAFE_ATTR: ["data-style"],
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};
/** The styles that boxes, a matrix's lines, spacing and bold text need. None can name a URL. */
const STYLES = /^((border|padding)(-(top|right|bottom|left))?|margin-left|font-(style|weight)|math-depth|width)$/;

/** @typedef {{library: "highlighter" | "temml", source: string, language?: string, display?: boolean}} Piece */

let runtime, purifier;
/** @type {Worker | undefined} */
let worker;
let isWorking = false;
/** @type {Map<HTMLElement, Piece>} */
const waiting = new Map();
/** @type {Map<string, DocumentFragment | null>} A streamed block is made anew for each token, and must not flicker. */
const remembered = new Map();
/** @type {Piece | undefined} */
let latestCode;
const unavailable = new Set();
const stored = new Set();

const keyOf = (piece) => JSON.stringify(piece);
const urlOf = (library) => new URL(`../${runtime[library]}`, import.meta.url).href;

/** Defines the two elements. `siteRuntime` is the `runtime` of site.json, and `dompurify` is that library. */
export function defineTypesetting(siteRuntime, dompurify) {
  [runtime, purifier] = [siteRuntime, dompurify];
  define("pyweb-math", ({ textContent }) => {
    const { tex, display } = readFormula(textContent);
    return { library: "temml", source: tex, display };
  });
  define("pyweb-code", ({ textContent, parentElement }) => {
    const language = parentElement.className.replace("language-", "");
    return PLAIN.test(language) ? undefined : { library: "highlighter", source: textContent, language };
  });
}

function define(name, pieceOf) {
  class Typeset extends HTMLElement {
    /** @type {Piece | undefined} */
    #piece;

    connectedCallback() {
      this.#piece ??= pieceOf(this);
      if (!this.#piece) return;
      this.classList.toggle("display", Boolean(this.#piece.display));
      if (show(this, this.#piece)) return;
      // Code that is still being written keeps the colours of its earlier part.
      if (extendsLatestCode(this.#piece)) show(this, latestCode, this.#piece.source.slice(latestCode.source.length));
      waiting.set(this, this.#piece);
      if (!isWorking) work();
    }

    disconnectedCallback() {
      waiting.delete(this);
    }
  }
  customElements.define(name, Typeset);
}

const extendsLatestCode = ({ language, source }) =>
  latestCode?.language === language && language && source.startsWith(latestCode.source);

/** @returns {boolean} whether the piece's result is known */
function show(element, piece, rest = "") {
  const result = remembered.get(keyOf(piece));
  if (result) element.replaceChildren(result.cloneNode(true), rest);
  return result !== undefined;
}

async function work() {
  isWorking = true;
  for (const [element, piece] of waiting) {
    if (!remembered.has(keyOf(piece)) && !unavailable.has(piece.library)) await typeset(piece);
    if (waiting.delete(element)) keepingEndInSight(element, () => show(element, piece));
  }
  isWorking = false;
}

async function typeset(piece) {
  const { state, markup } = await askWorker(piece);
  if (state !== "done") {
    // A worker never tries a failed import again, so it is replaced then too.
    worker.terminate();
    worker = undefined;
  }
  if (state === "unavailable") {
    unavailable.add(piece.library);
    setTimeout(() => unavailable.delete(piece.library), RETRY_MS);
    return;
  }
  storeForOffline(piece.library);
  if (extendsLatestCode(piece)) remembered.delete(keyOf(latestCode));
  if (piece.language) latestCode = piece;
  if (remembered.size >= MOST_REMEMBERED) remembered.delete(remembered.keys().next().value);
  remembered.set(keyOf(piece), markup && markup.length <= LONGEST_MARKUP ? sanitized(markup) : null);
}

/** @returns {Promise<{state: "done" | "unavailable" | "too slow", markup?: string}>} */
function askWorker(piece) {
  let timer;
  worker ??= new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  return new Promise((resolve) => {
    worker.onerror = () => resolve({ state: "unavailable" });
    worker.onmessage = ({ data }) => {
      if (data.state === "started") timer = setTimeout(resolve, PATIENCE_MS, { state: "too slow" });
      else resolve(data);
    };
    worker.postMessage({ ...piece, url: urlOf(piece.library) });
  }).finally(() => clearTimeout(timer));
}

function sanitized(markup) {
  const fragment = document.importNode(purifier.sanitize(markup, ALLOWED), true);
  for (const element of fragment.querySelectorAll("[data-style]")) {
    for (const declaration of element.dataset.style.split(";")) {
      const [property, value] = declaration.split(":").map((part) => part.trim());
      if (STYLES.test(property)) element.style.setProperty(property, value);
    }
    delete element.dataset.style;
  }
  const formula = fragment.querySelector("math");
  formula?.replaceWith(...unbreakableParts(formula));
  return fragment;
}

/** Chromium never breaks a line inside <math>. Temml starts a new child wherever TeX would allow a break. */
function unbreakableParts(formula) {
  const all = [...formula.children];
  const parts = all.every(({ localName }) => localName === "mrow") ? all.map((row) => [row]) : [all];
  return parts.map((children) => {
    const box = document.createElement("span");
    box.appendChild(formula.cloneNode()).append(...children);
    return box;
  });
}

/** A formula is taller than its source, which must not push the end of a conversation out of sight. */
function keepingEndInSight(element, change) {
  const atEnd = [];
  for (let box = element.parentElement; box; box = box.parentElement) {
    if (box.scrollTop > 0 && box.scrollHeight - box.scrollTop - box.clientHeight < 2) atEnd.push(box);
  }
  change();
  for (const box of atEnd) box.scrollTop = box.scrollHeight;
}

/** The service worker stores these libraries only when told to. On a first visit, it does not see them load. */
async function storeForOffline(library) {
  if (stored.has(library)) return;
  stored.add(library);
  (await navigator.serviceWorker?.ready)?.active.postMessage({ used: runtime[library] });
}
