// The open conversation: asking, stopping, editing and regenerating, and saving as it goes.

import { loadMarkdown } from "../markdown.js";
import { readSite } from "../python.js";
import * as archive from "./archive.js";
import { focusBox, giveBack, onQuestion } from "./composer.js";
import { byId, throttled } from "./dom.js";
import { Log } from "./log.js";
import { setStatus, warn } from "./notices.js";
import { recall, remember } from "./preferences.js";
import * as session from "./session.js";
import { samplerSettings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { showView } from "./tabs.js";
import { counted, speed } from "./units.js";

/** @typedef {import("./format.js").Message} Message */

const DRAW_EVERY_MS = 50;
const SAVE_EVERY_MS = 1000;
const TITLE_LENGTH = 60;

const system = byId("system");
const log = new Log(askAgain);
const sidebar = new Sidebar({ current: () => conversation, open });

/** @type {import("./format.js").Conversation} */
let conversation;
/** @type {Message | undefined} The answer that is being written. */
let streaming;
/** Settles when that answer has ended and is saved. */
let turn = Promise.resolve();

export function startChat() {
  show(location.hash.slice(1));
  // Saved answers should be readable even where no model can load. The session reports a failure.
  if (conversation.messages.length) readSite().then(loadMarkdown).catch(console.warn);
}

/** @param {string} [id] the saved conversation to open; without it, a new one starts */
async function open(id) {
  if (id !== conversation.id) {
    if (streaming) session.stop();
    await turn;
    show(id);
  }
  showView("chat");
  log.scrollToEnd();
  focusBox();
}

function show(id) {
  const saved = archive.entries().find((entry) => entry.id === id)?.conversation;
  conversation = saved ?? { id: archive.newId(), title: "", updated: "", system: recall("system") ?? "", messages: [] };
  system.value = conversation.system;
  draw();
  drawPlace();
  log.scrollToEnd();
}

/** Puts the conversation's id in the URL, so that a reload comes back to it. */
function drawPlace() {
  const begun = conversation.messages.length > 0;
  history.replaceState(null, "", begun ? `#${conversation.id}` : location.pathname + location.search);
  document.title = begun ? `${conversation.title} · pyweb` : "pyweb";
  sidebar.draw();
}

function draw() {
  log.draw(conversation.messages, session.state === "ready", streaming);
}

function save() {
  if (!conversation.messages.length) return;
  conversation.updated = new Date().toISOString();
  const { id } = conversation;
  try {
    archive.save(conversation);
  } catch {
    warn("This chat cannot be saved: the browser's storage is full or blocked. Export it, or delete older chats.");
  }
  if (conversation.id !== id) drawPlace();
}

const drawSoon = throttled(() => streaming && log.drawStreaming(streaming), DRAW_EVERY_MS);
const saveSoon = throttled(() => streaming && save(), SAVE_EVERY_MS);

/**
 * @param {Message[]} kept the messages that stay
 * @param {string} [question] omitted to answer the last of `kept` again
 */
function ask(kept, question) {
  const original = conversation;
  const { messages: previous, title } = original;
  // Editing an earlier question would erase the turns after it, so that happens in a copy.
  if (previous.length > kept.length + 2) conversation = { ...original, id: archive.newId() };
  const prompt = question === undefined ? kept : [...kept, { role: "user", content: question }];
  if (!kept.length && question) {
    conversation.title = [...question.trim().replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("");
  }
  turn = answer(prompt).then((answered) => {
    if (!answered) {
      const { id } = conversation;
      conversation = Object.assign(original, { messages: previous, title });
      giveBack(question);
      if (id !== original.id || !previous.length) discard(id);
    }
    save();
    draw();
    drawPlace();
  });
}

/** @type {(message: Message, question?: string) => void} */
function askAgain(message, question) {
  ask(conversation.messages.slice(0, conversation.messages.indexOf(message)), question);
}

function discard(id) {
  if (archive.entries().some((entry) => entry.id === id)) archive.remove(id);
}

/**
 * @param {Message[]} prompt
 * @returns {Promise<boolean>} whether the model answered
 */
async function answer(prompt) {
  const message = (streaming = { role: "assistant", content: "", model: session.info.name });
  conversation.messages = [...prompt, message];
  save();
  drawPlace();
  focusBox();

  const messages = prompt.map(({ role, content, reasoning_content }) => ({ role, content, reasoning_content }));
  const command = { type: "answer", system: conversation.system, messages, settings: samplerSettings() };
  const showSpeed = speedometer();
  const working = session.work(command, "Answering…", (event) => {
    if (event.type === "dropped") {
      message.dropped_turns = event.turns;
    } else if (event.type === "piece") {
      const field = event.kind === "reasoning" ? "reasoning_content" : "content";
      message[field] = (message[field] ?? "") + event.text;
      showSpeed(event.tokens);
    }
    drawSoon();
    saveSoon();
  });
  log.scrollToEnd();
  const result = await working;
  streaming = undefined;
  byId("speed").textContent = "";
  if (result) finish(message, result.reply);
  return Boolean(result);
}

/** Returns a function that takes the token count so far, and shows the speed. */
function speedometer() {
  const start = performance.now();
  let first;
  return (tokens) => {
    const time = performance.now();
    first ??= { time, tokens };
    byId("speed").textContent = speed({
      tokens_per_second: time > first.time ? ((tokens - first.tokens) / (time - first.time)) * 1000 : 0,
      first_token_seconds: (first.time - start) / 1000,
    });
  };
}

function finish(message, { finish_reason, usage }) {
  const tokens = usage.completion_tokens;
  Object.assign(message, { finish_reason, tokens, first_token_seconds: usage.prefill_seconds });
  // The first token comes out of the prefill, and `tokens` does not count the end token.
  const steps = finish_reason === "stop" ? tokens : tokens - 1;
  if (steps > 0 && usage.decode_seconds > 0) message.tokens_per_second = steps / usage.decode_seconds;
  const ending = { stop: "Done", length: "Reached the token limit", cancelled: "Stopped" }[finish_reason];
  setStatus(`${ending} · ${counted(tokens, "token")}`);
}

session.onState(draw);
onQuestion((question) => ask(conversation.messages, question));
byId("new-chat").onclick = () => open();
system.oninput = () => {
  conversation.system = system.value;
  remember("system", system.value);
  save();
};
addEventListener("hashchange", () => open(location.hash.slice(1)));
addEventListener("storage", () => {
  if (!streaming && archive.hasMovedOn(conversation)) show(conversation.id);
  else sidebar.draw();
});
addEventListener("pagehide", () => streaming && save());
addEventListener("markdown", () => {
  log.forget();
  draw();
});
