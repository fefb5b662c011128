// The box for trying a prompt.

import { Refusal, call } from "./api.js";
import { fill, sync } from "./dom.js";
import { facts, number } from "./format.js";

const MAX_TOKENS = 256;

const box = document.getElementById("try");
const form = box.querySelector("form");
let running = null;

export function offerModels(models) {
  sync(form.elements.model, models, {
    key: ({ name }) => name,
    create: ({ name }) => new Option(name, name),
  });
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  running = new AbortController();
  fill(box, { button: "Stop", ".answer": "", ".receipt": "Waiting…", ".error": "" });
  try {
    await ask(form.elements.model.value, form.elements.prompt.value, running.signal);
  } catch (error) {
    const status = error instanceof Refusal ? ` ${error.status}` : "";
    if (!running.signal.aborted) fill(box, { ".error": `Error${status}: ${error.message}` });
  } finally {
    running = null;
    fill(box, { button: "Send" });
    if (!box.querySelector(".answer").textContent) fill(box, { ".receipt": "" });
  }
});

async function ask(model, content, signal) {
  const began = performance.now();
  const messages = [{ role: "user", content }];
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ model, messages, stream: true, max_tokens: MAX_TOKENS }),
    signal,
  });
  // A request that queued for long gets its headers before it has a replica.
  const replica = response.headers.get("x-dprouter-replica");
  let firstToken = null;
  for await (const { error, choices } of events(response)) {
    if (error) throw new Error(error.message ?? error);
    const delta = choices?.[0]?.delta ?? {};
    const text = delta.content || delta.reasoning_content || delta.reasoning;
    if (!text) continue;
    firstToken ??= `first token in ${number(performance.now() - began)} ms`;
    fill(box, { ".receipt": facts(replica && `Answered by ${replica}`, firstToken) });
    box.querySelector(".answer").append(text);
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      const data = line.startsWith("data:") && line.slice(5).trim();
      if (data && data !== "[DONE]") yield JSON.parse(data);
    }
  }
}
