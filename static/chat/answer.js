// Gets one answer from the model or the script, and writes it into its message as it comes.

import { byId } from "./dom.js";
import { setStatus } from "./notices.js";
import * as session from "./session.js";
import { samplerSettings } from "./settings.js";
import { counted, speed } from "./units.js";

/** @typedef {import("./format.js").Message} Message */

const ENDINGS = { stop: "Done", length: "Reached the token limit", cancelled: "Stopped" };

/**
 * @param {string} system
 * @param {Message[]} prompt
 * @param {import("./log.js").Streaming} streaming its message gets a `finish_reason`, which is "error" on a failure
 * @param {() => void} onChange
 */
export async function writeAnswer(system, prompt, streaming, onChange) {
  const { script } = session.features;
  const { message } = streaming;
  const command = {
    type: "answer",
    system: script ? "" : system,
    messages: prompt.map(forBackend),
    settings: script ? {} : samplerSettings(),
  };
  const showSpeed = speedometer();
  const result = await session.work(command, "Answering…", (event) => {
    if (event.type === "dropped") {
      message.dropped_turns = event.turns;
    } else if (event.type === "status") {
      streaming.status = event;
    } else if (event.type === "piece") {
      const field = event.kind === "reasoning" ? "reasoning_content" : "content";
      message[field] = (message[field] ?? "") + event.text;
      streaming.status = undefined;
      if (!script) showSpeed(event.tokens);
    }
    onChange();
  });
  byId("speed").textContent = "";
  if (result) finish(message, result.reply);
  else message.finish_reason = "error";
}

/** @param {Message} message */
function forBackend({ role, content, reasoning_content, attachments }) {
  const message = { role, content, reasoning_content };
  // A model that reads only text is sent the images all the same, so that it refuses them and does not answer blindly.
  const isSent = ({ type }) => session.features.attachments || (!session.features.script && type.startsWith("image/"));
  const sent = attachments?.filter(isSent) ?? [];
  if (!sent.length) return message;
  return { ...message, attachments: sent.map(({ name, type, blob }) => new File([blob], name, { type })) };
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
  message.finish_reason = finish_reason;
  if (!usage) return setStatus(ENDINGS[finish_reason]);
  const tokens = usage.completion_tokens;
  Object.assign(message, { tokens, first_token_seconds: usage.prefill_seconds });
  // The first token comes out of the prefill, and `tokens` does not count the end token.
  const steps = finish_reason === "stop" ? tokens : tokens - 1;
  if (steps > 0 && usage.decode_seconds > 0) message.tokens_per_second = steps / usage.decode_seconds;
  setStatus(`${ENDINGS[finish_reason]} · ${counted(tokens, "token")}`);
}
