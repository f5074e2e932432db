// Renders a model's Markdown. HTML, images, and links other than web and mail ones stay text, and the
// sanitizer then drops whatever might have slipped past, so a reply can neither run nor fetch anything.

const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
const TAGS = "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul";
const ALLOWED = {
  ALLOWED_TAGS: TAGS.split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: SAFE_LINK,
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

/** @type {((text: string) => DocumentFragment) | undefined} */
let render;

const escaped = (text) => text.replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);

/**
 * Loads the Markdown libraries, then fires `markdown` on the window. Until then, replies are shown as plain text.
 * @param {import("./python.js").Site} site
 */
export async function loadMarkdown({ runtime }) {
  if (render) return;
  const [{ Marked }, { default: purifier }] = await Promise.all(
    [runtime.marked, runtime.dompurify].map((path) => import(new URL(path, import.meta.url))),
  );
  const marked = new Marked({
    breaks: true,
    // These tokenizers never match, so HTML is read as ordinary text.
    tokenizer: { html: () => undefined, tag: () => undefined },
    renderer: {
      image: ({ raw }) => escaped(raw),
      // Returning false selects marked's default rendering.
      link: ({ href, raw }) => (SAFE_LINK.test(href) ? false : escaped(raw)),
      checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    },
  });
  render = (text) => purifier.sanitize(marked.parse(text), ALLOWED);
  dispatchEvent(new Event("markdown"));
}

/**
 * @param {string} text
 * @returns {Element[]} its blocks
 */
export function markdownBlocks(text) {
  try {
    if (render) return [...render(text).children];
  } catch (error) {
    // Thousands of nested quotes overflow the stack.
    console.warn("This reply is shown as plain text:", error);
  }
  return text ? [Object.assign(document.createElement("p"), { className: "plain", textContent: text })] : [];
}
