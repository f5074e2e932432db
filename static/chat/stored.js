// The dialog that lists the models kept in this browser, and deletes them.

import { bytes } from "../amounts.js";
import { make } from "../dom.js";
import { deleteStored, listStored } from "../storage.js";
import { byId, iconButton } from "./dom.js";
import { closeDrawer } from "./sidebar.js";

const [dialog, total, deleteAll] = ["storage", "stored-total", "delete-stored"].map(byId);

/** @param {Promise<unknown>} [change] */
async function drawAfter(change) {
  try {
    await change;
    const packs = await listStored();
    byId("stored").replaceChildren(...packs.map(row));
    const sum = packs.reduce((sum, pack) => sum + pack.bytes, 0);
    total.textContent = packs.length ? `Models take ${bytes(sum)} in all.` : "No model is stored.";
    deleteAll.disabled = !packs.length;
  } catch (error) {
    total.textContent = `The browser's storage cannot be used: ${error.message}`;
  }
  if (change) dialog.querySelector(".primary").focus();
}

/** @param {{name: string, url: string, bytes: number}} pack */
function row(pack) {
  const remove = iconButton("delete", "Delete", () => drawAfter(deleteStored(pack.url)));
  remove.ariaDescription = pack.name;
  return make("li", {}, make("span", {}, pack.name), make("span", { className: "hint" }, bytes(pack.bytes)), remove);
}

byId("open-storage").onclick = async () => {
  await drawAfter();
  closeDrawer();
  dialog.showModal();
};
deleteAll.onclick = () => drawAfter(deleteStored());
