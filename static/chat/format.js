// The format of conversations, stored and exported alike. docs/page.md describes it.
// Every later release must read every version: add optional fields freely, and convert here when the version changes.

const FORMAT = "pyweb-conversations";
const VERSION = 2;
/** Version 1 kept fields that it did not know, so its messages may use these names for something else. */
const NEW_IN_VERSION_2 = ["attachments", "edited_from", "alternatives", "position"];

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
 * @property {Attachment[]} [attachments]
 * @property {string} [edited_from] the id of the conversation that has this question as it was before an edit
 * @property {{question: string, answer: Message}[]} [alternatives] the other answers that this turn has had
 * @property {number} [position] how many of `alternatives` came before this answer
 *
 * @typedef {{name: string, type: string, blob: Blob}} Attachment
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
  attachments: optional(Array.isArray),
  edited_from: optional(isText),
  alternatives: optional(Array.isArray),
  position: optional((value) => Number.isInteger(value) && value >= 0),
};
const ATTACHMENT = { name: isText, type: isText };
const ALTERNATIVE = { question: isText, answer: (value) => value?.role === "assistant" && !value.alternatives };

/**
 * @param {Conversation[]} conversations
 * @param {(blob: Blob) => object} describe gives the fields that stand for an attachment's bytes
 */
export function encode(conversations, describe, indent = 0) {
  const withoutBlob = (_, value) => {
    if (!(value?.blob instanceof Blob)) return value;
    const { blob, ...fields } = value;
    return { ...fields, ...describe(blob) };
  };
  return JSON.stringify({ format: FORMAT, version: VERSION, conversations }, withoutBlob, indent);
}

/**
 * @param {string} text
 * @param {(fields: {key?: string, data?: string}) => Blob | undefined} [findBlob] the reverse of `encode`'s `describe`
 * @returns {Conversation[]} the conversations, with unknown fields kept; throws the cause if the text is invalid
 */
export function decode(text, findBlob) {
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
  check(file, { version: (value) => value === 1 || value === VERSION, conversations: Array.isArray }, "its ");
  file.conversations.forEach((conversation, index) => {
    const where = `conversations[${index}].`;
    check(conversation, CONVERSATION, where);
    conversation.messages.forEach((message, place) => {
      if (file.version === 1) upgrade(message);
      decodeMessage(message, findBlob, `${where}messages[${place}].`);
    });
  });
  return file.conversations;
}

function upgrade(message) {
  for (const name of NEW_IN_VERSION_2.filter((name) => message?.[name] !== undefined)) {
    message[`v1_${name}`] = message[name];
    delete message[name];
  }
}

function decodeMessage(message, findBlob, where) {
  check(message, MESSAGE, where);
  message.alternatives?.forEach((alternative, index) => {
    check(alternative, ALTERNATIVE, `${where}alternatives[${index}].`);
    decodeMessage(alternative.answer, findBlob, `${where}alternatives[${index}].answer.`);
  });
  message.attachments?.forEach((attachment, index) => {
    check(attachment, ATTACHMENT, `${where}attachments[${index}].`);
    const { key, data, ...fields } = attachment;
    const blob = findBlob({ key, data });
    if (!blob) throw new Error(`${where}attachments[${index}].data is missing or damaged`);
    message.attachments[index] = { ...fields, blob };
  });
}

function check(value, fields, where) {
  const wrong = Object.keys(fields).find((name) => !fields[name](value?.[name]));
  if (wrong) throw new Error(`${where}${wrong} is missing or damaged`);
}

/** Gives a message or a conversation another's fields. It stays the same object, since the page's views are keyed by it. */
export function overwrite(target, source) {
  for (const name of Object.keys(target)) delete target[name];
  return Object.assign(target, source);
}
