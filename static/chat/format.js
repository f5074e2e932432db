// The format of conversations, stored and exported alike. docs/page.md describes it.
// Every later release must read version 1: add optional fields freely, and convert here when the version changes.

const FORMAT = "pyweb-conversations";
const VERSION = 1;

/**
 * @typedef {object} Message
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {string} [reasoning_content]
 * @property {string} [model]
 * @property {string} [finish_reason] missing from an answer that is under way, or was when its tab closed
 * @property {number} [tokens]
 * @property {number} [tokens_per_second]
 * @property {number} [first_token_seconds]
 * @property {number} [dropped_turns] how many of the oldest turns did not fit in the context
 *
 * @typedef {{id: string, title: string, updated: string, system: string, messages: Message[]}} Conversation
 */

const isText = (value) => typeof value === "string";
const optional = (check) => (value) => value === undefined || check(value);

const CONVERSATION = {
  id: (value) => isText(value) && /^[\w-]{1,64}$/.test(value),
  title: isText,
  updated: (value) => isText(value) && !Number.isNaN(Date.parse(value)),
  system: isText,
  messages: Array.isArray,
};
const MESSAGE = {
  role: (value) => value === "user" || value === "assistant",
  content: isText,
  reasoning_content: optional(isText),
  model: optional(isText),
  finish_reason: optional(isText),
  tokens: optional(Number.isFinite),
  tokens_per_second: optional(Number.isFinite),
  first_token_seconds: optional(Number.isFinite),
  dropped_turns: optional(Number.isFinite),
};

/** @param {Conversation[]} conversations */
export const encode = (conversations, indent = 0) =>
  JSON.stringify({ format: FORMAT, version: VERSION, conversations }, null, indent);

/**
 * @param {string} text
 * @returns {Conversation[]} the conversations, with unknown fields kept; throws the cause if the text is invalid
 */
export function decode(text) {
  let file;
  try {
    file = JSON.parse(text);
  } catch {
    throw new Error("it is not JSON");
  }
  if (file?.format !== FORMAT) throw new Error("it does not hold pyweb's conversations");
  if (file.version > VERSION) {
    throw new Error(`it is in version ${file.version} of the format; upgrade this site's pyweb to open it`);
  }
  check(file, { version: (value) => value === VERSION, conversations: Array.isArray }, "its ");
  file.conversations.forEach((conversation, index) => {
    const where = `conversations[${index}].`;
    check(conversation, CONVERSATION, where);
    conversation.messages.forEach((message, place) => check(message, MESSAGE, `${where}messages[${place}].`));
  });
  return file.conversations;
}

function check(value, fields, where) {
  const wrong = Object.keys(fields).find((name) => !fields[name](value?.[name]));
  if (wrong) throw new Error(`${where}${wrong} is missing or damaged`);
}
