// The Markdown that models write, as rules for the marked library.
//
// A model mixes Markdown with formulas, paths and names, and escapes none of them. Standard Markdown would turn 2*3*4
// into 234. So punctuation counts as markup only where it is unlikely to be anything else, and otherwise it is shown.

import { displayedFormula, inlineFormula, OPENS_DISPLAY } from "./formulas.js";

export const SAFE_LINK = /^(https?:\/\/|mailto:)/i;

/** A letter or a digit, unless it is of a script in which a word touches its neighbours. */
const WORD = /(?![\p{sc=Han}\p{scx=Hira}\p{scx=Kana}\p{sc=Hangul}\p{sc=Thai}])[\p{L}\p{N}]/u;
const ALPHANUMERIC = /[\p{L}\p{N}]/u;
/** The escapes that Markdown has a use for. Others, such as `\.` and `\{`, come from regular expressions and TeX. */
const ESCAPE = /^\\([\\`*_~$#|<>&!+\]-]|\[(?!\s))/;
/** A word in which a backslash comes before a letter or a digit, which no escape does. */
const UNESCAPED = /^\S{0,200}?\\[\p{L}\p{N}]/u;
/** Bold that ends in punctuation. One that began with a digit or a lone Latin letter would be an exponent. */
const PUNCTUATED_BOLD = /^\*\*(?![\s\d]|[a-z]\b)([^*\n]{1,200}[:：。！？、，；”」』》）】])\*\*/i;
const LANGUAGE = /^[\w#+.-]*$/;

const escaped = (text) => text.replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);
const literal = (raw) => ({ type: "text", raw, text: escaped(raw), escaped: true });

/**
 * @param {object} standard the prototype of marked's Tokenizer
 * @returns {object} an extension for marked. In one, a method that returns false leaves the work to marked's own.
 */
export function syntax(standard) {
  const emphasis = guarded(standard.emStrong, isEmphasis);
  return {
    breaks: true,
    // marked tries the last of these first.
    extensions: [displayedFormulas, backslashes, inlineFormulas],
    tokenizer: {
      // These never match, so HTML is read as ordinary text.
      html: () => undefined,
      tag: () => undefined,
      emStrong(source, masked, previous) {
        return punctuatedBold(source, masked, this.lexer) ?? emphasis.call(this, source, masked, previous);
      },
      del: guarded(standard.del, isStrikethrough),
      // ">5" and ">= 5" are comparisons.
      blockquote: (source) => (/^ *>[\d=]/.test(source) ? undefined : false),
      lheading(source) {
        const heading = standard.lheading.call(this, source);
        // A line of "=" in a formula does not underline what is above it.
        return heading && OPENS_DISPLAY.test(heading.raw) ? undefined : heading;
      },
      table(source) {
        const table = standard.table.call(this, source);
        if (!table) return undefined;
        const rows = table.raw.split("\n").map((row, index) => (index < 2 ? row : fitted(row, table.header.length)));
        return { ...standard.table.call(this, rows.join("\n")), raw: table.raw };
      },
    },
    renderer: {
      image: ({ raw }) => escaped(raw),
      link({ href, raw, text }) {
        if (!SAFE_LINK.test(href)) return escaped(raw);
        // A citation or an index, as in [1], [1][2] and a[i][1], keeps its brackets and all its numbers.
        const isCitation = raw.endsWith("]") && !/\p{L}{2}/u.test(text);
        return isCitation ? `<a href="${escaped(href)}">${escaped(raw)}</a>` : false;
      },
      // Models write their list of sources as link definitions, which Markdown hides.
      def({ raw, href }) {
        const line = escaped(raw.trim());
        return `<p>${SAFE_LINK.test(href) ? `<a href="${escaped(href)}">${line}</a>` : line}</p>`;
      },
      checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
      list({ ordered, items }) {
        if (!ordered) return false;
        // Each item keeps the number that it was given, unless all are "1.", which asks for counting.
        const numbers = items.map(({ raw }) => parseInt(raw, 10));
        const counts = numbers.every((number) => number === 1);
        const item = ({ tokens }, index) =>
          `<li value="${counts ? index + 1 : numbers[index]}">${this.parser.parse(tokens)}</li>`;
        const wide = numbers.some((number) => number > 99) ? ' class="wide"' : "";
        return `<ol start="${numbers[0]}"${wide}>${items.map(item).join("")}</ol>`;
      },
      code({ text, lang = "" }) {
        const [first] = lang.split(/\s/);
        const language = LANGUAGE.test(first) ? first : "";
        // A model may put a file's name, or the first line of the code, after the fence.
        const rest = lang.slice(language.length).trim();
        const attribute = language && ` class="language-${language}"`;
        const code = `<pre><code${attribute}><pyweb-code>${escaped(text)}</pyweb-code>\n</code></pre>`;
        return rest ? `<p><code>${escaped(rest)}</code></p>${code}` : code;
      },
    },
  };
}

/** Wraps one of marked's tokenizers for a span between delimiters, so that it matches only if `isMarkup` agrees. */
function guarded(tokenize, isMarkup) {
  return function (source, masked, previous) {
    // The span's inside is read only once it is accepted, or nested spans would take exponential time.
    const { lexer } = this;
    this.lexer = { inlineTokens: () => [] };
    const span = tokenize.call(this, source, masked, previous);
    this.lexer = lexer;
    if (!span) return undefined;
    const before = masked[masked.length - source.length - 1] ?? "";
    const after = source.slice(span.raw.length, span.raw.length + 2);
    if (isMarkup(span, before, after)) return { ...span, tokens: lexer.inlineTokens(span.text) };
    return literal(source.match(/^(.)\1*/)[0]);
  };
}

function isEmphasis({ type, raw, text }, before, after) {
  // Paths and patterns: src/*/a/*.js, C:\_a\_, _config_.yml
  if (!raw.startsWith("**") && (/[/\\]/.test(before) || /^(\.\w|[/\\]\S|[{}^])/.test(after))) return false;
  // Names: __init__, __FILE__, self._a_
  if (raw.startsWith("_") && (before === "." || /^__([a-z\d_]+|[A-Z\d_]+)__$/.test(raw))) return false;
  const next = after.charAt(0);
  if (type === "em" && !raw.startsWith("***")) {
    // Products and wildcards: 2*3*4, (a)*(b)*(c), *.txt,*.md, COUNT(*), SUM(*)
    const isOperator = ALPHANUMERIC.test(before + next) || /[)\]]/.test(before);
    return !isOperator && !/^([,;)\]/\\]|\.(?!\.))|[([/\\]$/.test(text);
  }
  // Bold may be a part of a word, as in **H**yper**T**ext, but not of a power, as in x**2 + y**2.
  if (WORD.test(before + next) || before === ")") return /^\p{L}+$/u.test(text) && !/\d/.test(before + next);
  return !/^\/.*\/$/.test(text); // **/build/**
}

/** Standard Markdown refuses bold whose punctuation touches a word, as in **Note:**this. In Chinese, all of it does. */
function punctuatedBold(source, masked, lexer) {
  const start = masked.length - source.length;
  const [, inside] = PUNCTUATED_BOLD.exec(masked.slice(start)) ?? [];
  if (!inside || WORD.test(masked[start - 1] ?? "")) return undefined;
  const raw = source.slice(0, inside.length + 4);
  const text = raw.slice(2, -2);
  return { type: "strong", raw, text, tokens: lexer.inlineTokens(text) };
}

/** One tilde makes a range or means "about", as in 20~30, and so may two between numbers. */
const isStrikethrough = ({ raw }, before, after) => raw.startsWith("~~") && !/\w/.test(before + after.charAt(0));

/** Escapes the bars that would give a table's row more cells than its header, since marked drops such cells. */
function fitted(row, columns) {
  const bars = /(?<!\\)\|/g;
  const inner = row.trim().replace(/^\||(?<!\\)\|$/g, "");
  if (inner.split(bars).length <= columns) return row;
  // Bars in code or in a formula are the likeliest to be text. Any others that are too many join the last cell.
  const cells = inner.replace(/`[^`]+`|\$\S[^$]*(?<!\s)\$|\\\([^\n]{1,200}?\\\)/g, (span) => span.replace(bars, "\\|"));
  let count = 0;
  return `|${cells.replace(bars, () => (++count < columns ? "|" : "\\|"))}|`;
}

/** The paragraphs and spans, by their lists of tokens, in which a backslash was found to be text, as in a path. */
const unescaped = new WeakSet();

const backslashes = {
  name: "backslash",
  level: "inline",
  tokenizer(source, tokens) {
    if (source[0] !== "\\") return undefined;
    const before = tokens.at(-1)?.raw.slice(-3) ?? "";
    if (UNESCAPED.test(source) || /(\b[A-Za-z]:|(^|[\s.])\.)$/.test(before)) unescaped.add(tokens);
    if (unescaped.has(tokens)) return literal(source.match(/^\\[\\*_~]*/)[0]);
    const endsNumber = source[1] === "." && /\d$/.test(before); // "1\." starts no list.
    return ESCAPE.test(source) || endsNumber ? undefined : literal("\\");
  },
};

const formulaElement = ({ raw }) => `<pyweb-math>${escaped(raw.trim())}</pyweb-math>`;

/** A formula on lines of its own is found before its lines can be taken for lists or headings. */
const displayedFormulas = {
  name: "displayedFormula",
  level: "block",
  start(source) {
    const [paragraph] = source.split("\n\n", 1);
    const opening = OPENS_DISPLAY.exec(paragraph);
    return opening && displayedFormula(source.slice(opening.index + 1)) ? opening.index : undefined;
  },
  tokenizer(source) {
    const raw = displayedFormula(source);
    return raw && { type: "displayedFormula", raw };
  },
  renderer: (token) => `<p>${formulaElement(token)}</p>`,
};

const inlineFormulas = {
  name: "inlineFormula",
  level: "inline",
  start: (source) => source.indexOf("$"),
  tokenizer(source, tokens) {
    const raw = inlineFormula(source, tokens.at(-1)?.raw.at(-1) ?? "");
    if (raw) return { type: "inlineFormula", raw };
    return source.startsWith("$$") ? literal("$$") : undefined;
  },
  renderer: formulaElement,
};
