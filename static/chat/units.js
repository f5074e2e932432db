// Numbers as people read them.

/** @type {(value: number, digits?: number) => string} */
export const number = (value, digits = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} count */
export function bytes(count) {
  if (count >= 1e9) return `${number(count / 1e9, 2)} GB`;
  if (count >= 1e6) return `${number(count / 1e6, count < 1e7 ? 1 : 0)} MB`;
  return `${number(count / 1e3)} kB`;
}

/** @param {number} seconds */
export function timeLeft(seconds) {
  if (seconds >= 5400) return `${number(seconds / 3600, 1)} h left`;
  return seconds >= 90 ? `${Math.round(seconds / 60)} min left` : `${Math.ceil(seconds)} s left`;
}

/** @param {number} perSecond */
export const rate = (perSecond) => number(perSecond, perSecond < 100 ? 1 : 0);

/** @param {{tokens_per_second?: number, first_token_seconds?: number}} timing */
export function speed({ tokens_per_second, first_token_seconds }) {
  const parts = [];
  if (tokens_per_second) parts.push(`${rate(tokens_per_second)} tokens/s`);
  if (first_token_seconds) parts.push(`first token in ${number(first_token_seconds, 2)} s`);
  return parts.join(" · ");
}
