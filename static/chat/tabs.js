// Chat, Python and Benchmark, as tabs that the arrow keys move through.

import { byId } from "./dom.js";

/** @type {HTMLButtonElement[]} */
const tabs = [...byId("tabs").children];
const viewOf = (tab) => tab.getAttribute("aria-controls");

/** @param {string} view the id of the panel to show, which gets a `shown` event */
export function showView(view) {
  for (const tab of tabs) {
    const chosen = viewOf(tab) === view;
    tab.ariaSelected = String(chosen);
    tab.tabIndex = chosen ? 0 : -1;
    byId(viewOf(tab)).hidden = !chosen;
  }
  byId(view).dispatchEvent(new Event("shown"));
}

tabs.forEach((tab, index) => {
  tab.onclick = () => showView(viewOf(tab));
  tab.onkeydown = (event) => {
    const target = { ArrowLeft: index - 1, ArrowRight: (index + 1) % tabs.length, Home: 0, End: -1 }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    tabs.at(target).focus();
    tabs.at(target).click();
  };
});
showView("chat");
