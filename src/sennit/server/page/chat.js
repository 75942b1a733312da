// The conversation. It lives in this tab only, and the key is kept until the tab closes.

import { call, streamChat } from "./client.js";
import { element, markdown } from "./markdown.js";
import { count, watchServer } from "./plots.js";

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((each) => [each.id, each]));
const REST_FACTOR = 10; // a long reply is redrawn less often, since the server may need this machine's cores
let history = [];
let running = null; // the AbortController of the reply under way
let isKeyRefused = true;

function report(error) {
  isKeyRefused = error.status === 401;
  ui.notice.textContent = isKeyRefused ? "This server needs its API key. Enter it in the settings." : error.message;
  if (error.code === "context_length_exceeded") ui.notice.append(", or start a new chat.");
}

async function connect() {
  sessionStorage.setItem("key", ui.key.value);
  try {
    const [model] = (await (await call("v1/models", ui.key.value)).json()).data;
    ui.model.textContent = `${model.id} · ${count(model.max_model_len)} tokens`;
    ui.notice.textContent = "";
    isKeyRefused = false;
  } catch (error) {
    report(error);
  }
}

function summary({ timings, ending }) {
  const parts = [];
  if (timings) {
    parts.push(`${count(timings.predicted_per_second, 1)} tokens/s`, `${count(timings.predicted_n)} tokens`);
    parts.push(`first after ${count(timings.prompt_ms / 1000, 2)} s`);
    parts.push(`${count(timings.cache_n)} of ${count(timings.cache_n + timings.prompt_n)} prompt tokens cached`);
    parts.push(`${count(timings.draft_n_accepted)} of ${count(timings.draft_n)} drafts accepted`);
  }
  if (ending && ending !== "stop") parts.push(ending === "length" ? "cut at the limit" : ending);
  return parts.join(" · ") || "…";
}

class Reply {
  reasoning = "";
  content = "";
  #thoughts = element("div");
  #details = Object.assign(element("details", element("summary", "Reasoning"), this.#thoughts), { open: true });
  #answer = element("div");
  #footer = element("footer");
  #nextDrawTime = 0;
  #timer = 0;
  view = element("article", this.#details, this.#answer, this.#footer);

  add({ choices: [{ delta, finish_reason }], timings }) {
    if (delta.content && !this.content) this.#details.open = false;
    this.reasoning += delta.reasoning_content ?? "";
    this.content += delta.content ?? "";
    this.timings = timings;
    this.ending = finish_reason;
    this.#timer ||= setTimeout(() => this.draw(), this.#nextDrawTime - performance.now());
  }

  draw() {
    clearTimeout(this.#timer);
    this.#timer = 0;
    const started = performance.now();
    const follows = ui.turns.scrollHeight - ui.turns.scrollTop - ui.turns.clientHeight < 60;
    this.#details.hidden = !this.reasoning.trim();
    this.#thoughts.textContent = this.reasoning.trim();
    this.#answer.replaceChildren(element("div", markdown(this.content)));
    this.#footer.textContent = summary(this);
    if (follows) ui.turns.scrollTop = ui.turns.scrollHeight;
    this.#nextDrawTime = started + Math.max(50, REST_FACTOR * (performance.now() - started));
  }
}

function setRunning(controller) {
  running = controller;
  ui.send.hidden = Boolean(running);
  ui.stop.hidden = !running;
  ui.message.focus();
}

async function ask(text) {
  const turns = history; // a new chat may replace it meanwhile
  const question = { role: "user", content: text };
  const system = ui.system.value.trim() ? [{ role: "system", content: ui.system.value }] : [];
  const request = { messages: [...system, ...turns, question] };
  for (const [name, value] of new FormData(ui.settings)) if (value) request[name] = Number(value);
  const bubble = Object.assign(element("article", text), { className: "user" });
  const reply = new Reply();
  ui.message.value = ui.notice.textContent = "";
  ui.turns.append(bubble, reply.view);
  ui.turns.scrollTop = ui.turns.scrollHeight;
  reply.draw();
  setRunning(new AbortController());
  try {
    for await (const chunks of streamChat(request, ui.key.value, running.signal)) {
      for (const chunk of chunks) reply.add(chunk);
    }
  } catch (error) {
    reply.ending = running.signal.aborted ? "stopped" : "failed";
    if (!running.signal.aborted) report(error);
  }
  setRunning(null);
  if (reply.timings) {
    reply.draw();
    const reasoning = reply.reasoning && { reasoning_content: reply.reasoning };
    turns.push(question, { role: "assistant", content: reply.content, ...reasoning });
  } else {
    // Nothing came, so the message goes back to where it was typed.
    bubble.remove();
    reply.view.remove();
    ui.message.value = [text, ui.message.value].filter(Boolean).join("\n");
  }
}

ui.composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running && ui.message.value.trim() && ui.settings.reportValidity()) ask(ui.message.value);
});
ui.message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ui.composer.requestSubmit();
});
ui.stop.addEventListener("click", () => running?.abort());
ui.clear.addEventListener("click", () => {
  running?.abort();
  history = [];
  ui.turns.replaceChildren();
  ui.notice.textContent = "";
  ui.message.focus();
});
ui.key.addEventListener("change", connect);

ui.key.value = sessionStorage.getItem("key") ?? "";
await connect();
watchServer(() => (isKeyRefused ? null : ui.key.value));
