// The open conversation: switching to it, asking, editing and regenerating, and saving as it goes.

import { loadMarkdown } from "../markdown.js";
import { readSite } from "../python.js";
import { askToPersist } from "../storage.js";
import { chooseAnswer, everyAnswer } from "./alternatives.js";
import { writeAnswer } from "./answer.js";
import * as archive from "./archive.js";
import { drawComposer, focusBox, giveBack, onQuestion, swapDraft } from "./composer.js";
import { newId } from "./database.js";
import { byId, throttled } from "./dom.js";
import { Log } from "./log.js";
import { actionError, reportAction, warn } from "./notices.js";
import { recall, remember } from "./preferences.js";
import * as session from "./session.js";
import { Sidebar } from "./sidebar.js";
import { showView } from "./tabs.js";

/** @typedef {import("./format.js").Message} Message */
/** @typedef {import("./format.js").Conversation} Conversation */

const DRAW_EVERY_MS = 50;
const SAVE_EVERY_MS = 1000;
const TITLE_LENGTH = 60;
const ELSEWHERE = { text: "Being answered in another tab", done: null, total: null };

const system = byId("system");
const log = new Log(askAgain, choose);
const sidebar = new Sidebar({ current: () => conversation, open });
/** @type {WeakMap<Conversation, {draft: import("./composer.js").Draft, error: string}>} of the chats not shown */
const setAside = new WeakMap();

/** @type {Conversation} The new chat. It stays the same one, with its draft, until a question is asked in it. */
let blank = newConversation();
let conversation = blank;
let archiveIsLoaded = false;
/** @type {import("./log.js").Streaming | undefined} */
let streaming;
/** Settles when that answer has ended. */
let answering = Promise.resolve();

export async function startChat() {
  await archive.load().catch((error) => warn(`Saved chats cannot be read: ${error.message}`));
  archiveIsLoaded = true;
  // What was typed while the chats were being read belongs to the one that the address names.
  conversation = savedOrBlank(location.hash.slice(1));
  show(conversation);
  // Saved answers should be readable even where no model can load. The session reports a failure.
  if (archive.entries().length) readSite().then(loadMarkdown).catch(console.warn);
}

function newConversation() {
  return { id: newId(), title: "", updated: "", system: "", messages: [] };
}

function savedOrBlank(id) {
  if (blank.messages.length) blank = newConversation();
  blank.system = recall("system") ?? "";
  return archive.find(id)?.conversation ?? blank;
}

/** @param {string} [id] the saved conversation to open; without it, the new chat */
async function open(id, isNewStep = true) {
  if (id !== conversation.id) {
    if (streaming) session.stop();
    await answering;
    const next = savedOrBlank(id);
    if (isNewStep && next !== conversation) history.pushState(null, "");
    show(next);
  }
  showView("chat");
  log.scrollToEnd();
  focusBox();
}

/** @param {Conversation} next */
function show(next) {
  if (next !== conversation) {
    const { draft, error = "" } = setAside.get(next) ?? {};
    setAside.set(conversation, { draft: swapDraft(draft), error: actionError() });
    reportAction(error);
  }
  conversation = next;
  draw();
  drawPlace();
  log.scrollToEnd();
}

const isListed = () => archive.find(conversation.id)?.conversation === conversation;
const isBusyElsewhere = () => Boolean(archive.find(conversation.id)?.otherLock);

function draw() {
  const { messages } = conversation;
  const canAsk = archiveIsLoaded && session.state === "ready" && !isBusyElsewhere();
  const elsewhere = isBusyElsewhere() ? { message: messages.at(-1), status: ELSEWHERE } : undefined;
  log.draw(messages, canAsk, streaming ?? elsewhere);
  drawComposer(canAsk);
  if (system.value !== conversation.system) system.value = conversation.system;
  system.disabled = isBusyElsewhere();
  drawTitle();
}

function drawTitle() {
  const { title, about, script } = session.features;
  document.title = conversation.messages.length ? `${conversation.title} · ${title}` : title;
  if (!script) return;
  byId("title").textContent = title;
  byId("brand-name").textContent = "Chats";
  byId("about").textContent = about || "This app runs on this device.";
}

/** Puts the conversation's id in the URL, so that a reload and Back come back to it. */
function drawPlace() {
  const address = location.pathname + location.search + (conversation.messages.length ? `#${conversation.id}` : "");
  if (new URL(address, location).href !== location.href) history.replaceState(null, "", address);
  sidebar.draw();
}

