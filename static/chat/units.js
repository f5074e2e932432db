// Formats counts and speeds for display.

import { number } from "../amounts.js";

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} perSecond */
export const rate = (perSecond) => number(perSecond, perSecond < 100 ? 1 : 0);

/** @param {{tokens_per_second?: number, first_token_seconds?: number}} timing */
export function speed({ tokens_per_second, first_token_seconds }) {
  const parts = [];
  if (tokens_per_second) parts.push(`${rate(tokens_per_second)} tokens/s`);
  if (first_token_seconds) parts.push(`first token in ${number(first_token_seconds, 2)} s`);
  return parts.join(" · ");
}
