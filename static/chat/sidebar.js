// The list of saved conversations, with their buttons for export, import and deleting.

import { make } from "../dom.js";
import * as archive from "./archive.js";
import { arrange, byId, iconButton } from "./dom.js";
import { saveFile } from "./files.js";
import { reportAction, setStatus, warn, withdraw } from "./notices.js";
import { exportFile, importFile } from "./transfer.js";
import { counted } from "./units.js";

/** @typedef {import("./format.js").Conversation} Conversation */

const NOT_SAVED =
  "This chat cannot be saved: the browser's storage is full or blocked. Export it, or delete older chats to make room.";

const drawer = byId("sidebar");
const titleOf = ({ conversation }) => (conversation ? conversation.title || "Untitled" : "Unreadable chat");

export class Sidebar {
  #chat;
  /** @type {Map<string, HTMLLIElement>} Rows outlast a redraw, so that they keep the focus. */
  #rows = new Map();
  #unsaved = 0;

  /** @param {{current: () => Conversation, open: (id?: string) => Promise<void>}} chat */
  constructor(chat) {
    this.#chat = chat;
    const picker = byId("import-file");
    byId("export-all").onclick = () => this.#exportAll();
    byId("import").onclick = () => picker.click();
    picker.onchange = () => {
      this.#import(picker.files[0]);
      picker.value = "";
    };
  }

  draw() {
    const entries = archive.entries();
    this.#rows = new Map(entries.map(({ id }) => [id, this.#rows.get(id) ?? this.#makeRow(id)]));
    for (const entry of entries) this.#updateRow(entry);
    arrange(byId("chats"), [...this.#rows.values()]);
    byId("no-chats").hidden = entries.length > 0;
    byId("export-all").disabled = entries.length === 0;

    const unsaved = entries.filter(({ failed }) => failed).length;
    if (unsaved > this.#unsaved) warn(NOT_SAVED);
    if (!unsaved) withdraw(NOT_SAVED);
    this.#unsaved = unsaved;
  }

  #makeRow(id) {
    const link = make("a", { href: `#${id}`, dir: "auto" });
    link.onclick = async (event) => {
      if (event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      closeDrawer();
      const { conversation, problem } = archive.find(id);
      if (conversation) await this.#chat.open(id);
      else reportAction(`This chat cannot be opened: ${problem}. It is kept as it is, and you can export it.`);
    };
    const save = () => {
      const [name, { conversation, text }] = [`pyweb-chat-${id}.json`, archive.find(id)];
      return conversation ? this.#export(name, [conversation]) : saveFile(name, text);
    };
    const buttons = [iconButton("export", "Export", save), iconButton("delete", "Delete", () => this.#delete(id))];
    return make("li", {}, link, make("span", { className: "unsaved" }, "Not saved"), ...buttons);
  }

  /** @param {import("./archive.js").Entry} entry */
  #updateRow(entry) {
    const row = this.#rows.get(entry.id);
    const [link, unsaved, ...buttons] = row.children;
    const title = titleOf(entry);
    if (link.title !== title) link.title = link.textContent = title;
    link.ariaCurrent = entry.conversation === this.#chat.current() ? "page" : null;
    unsaved.hidden = !entry.failed;
    for (const button of buttons) button.ariaDescription = title;
    row.className = entry.conversation ? "" : "unreadable";
  }

  async #delete(id) {
    if (!confirm(`Delete “${titleOf(archive.find(id))}”? This cannot be undone.`)) return;
    const row = this.#rows.get(id);
    const neighbour = row.nextSibling ?? row.previousSibling;
    if (id === this.#chat.current().id) await this.#chat.open();
    archive.remove(id).catch((error) => reportAction(`Cannot delete that chat: ${error.message}`));
    this.draw();
    neighbour?.firstChild.focus();
  }

  async #export(name, conversations) {
    try {
      await exportFile(name, conversations);
    } catch (error) {
      closeDrawer();
      reportAction(`Cannot export: ${error.message}.`);
    }
  }

  #exportAll() {
    const entries = archive.entries();
    const readable = entries.map(({ conversation }) => conversation).filter(Boolean);
    this.#export("pyweb-chats.json", readable);
    const others = entries.length - readable.length;
    if (others) warn(`The file leaves out ${counted(others, "unreadable chat")}; export each with its own button.`);
  }

  /** @param {File} file */
  async #import(file) {
    try {
      const count = await importFile(file);
      reportAction("");
      setStatus(count ? `Imported ${counted(count, "chat")}` : "That file holds no new chats");
    } catch (error) {
      closeDrawer();
      reportAction(`Cannot import ${file.name}: ${error.message}. Nothing was changed.`);
    }
  }
}

export function closeDrawer() {
  drawer.togglePopover(false);
}

// The shade beside the drawer is part of it (see frame.css), since a tap goes through a popover's own backdrop.
drawer.onclick = ({ target, offsetX }) => {
  if (target === drawer && offsetX > drawer.offsetWidth) closeDrawer();
};