function save() {
  if (!isListed()) return;
  conversation.updated = new Date().toISOString();
  archive.save(conversation);
}

const drawSoon = throttled(() => streaming && log.drawStreaming(streaming), DRAW_EVERY_MS);
const saveSoon = throttled(() => streaming && save(), SAVE_EVERY_MS);

/** @param {Message} question */
function titleFor({ content, attachments = [] }) {
  const text = content.trim() || attachments.map(({ name }) => name).join(", ");
  return [...text.replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("");
}

/**
 * @param {Message[]} prompt the conversation up to the question to answer
 * @param {import("./composer.js").Draft} [typed] what returns to the box if there is no answer
 */
async function ask(prompt, typed) {
  const original = conversation;
  const { messages: previous, title } = original;
  const [question, replaced] = previous.slice(prompt.length - 1);
  const message = { role: "assistant", content: "", model: session.info.name };
  // Editing an earlier question would erase the turns after it, so that happens in a copy.
  const isCopy = previous.length > prompt.length + 1 || replaced?.role === "user";
  if (isCopy) {
    conversation = { ...original, id: newId(), title: archive.titleOfCopy(title) };
    prompt = prompt.map((each) => ({ ...each }));
    prompt.at(-1).edited_from = original.id;
    history.pushState(null, "");
  } else if (question && replaced) {
    message.alternatives = everyAnswer(question, replaced);
  }
  if (prompt.length === 1 && (!question || titleFor(question) !== titleFor(prompt[0]))) {
    conversation.title = titleFor(prompt[0]);
  }

  Object.assign(conversation, { messages: [...prompt, message], updated: new Date().toISOString() });
  streaming = { message };
  const endAnswer = archive.beginAnswer(conversation);
  askToPersist().then((agreed) => (byId("impermanent").hidden = agreed));
  const writing = writeAnswer(conversation.system, prompt, streaming, () => (drawSoon(), saveSoon()));
  drawPlace();
  log.scrollToEnd();
  focusBox();
  await writing;
  streaming = undefined;

  const isEmpty = !message.content && !message.reasoning_content;
  // What a script wrote before it failed may explain the failure. A model's half answer would only mislead.
  const failed = message.finish_reason === "error" && (isEmpty || !session.features.script);
  const stoppedAtOnce = message.finish_reason === "cancelled" && isEmpty && replaced && !typed;
  if (!isListed()) {
    leaveDeleted();
  } else if (failed || stoppedAtOnce) {
    if (isCopy || !previous.length) archive.remove(conversation.id);
    conversation = Object.assign(original, { messages: previous, title });
    if (typed) giveBack(typed);
  }
  save();
  endAnswer();
  draw();
  drawPlace();
}

/** @type {(message: Message, content?: string) => void} Regenerates an answer, or asks a question with new content. */
function askAgain(message, content) {
  const before = conversation.messages.slice(0, conversation.messages.indexOf(message));
  answering = content === undefined ? ask(before) : ask([...before, { ...message, content }], { content });
}

/** @type {(answer: Message, position: number) => void} */
function choose(answer, position) {
  if (isBusyElsewhere()) return;
  const { messages } = conversation;
  chooseAnswer(messages[messages.indexOf(answer) - 1] ?? { content: "" }, answer, position);
  save();
  draw();
}

/** Goes from a conversation that another tab has deleted to the new chat, and takes along what was being typed. */
function leaveDeleted() {
  const draft = swapDraft();
  show(savedOrBlank());
  giveBack(draft);
  warn("That chat was deleted in another tab.");
}

archive.onChange(() => {
  if (!archiveIsLoaded) return;
  const edits = log.openEdits();
  if (conversation.messages.length && !isListed()) {
    if (streaming) session.stop();
    else leaveDeleted();
  }
  draw();
  drawPlace();
  for (const box of edits) if (!box.isConnected) giveBack({ content: box.value });
});
session.onState(draw);
onQuestion((typed) => (answering = ask([...conversation.messages, { role: "user", ...typed }], typed)));
byId("new-chat").onclick = () => open();
system.oninput = () => {
  conversation.system = system.value;
  remember("system", system.value);
  save();
};
addEventListener("hashchange", () => open(location.hash.slice(1), false));
addEventListener("markdown", () => {
  log.forget();
  draw();
});
