// The conversation: sends it to the server's chat route, and shows the reply as it streams.

import { element, MarkdownView } from "./markdown.js";

const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
let messages = [];
let running = null;

function complain(message) {
  page.problem.textContent = message;
  page.problem.hidden = !message;
}

function headers() {
  return { "Content-Type": "application/json", ...(page.key.value && { Authorization: `Bearer ${page.key.value}` }) };
}

// Changes the page, and keeps its end in view unless the user has scrolled up.
function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = page.scroller;
  change();
  if (scrollHeight - scrollTop - clientHeight < 60) page.scroller.scrollTop = page.scroller.scrollHeight;
}

async function call(path, options = {}) {
  const response = await fetch(path, { ...options, headers: headers() }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached. Is it still running?");
  });
  const isLocked = response.status === 401;
  [page.unlock.hidden, page.ask.hidden] = [!isLocked, isLocked];
  if (isLocked) page.key.focus();
  if (isLocked) throw new Error(page.key.value ? "That key is wrong." : "");
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function listModels() {
  try {
    const { data } = await (await call("v1/models")).json();
    const names = data.filter((model) => model.features.includes("completion")).map((model) => model.id);
    page.model.replaceChildren(...names.map((name) => new Option(name, name)));
    complain(names.length ? "" : "This server has no model that can chat.");
    page.text.focus();
  } catch (error) {
    complain(error.message);
  }
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The reply broke off.");
}

class Reply {
  text = "";
  thinking = "";
  tokens = 0;
  ending = "";
  thought = element("div", [], { className: "thought" });
  folded = element("details", [element("summary", ["Thinking"]), this.thought], { hidden: true });
  answer = new MarkdownView(headers, following);
  rate = element("p", [], { className: "rate" });
  node = element("article", [this.folded, this.answer.node, this.rate], { className: "assistant" });

  add({ choices: [choice], usage }) {
    const { content = "", reasoning_content: thinking = "" } = choice?.delta ?? {};
    if (content || thinking) {
      // A chunk is nearly always one token. The last brings the exact count.
      this.tokens++;
      this.latest = performance.now();
      this.first ??= this.latest;
    }
    this.text += content;
    this.thinking += thinking;
    this.tokens = usage?.completion_tokens ?? this.tokens;
    if (choice?.finish_reason === "length") this.ending = "the context is full";
    this.frame ??= requestAnimationFrame(() => this.show());
  }

  // Resolves once the text so far is shown.
  show() {
    this.frame = null;
    following(() => this.showProgress());
    return this.answer.show(this.text);
  }

  showProgress() {
    this.folded.hidden = !this.thinking;
    this.thought.textContent = this.thinking;
    const seconds = (this.latest - this.first) / 1000;
    const speed = seconds > 0 && `${((this.tokens - 1) / seconds).toFixed(1)} tokens/s`;
    const count = this.tokens ? `${this.tokens} token${this.tokens > 1 ? "s" : ""}` : !this.ending && "Reading…";
    this.rate.textContent = [count, speed, this.ending].filter(Boolean).join(" · ");
  }
}

async function ask(content) {
  const [history, question, reply] = [messages, element("article", [content], { className: "user" }), new Reply()];
  const turns = [...history, { role: "user", content }];
  const body = { model: page.model.value, messages: turns, stream: true, stream_options: { include_usage: true } };
  running = new AbortController();
  [page.text.value, page.send.hidden, page.stop.hidden] = ["", true, false];
  complain("");
  page.turns.append(question, reply.node);
  reply.show();
  page.scroller.scrollTop = page.scroller.scrollHeight;
  try {
    const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal: running.signal });
    for await (const chunk of chunks(response)) reply.add(chunk);
  } catch (error) {
    reply.ending = error.name === "AbortError" ? "stopped" : "failed";
    if (reply.ending === "failed") complain(error.message);
  }
  await reply.show();
  if (reply.ending === "failed" && !reply.tokens) {
    // Nothing came of it, so the message goes back to be edited or sent again.
    page.text.value ||= content;
    question.remove();
    reply.node.remove();
  } else {
    history.push(turns.at(-1), { role: "assistant", content: reply.text });
  }
  [running, page.send.hidden, page.stop.hidden] = [null, false, true];
  page.text.focus();
}

page.ask.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running && page.text.value.trim()) ask(page.text.value);
});
page.text.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    page.ask.requestSubmit();
  }
});
page.stop.addEventListener("click", () => running?.abort());
page.reset.addEventListener("click", () => {
  running?.abort();
  messages = [];
  page.turns.replaceChildren();
  complain("");
  page.text.focus();
});
page.unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  listModels();
});
listModels();
