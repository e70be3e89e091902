// Asks the server for replies, and stores each as it streams. A reply goes on while another chat is shown.

import { call, chunksOf, Problem } from "./api.js";
import { addMessage, changeChat, findChat, messagesOf, pathTo, removeChat, stageMessage } from "./chats.js";
import { showVersion } from "./current.js";
import { imagesOf } from "./images.js";
import { findModel, modelFor, modelProblem, refreshModels } from "./models.js";
import * as storage from "./storage.js";

/** @import { Message, Settings } from "./chats.js" */

/** A crash loses at most this much of a reply. A reload loses nothing. */
const SAVE_MS = 1000;

/** A reply that has not been saved for this long has lost its tab. */
export const ABANDONED_MS = 10 * SAVE_MS;

/** The reply that this tab is writing in each chat. @type {Map<string, Reply>} */
const running = new Map();

/**
 * @param {string | undefined} chat
 * @returns {Reply | undefined}
 */
export function runningIn(chat) {
  return running.get(chat);
}

/**
 * Adds a message from the user, and answers it.
 * @param {string} chat
 * @param {string | null} parent
 * @param {string} content
 * @param {string[]} images Their ids.
 */
export function ask(chat, parent, content, images) {
  const question = addMessage({ chat, parent, role: "user", content, ...(images.length > 0 && { images }) });
  answer(chat, question.id);
}

/**
 * Adds a version of the reply to a message.
 * @param {string} chat
 * @param {string} parent
 * @param {Message} [start] An unfinished version to go on from.
 */
export function answer(chat, parent, start) {
  runningIn(chat)?.end("stopped");
  const text = { content: start?.content ?? "", reasoning: start?.reasoning ?? "" };
  const message = addMessage({ chat, parent, role: "assistant", ...text, state: "writing", alive: Date.now() });
  showVersion(message);
  new Reply(message).run();
}

/**
 * The messages for the model. Some templates insist that roles alternate, so a question that got no answer is joined to
 * the next. One that was too long by itself is left out, or nothing after it could be answered.
 * @param {Message[]} path
 * @param {Settings} settings
 * @returns {Promise<{ role: string, content: string | object[] }[]>}
 */
async function promptOf(path, settings) {
  const turns = settings.system?.trim() ? [{ role: "system", texts: [settings.system], urls: [] }] : [];
  for (const [index, message] of path.entries()) {
    const { role, content, images } = message;
    if ((!content && !images) || path[index + 1]?.state === "too-long") continue;
    if (turns.at(-1)?.role !== role) turns.push({ role, texts: [], urls: [] });
    if (content) turns.at(-1).texts.push(content);
    if (images) turns.at(-1).urls.push(...(await imagesOf(message)));
  }
  return turns.map(({ role, texts, urls }) => ({ role, content: contentOf(texts.join("\n\n"), urls) }));
}

/**
 * @param {string} text
 * @param {(string | undefined)[]} urls
 * @returns {string | object[]}
 */
