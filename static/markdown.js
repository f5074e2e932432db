// Renders a model's Markdown. HTML, images, and links other than web and mail ones stay text, and the
// sanitizer then drops whatever might have slipped past, so a reply can neither run nor fetch anything.

import { SAFE_LINK, syntax } from "./markdown/syntax.js";
import { defineTypesetting } from "./markdown/typesetting.js";

const TAGS = "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul";
const ALLOWED = {
  ALLOWED_TAGS: [...TAGS.split(" "), "pyweb-code", "pyweb-math"],
  ALLOWED_ATTR: ["align", "class", "href", "start", "value"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: SAFE_LINK,
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};
/** An ordinary answer takes milliseconds, but thousands of unmatched delimiters could take minutes. */
const PATIENCE_MS = 1000;
/** Until the tokenizers have been given this many characters in all, a delay is the machine's and not the text's. */
const LITTLE_WORK = 1_000_000;

/** @type {((text: string) => DocumentFragment) | undefined} */
let render;
/** @type {string | undefined} The last text that could not be rendered, which is not tried again as it grows. */
let failed;

/**
 * Loads the Markdown libraries, then fires `markdown` on the window. Until then, replies are shown as plain text.
 * @param {import("./python.js").Site} site
 */
export async function loadMarkdown({ runtime }) {
  const [{ Marked, Tokenizer }, { default: purifier }] = await Promise.all(
    [runtime.marked, runtime.dompurify].map((path) => import(new URL(path, import.meta.url))),
  );
  if (render) return;
  let deadline, work;
  // marked tries an extension's tokenizer before each token, so this one can end a parse that takes too long.
  const tokenizer = (rest) => {
    work += rest.length;
    if (work > LITTLE_WORK && performance.now() > deadline) throw new Error("it takes too long to render");
  };
  const watchdogs = ["block", "inline"].map((level) => ({ name: "watchdog", level, tokenizer }));
  const marked = new Marked(syntax(Tokenizer.prototype), { extensions: watchdogs });
  render = (text) => {
    [deadline, work] = [performance.now() + PATIENCE_MS, 0];
    return purifier.sanitize(marked.parse(text), ALLOWED);
  };
  defineTypesetting(runtime, purifier);
  dispatchEvent(new Event("markdown"));
}

/**
 * @param {string} text
 * @returns {Element[]} its blocks. Their code and formulas are typeset by themselves, once they are on the page.
 */
export function markdownBlocks(text) {
  try {
    if (render && !(failed && text.startsWith(failed))) return [...render(text).children];
  } catch (error) {
    // Besides the watchdog, thousands of nested quotes end here, by overflowing the stack.
    failed = text;
    console.warn("This reply is shown as plain text:", error);
  }
  return text ? [Object.assign(document.createElement("p"), { className: "plain", textContent: text })] : [];
}
