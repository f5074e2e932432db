// Finds TeX formulas in text, and tells them from prices and a shell's variables.

/** A formula holds no backtick, blank line or closing delimiter. An unclosed one is given up after 4,000 characters. */
const BODY = String.raw`(?:[^\\$\x60\n]|\\[^\])]|\n(?![ \t]*\n)){1,4000}?`;
const DISPLAYED = String.raw`\$\$(?:${BODY})\$\$|\\\[${BODY}\\\]`;
const ON_OWN_LINES = new RegExp(String.raw`^ {0,3}(?:${DISPLAYED})[ \t]*(?=\n|$)`);
const IN_A_LINE = new RegExp(String.raw`^(?:${DISPLAYED}|\\\(${BODY}\\\)|\$${BODY}\$)`);
const SIGN_OF_MATHS = /\\[a-z]|[_^=+<>]/i;

export const OPENS_DISPLAY = /\n {0,3}(\$\$|\\\[)/;

/** @returns {{tex: string, display: boolean}} the parts of a formula that has its delimiters */
export function readFormula(formula) {
  const display = /^(\$\$|\\\[)/.test(formula);
  const delimiter = display || formula.startsWith("\\") ? 2 : 1;
  return { tex: formula.slice(delimiter, -delimiter), display };
}

/** @returns {string | undefined} the formula with which `source` begins, if it has its lines to itself */
export function displayedFormula(source) {
  const formula = ON_OWN_LINES.exec(source)?.[0];
  return formula && isMaths(formula.trim(), "", "") ? formula : undefined;
}

/** @returns {string | undefined} the formula with which `source` begins, after the character `before` */
export function inlineFormula(source, before) {
  const formula = IN_A_LINE.exec(source)?.[0];
  return formula && isMaths(formula, before, source.slice(formula.length, formula.length + 3)) ? formula : undefined;
}

function isMaths(formula, before, after) {
  const { tex, display } = readFormula(formula);
  if (formula.startsWith("\\(")) return true;
  // \[1\] and \[see above\] are escaped brackets.
  if (formula.startsWith("\\[")) return !/^[\p{L}\d][\p{L}\d ,.]*$/u.test(tex);
  // What lies between two prices is the end of a clause, as in "($$) or ($$)", or words, as in "$5 or 6$".
  if (/^[),;]/.test(tex)) return false;
  if (!SIGN_OF_MATHS.test(tex) && /\s\(?[a-z]{2,}\s|[^\P{L}\p{sc=Latin}\p{sc=Greek}]/u.test(tex)) return false;
  if (display) return true;
  // US$5, $5-$10, $HOME/$USER and ${a}/${b} are not formulas, but "$n$th" is.
  if (tex.includes("\n") || /[A-Za-z\d]/.test(before) || /^(?!th\b)[A-Za-z\d({$]/.test(after)) return false;
  const [opensLoosely, closesLoosely] = [/^\s/.test(tex), /\s$/.test(tex)];
  if (!opensLoosely && !closesLoosely) return true;
  // Some models write "$ x^2 $", but "$ 5 + $ 6" is a sum of prices.
  const isFormula = SIGN_OF_MATHS.test(tex) || /^ [a-z](\(.\))? $/i.test(tex);
  return opensLoosely && closesLoosely && isFormula && !/^ \d/.test(after);
}