function contentOf(text, urls) {
  if (!urls.length) return text;
  if (urls.includes(undefined)) throw new Problem("The browser no longer has an image of this chat. Edit that message to remove it.");
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

/**
 * @param {Record<string, any>} request
 * @returns {boolean} Whether it has anything that the model could forget.
 */
function hasOlderTurns(request) {
  return request.messages.filter(({ role }) => role === "user").length > 1;
}

class Reply {
  started = performance.now();
  hasHeaders = false;
  #aborter = new AbortController();
  #saver = setInterval(() => this.#save(), SAVE_MS);
  #firstTokenAt = 0;

  /** @param {Message} message */
  constructor(message) {
    this.message = message;
    running.set(message.chat, this);
  }

  async run() {
    let request;
    try {
      await this.#chooseModel();
      request = await this.#request();
      this.end(await this.#stream(request));
    } catch (error) {
      this.#fail(error, request);
    }
  }

  /**
   * Only the first call counts.
   * @param {Message["state"]} state
   * @param {string} [problem]
   */
  end(state, problem) {
    if (this.#aborter.signal.aborted) return;
    this.#aborter.abort();
    clearInterval(this.#saver);
    running.delete(this.message.chat);
    Object.assign(this.message, { state, problem });
    this.#save();
  }

  #save() {
    const { chat } = this.message;
    if (findChat(chat)) {
      this.message.alive = Date.now();
      stageMessage(this.message);
      storage.flush();
    } else {
      // The chat was deleted meanwhile.
      this.end("stopped");
      removeChat(chat);
    }
  }

  async #chooseModel() {
    // The model may have been unloaded since the last list. Only without a good list must the request wait for it.
    const refreshed = refreshModels();
    if (modelProblem() || !modelFor()) await refreshed;
    this.#aborter.signal.throwIfAborted();
    const model = modelFor(findChat(this.message.chat).model);
    if (!model) throw modelProblem();
    this.message.model = model.id;
    changeChat(this.message.chat, { model: model.id });
  }

  /** @returns {Promise<Record<string, any>>} */
  async #request() {
    const { chat, id, model, content } = this.message;
    const { settings } = findChat(chat);
    return {
      model,
      messages: await promptOf(pathTo(messagesOf(chat), id), settings),
      stream: true,
      stream_options: { include_usage: true },
      ...settings.sampling,
      ...(settings.truncate && { truncate: true }),
      ...(content && { continue_final_message: true }),
    };
  }

  /**
   * @param {object} body
   * @returns {Promise<Message["state"]>} How it ended.
   */
  async #stream(body) {
    const { signal } = this.#aborter;
    const response = await call("v1/chat/completions", { body, signal });
    this.hasHeaders = true;
    // Loading may have shortened the model's context.
    const refreshed = findModel(this.message.model)?.isLoaded ? undefined : refreshModels();
    let reason;
    for await (const chunk of chunksOf(response)) {
      signal.throwIfAborted();
      reason = chunk.choices[0]?.finish_reason ?? reason;
      this.#add(chunk);
    }
    if (reason !== "length") return "done";
    await refreshed;
    const isFull = this.message.used >= findModel(this.message.model)?.context;
    if (!isFull) return "limit";
    return hasOlderTurns(body) ? "full" : "filled";
  }

  /** @param {any} chunk */
  #add({ choices, usage, truncated }) {
    const { message } = this;
    const content = choices[0]?.delta?.content ?? "";
    const reasoning = choices[0]?.delta?.reasoning_content ?? "";
    message.content += content;
    message.reasoning += reasoning;
    if (content || reasoning) this.#countToken();
    if (truncated) message.truncated = true;
    if (usage) {
      message.tokens = usage.completion_tokens;
      message.used = usage.total_tokens;
    }
    stageMessage(message);
  }

  /** A chunk is nearly always one token. The last brings the exact count. */
  #countToken() {
    const { message } = this;
    const now = performance.now();
    this.#firstTokenAt ||= now;
    message.tokens = (message.tokens ?? 0) + 1;
    if (now > this.#firstTokenAt) message.speed = (1000 * (message.tokens - 1)) / (now - this.#firstTokenAt);
  }

  /**
   * @param {Error} error
   * @param {Record<string, any> | undefined} request
   */
  #fail(error, request) {
    if (this.#aborter.signal.aborted) return;
    if (error.code !== "context_length_exceeded") {
      this.end("failed", error instanceof Problem ? error.message : "The server's answer cannot be read.");
    } else if (hasOlderTurns(request) && !request.truncate) {
      this.end("full");
    } else {
      this.end(this.message.content ? "filled" : "too-long");
    }
    // The server may be gone, want a key, or have other models.
    refreshModels();
  }
}

addEventListener("pagehide", () => {
  for (const reply of running.values()) reply.end("interrupted");
});
