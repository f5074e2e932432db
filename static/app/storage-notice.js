// Tells the visitor how much a script has saved through `pyweb.storage()`, and lets them delete it.

import { bytes, number } from "../amounts.js";
import { make } from "../dom.js";
import { endPython, listen } from "./client.js";
import { clearSavedFiles, savedFiles } from "./saved-files.js";

/** @returns {HTMLElement} hidden while nothing is saved */
export function storageNotice() {
  const text = make("span", {});
  const clear = make("button", { type: "button", className: "quiet", textContent: "Clear saved files" });
  const notice = make("p", { className: "saved row", hidden: true }, text, clear);

  async function draw() {
    // Where the browser blocks storage nothing is saved, and `pyweb.storage()` says why.
    const { count, size } = await savedFiles().catch(() => ({ count: 0 }));
    notice.hidden = !count;
    if (count) text.textContent = `This app has saved ${number(count)} file${count > 1 ? "s" : ""} (${bytes(size)}).`;
  }

  clear.onclick = async () => {
    if (!confirm("Delete the files that this app has saved in this browser?")) return;
    // The script may hold their contents in its variables too, and would write them back.
    endPython("The saved files were cleared, so Python was restarted; try again.");
    await clearSavedFiles();
    await draw();
  };
  listen({ onSaved: draw });
  addEventListener("focus", draw); // Another tab may have changed them.
  draw();
  return notice;
}
