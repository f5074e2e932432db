// The list of saved conversations, with export and import.

import { bytes } from "../amounts.js";
import * as archive from "./archive.js";
import { byId, iconButton, make, readText, saveFile } from "./dom.js";
import { encode } from "./format.js";
import { report, setStatus, warn } from "./notices.js";
import { counted } from "./units.js";

/** @typedef {import("./format.js").Conversation} Conversation */

/** Ten times localStorage's quota, which leaves room for an export's indentation and for UTF-16. */
const LARGEST_IMPORT = 50e6;

export class Sidebar {
  #chat;

  /** @param {{current: () => Conversation, open: (id?: string) => Promise<void>}} chat */
  constructor(chat) {
    this.#chat = chat;
    const picker = byId("import-file");
    byId("export-all").onclick = () => this.#exportAll();
    byId("import").onclick = () => picker.click();
    picker.onchange = async () => {
      await this.#import(picker.files[0]);
      picker.value = "";
    };
  }

  draw() {
    const entries = this.#entries();
    byId("chats").replaceChildren(...entries.map((entry) => this.#row(entry)));
    byId("no-chats").hidden = entries.length > 0;
    byId("export-all").disabled = entries.length === 0;
  }

  /** The open conversation as it is now, even where it could not be saved. */
  #entries() {
    const conversation = this.#chat.current();
    const entries = archive.entries();
    const saved = entries.find((entry) => entry.conversation?.id === conversation.id);
    if (saved) saved.conversation = conversation;
    else if (conversation.messages.length) entries.unshift({ id: conversation.id, conversation });
    return entries;
  }

  /** @param {import("./archive.js").Entry} entry */
  #row({ id, text, conversation, problem }) {
    const title = conversation ? conversation.title || "Untitled" : "Unreadable chat";
    const link = make("a", { href: `#${id}`, dir: "auto", title }, title);
    if (conversation === this.#chat.current()) link.ariaCurrent = "page";
    link.onclick = async (event) => {
      if (event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      closeDrawer();
      if (conversation) await this.#chat.open(id);
      else report(`This chat cannot be opened: ${problem}. It is kept as it is, and you can export it.`);
    };
    const save = () => saveFile(`pyweb-chat-${id}.json`, conversation ? encode([conversation], 2) : text);
    const buttons = [
      iconButton("export", "Export", save),
      iconButton("delete", "Delete", () => this.#delete(id, title)),
    ];
    for (const button of buttons) button.ariaDescription = title;
    return make("li", { className: conversation ? "" : "unreadable" }, link, ...buttons);
  }

  async #delete(id, title) {
    if (!confirm(`Delete “${title}”? This cannot be undone.`)) return;
    if (id === this.#chat.current().id) await this.#chat.open();
    archive.remove(id);
    this.draw();
    byId("import").focus();
  }

  #exportAll() {
    const entries = this.#entries();
    const readable = entries.map(({ conversation }) => conversation).filter(Boolean);
    saveFile("pyweb-chats.json", encode(readable, 2));
    const others = entries.length - readable.length;
    if (others) warn(`The file leaves out ${counted(others, "unreadable chat")}; export each with its own button.`);
  }

  /** @param {File} file */
  async #import(file) {
    try {
      if (file.size > LARGEST_IMPORT) throw new Error(`it is over ${bytes(LARGEST_IMPORT)}; import fewer chats`);
      const count = archive.importFile(await readText(file));
      report("");
      setStatus(count ? `Imported ${counted(count, "chat")}` : "That file holds no new chats");
      this.draw();
    } catch (error) {
      closeDrawer();
      report(`Cannot import ${file.name}: ${error.message}. Nothing was changed.`);
    }
  }
}

export function closeDrawer() {
  byId("sidebar").togglePopover(false);
}
