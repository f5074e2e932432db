// Shows the page's status, error and warnings.

import { make } from "../dom.js";
import { byId, iconButton } from "./dom.js";

/** @param {string} text */
export function setStatus(text) {
  byId("status").textContent = text;
}

/** Capitalizes the first word of an error, unless that may be a name. */
export const sentence = (text) => text.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1));

/** @param {string} text the error to show, or "" for none */
export function report(text) {
  byId("problem").hidden = !text;
  byId("problem-text").textContent = sentence(text);
}

const loadHasFailed = () => !byId("retry").hidden;

/** Like `report`, for something that the visitor did. The error of a failed load stays, with its Try again. */
export function reportAction(text) {
  if (!loadHasFailed()) report(text);
  else if (text) warn(text);
}

/** The error that is showing, unless it is that of a failed load. */
export const actionError = () => (loadHasFailed() ? "" : byId("problem-text").textContent);

const warningWith = (text) => [...byId("warnings").children].find((each) => each.textContent === text);

/** @param {string} text stays until it is dismissed or withdrawn */
export function warn(text) {
  if (warningWith(text)) return;
  const dismiss = iconButton("close", "Dismiss", () => withdraw(text));
  byId("warnings").append(make("div", { className: "notice" }, make("p", {}, text), dismiss));
}

/** @param {string} text a warning that no longer holds */
export function withdraw(text) {
  warningWith(text)?.remove();
}

byId("dismiss-problem").onclick = () => report("");
