// Moves the focus somewhere useful when the element that has it is removed, hidden or disabled. A browser would drop
// it on the body, from where someone with a keyboard or a screen reader has to start again.

import { byId, isTouchScreen } from "./dom.js";

/** @type {Element | undefined} */
let focused;

const isUsable = (element) => element.isConnected && !element.disabled && !element.closest("[hidden]");

function rescue() {
  if (!focused || isUsable(focused) || ![focused, document.body].includes(document.activeElement)) return;
  // On a phone, focusing the box would bring up the keyboard.
  const places = ["retry", "agree", isTouchScreen() ? "log" : "box"].map(byId);
  const tab = document.querySelector("[role=tab][aria-selected=true]");
  [...places, tab].find(isUsable).focus({ preventScroll: true });
}

addEventListener("focusin", ({ target }) => (focused = target));
// If the element is still usable a moment later, the visitor has left it on purpose, as to select some text.
addEventListener("focusout", ({ target }) =>
  setTimeout(() => {
    if (focused === target && document.activeElement !== target && isUsable(target)) focused = undefined;
  }),
);
new MutationObserver(rescue).observe(document.body, {
  subtree: true,
  childList: true,
  attributeFilter: ["hidden", "disabled"],
});
