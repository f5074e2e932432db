// Shows the page's status, error and warnings.

import { byId, iconButton, make } from "./dom.js";

/** @param {string} text */
export function setStatus(text) {
  byId("status").textContent = text;
}

/** @param {string} text the error to show, or "" for none */
export function report(text) {
  byId("problem").hidden = !text;
  byId("problem-text").textContent = text.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1));
}

/** @param {string} text stays until it is dismissed */
export function warn(text) {
  const warnings = byId("warnings");
  if ([...warnings.children].some((each) => each.textContent === text)) return;
  const dismiss = iconButton("close", "Dismiss", () => notice.remove());
  const notice = warnings.appendChild(make("div", { className: "notice" }, make("p", {}, text), dismiss));
}

byId("dismiss-problem").onclick = () => report("");
