// The chat page: shows what the worker tells it. Text from users and models is only ever set as text.

const element = (id) => document.getElementById(id);
const [log, status, problem, bar] = ["log", "status", "problem", "bar"].map(element);
const [form, box, send, stop, clear, retry] = ["form", "box", "send", "stop", "clear", "retry"].map(element);

/** @type {"loading" | "failed" | "ready" | "answering"} */
let state = "loading";
/** @type {Worker | undefined} */
let worker;
/** The finished turns, as OpenAI-style messages. */
let conversation = [];
/** @type {{message: {role: string, content: string}, question: HTMLElement, answer: HTMLElement} | undefined} */
let turn;

function enter(next, statusText) {
  state = next;
  status.textContent = statusText;
  if (state !== "answering" && document.activeElement === stop) box.focus();
  send.disabled = state !== "ready";
  stop.hidden = state !== "answering";
  clear.disabled = state === "answering";
  retry.hidden = state !== "failed";
  bar.hidden = state !== "loading";
  // A screen reader then reads the answer once, not piece by piece.
  log.ariaBusy = String(state === "answering");
}

function report(text) {
  problem.textContent = text;
  problem.hidden = !text;
}

/** Why no model can run here, if so. */
async function obstacle() {
  if (!isSecureContext) {
    return "Browsers offer WebGPU only over https or on localhost; open this page at such an address.";
  }
  if (!navigator.gpu) return "This browser has no WebGPU; use a recent Chrome, Edge, Firefox or Safari.";
  if (!(await navigator.gpu.requestAdapter())) {
    return "This browser found no GPU for WebGPU; turn on its hardware acceleration, or update the GPU's driver.";
  }
}

async function load() {
  worker?.terminate();
  bar.removeAttribute("value");
  enter("loading", "Starting Python…");
  const text = await obstacle();
  if (text) return events.error({ text });
  worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  worker.onmessage = ({ data }) => events[data.type](data);
  worker.onerror = (event) => events.error({ text: event.message ?? "The worker did not start; is the server up?" });
  worker.postMessage({ type: "start", query: location.search });
}

function ask(content) {
  report("");
  box.value = "";
  turn = { message: { role: "user", content }, question: addBubble("user", content), answer: addBubble("assistant") };
  log.scrollTop = log.scrollHeight;
  enter("answering", "Answering…");
  worker.postMessage({ type: "answer", messages: [...conversation, turn.message] });
}

function addBubble(role, text = "") {
  const bubble = document.createElement("p");
  Object.assign(bubble, { className: role, dir: "auto", textContent: text });
  return log.appendChild(bubble);
}

/** Takes a failed turn back, and returns its question to the box. */
function withdrawTurn() {
  box.value = [turn.message.content, box.value].filter(Boolean).join("\n");
  turn.question.remove();
  turn.answer.remove();
  turn = undefined;
}

function summary({ finish_reason, usage }) {
  const count = usage.completion_tokens;
  const parts = [{ stop: "Done", length: "Reached the token limit", cancelled: "Stopped" }[finish_reason]];
  parts.push(count === 1 ? "1 token" : `${count} tokens`);
  // The first token comes out of the prefill, and the one that ends the turn is not in the count.
  const steps = finish_reason === "stop" ? count : count - 1;
  if (steps > 0 && usage.decode_seconds > 0) parts.push(`${(steps / usage.decode_seconds).toFixed(1)} a second`);
  return parts.join(" · ");
}

const megabytes = (bytes) => Math.round(bytes / 1e6);

/** What pyweb/server/page.py can tell us. */
const events = {
  progress({ stage, done, total }) {
    if (total > 0) bar.value = done / total;
    status.textContent =
      stage === "compile"
        ? `Compiling kernels: ${done} of ${total}`
        : `Loading the model: ${megabytes(done)} of ${megabytes(total)} MB`;
  },

  ready({ info }) {
    element("model").textContent = [info.name, info.quantization, info.adapter].join(" · ");
    enter("ready", "Ready. The model runs in this tab.");
  },

  piece({ text }) {
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    turn.answer.append(text);
    if (following) log.scrollTop = log.scrollHeight;
  },

  reply({ reply, message }) {
    conversation.push(turn.message, message);
    turn = undefined;
    enter("ready", summary(reply));
  },

  error({ name, text }) {
    report(text);
    if (!turn) return enter("failed", "The model is not loaded.");
    withdrawTurn();
    // A lost device takes the weights with it; the conversation is ours, and stays.
    if (name === "DeviceError") load();
    else enter("ready", "Ready.");
  },
};

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (state === "ready" && box.value.trim()) ask(box.value);
});
box.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
stop.addEventListener("click", () => worker.postMessage({ type: "stop" }));
clear.addEventListener("click", () => {
  conversation = [];
  log.replaceChildren();
  if (state === "ready") report("");
  box.focus();
});
retry.addEventListener("click", () => {
  report("");
  load();
});

load();
