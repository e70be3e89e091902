// One message on the page, with its buttons.

import { showImages } from "./attachments.js";
import { draftOf, messagesOf, removeMessage, setDraft } from "./chats.js";
import { changeSettings, currentSettings, openChat, showVersion } from "./current.js";
import { copy, instantiate, isSendKey, page, redraw, setText } from "./dom.js";
import { imagesOf } from "./images.js";
import { MarkdownView } from "./markdown.js";
import { findModel } from "./models.js";
import { ABANDONED_MS, answer, ask, runningIn } from "./reply.js";

/** @import { Message } from "./chats.js" */

/** Why a reply is not whole, by its state. A failed one brings its own words. */
const ENDINGS = {
  stopped: "You stopped this reply.",
  interrupted: "The page was closed before this reply was complete.",
  limit: "This reply reached its token limit.",
  full: "The model's context is full. It can go on if it forgets the oldest messages. They stay on this page.",
  filled: "This reply fills the model's context by itself, so it cannot be continued. You can still send another message.",
  "too-long": "That message is too long for the model's context. Edit it, or choose a model with a longer context.",
};

const SAME_AGAIN = "This is the same as an earlier version. For other replies, raise the temperature in the settings, with no seed.";

class MessageView {
  /** @type {Message} */
  message;
  /** This message and its other versions, the oldest first. @type {Message[]} */
  versions = [];

  /** @param {HTMLTemplateElement} template */
  constructor(template) {
    const parts = instantiate(template);
    const switcher = instantiate(page.versionsTemplate);
    parts.tools.prepend(switcher.root);
    parts.copy.addEventListener("click", () => copy(this.message.content, parts.copy));
    switcher.earlier.addEventListener("click", () => showVersion(this.versions[this.#position() - 1]));
    switcher.later.addEventListener("click", () => showVersion(this.versions[this.#position() + 1]));
    this.parts = parts;
    this.switcher = switcher;
  }

  /** @returns {number} */
  #position() {
    return this.versions.findIndex((version) => version.id === this.message.id);
  }

  /**
   * @param {Message} message
   * @param {Message[]} versions
   */
  draw(message, versions) {
    this.message = message;
    this.versions = versions;
    const { root, earlier, position, later } = this.switcher;
    const index = this.#position();
    root.hidden = versions.length < 2;
    earlier.disabled = index === 0;
    later.disabled = index === versions.length - 1;
    setText(position, `${index + 1}/${versions.length}`);
  }
}

export class QuestionView extends MessageView {
  /** The ids of its images, less those that were removed in the editor. @type {string[]} */
  #images = [];

  /** @param {Message} message */
  constructor(message) {
    super(page.questionTemplate);
    const { edit, editor, field, cancel } = this.parts;
    edit.addEventListener("click", () => {
      this.#openEditor(message.content);
      field.focus();
    });
    cancel.addEventListener("click", () => this.#closeEditor());
    field.addEventListener("input", () => setDraft(message.chat, message.id, field.value));
    field.addEventListener("keydown", (event) => {
      if (!isSendKey(event)) return;
      event.preventDefault();
      editor.requestSubmit();
    });
    editor.addEventListener("submit", (event) => {
      event.preventDefault();
      const images = this.#images;
      if (!field.value.trim() && !images.length) return;
      this.#closeEditor();
      ask(message.chat, message.parent, field.value, images);
    });
    setText(this.parts.text, message.content);
    this.parts.text.hidden = !message.content;
    this.#showImages(message.chat, message.images);
    const draft = draftOf(message.chat, message.id);
    if (draft) this.#openEditor(draft);
  }

  /**
   * @param {string} chat
   * @param {string[]} images
   */
  async #showImages(chat, images = []) {
    this.#images = images;
    const remove = (index) => this.#showImages(chat, images.toSpliced(index, 1));
    showImages(this.parts.images, await imagesOf({ chat, images }), remove);
  }

  /** @param {string} text */
  #openEditor(text) {
    this.parts.field.value = text;
    this.parts.root.classList.add("editing");
  }

  #closeEditor() {
    this.parts.root.classList.remove("editing");
    setDraft(this.message.chat, this.message.id, "");
    this.#showImages(this.message.chat, this.message.images);
  }
}

export class ReplyView extends MessageView {
  #abandonTimer = 0;

  constructor() {
    super(page.replyTemplate);
    const { parts } = this;
    this.markdown = new MarkdownView(parts.answer);
    parts.regenerate.addEventListener("click", () => this.#again());
    parts.retry.addEventListener("click", () => this.#again());
    parts.resume.addEventListener("click", () => this.#again(this.message));
    parts.fresh.addEventListener("click", () => openChat(""));
    parts.forget.addEventListener("click", () => {
      changeSettings({ truncate: true });
      this.#again(this.message.content ? this.message : undefined);
    });
  }

  /** @param {Message} [start] */
  #again(start) {
    const { message } = this;
    const isEmpty = !message.content && !message.reasoning && message.state !== "writing";
    const isLast = !messagesOf(message.chat).some((other) => other.parent === message.id);
    if (isEmpty && isLast) removeMessage(message);
    answer(message.chat, message.parent, start);
  }

  /**
   * @param {Message} message
   * @param {Message[]} versions
   * @param {boolean} isLast
   */
  draw(message, versions, isLast) {
    super.draw(message, versions);
    const { parts } = this;
    const state = this.#state();
    parts.root.dataset.state = state;
    parts.thinking.hidden = !message.reasoning;
    setText(parts.thought, message.reasoning);
    this.markdown.show(message.content);

    const progress = state === "writing" ? progressOf(message) : "";
    parts.progress.hidden = !progress;
    setText(parts.progress, progress);
    parts.copy.hidden = state === "writing" || !message.content;
    parts.regenerate.hidden = state === "writing" || !message.content;
    setText(parts.facts, factsOf(message));
    this.#drawEnding(state, isLast);
  }

  /** @returns {Message["state"]} A reply whose tab has crashed is still stored as being written. */
  #state() {
    const { message } = this;
    clearTimeout(this.#abandonTimer);
    if (message.state !== "writing" || isOurs(message)) return message.state;
    const left = message.alive + ABANDONED_MS - Date.now();
    if (left <= 0) return "interrupted";
    this.#abandonTimer = setTimeout(redraw, left);
    return "writing";
  }

  /**
   * @param {Message["state"]} state
   * @param {boolean} isLast
   */
  #drawEnding(state, isLast) {
    const { parts, message } = this;
    const isSame = (other) => other.created < message.created && other.content === message.content;
    const isRepeated = state === "done" && isLast && this.versions.some(isSame);
    const words = message.problem ?? ENDINGS[state] ?? (isRepeated ? SAME_AGAIN : "");
    parts.ending.hidden = !words;
    setText(parts.cause, words);

    const isFull = state === "full";
    const isCut = !isFull && state !== "done";
    parts.forget.hidden = !(isLast && isFull);
    parts.fresh.hidden = !(isLast && isFull);
    parts.resume.hidden = !(isLast && isCut && message.content && state !== "filled");
    parts.retry.hidden = !(isCut && (state === "failed" || !message.content));
    setText(parts.forget, currentSettings().truncate ? "Go on" : "Forget the oldest and go on");
  }
}

/**
 * @param {Message} message
 * @returns {boolean} Whether this tab is writing it.
 */
function isOurs(message) {
  return runningIn(message.chat)?.message.id === message.id;
}

/**
 * @param {Message} message One that is being written.
 * @returns {string} What is happening, unless its text shows that.
 */
function progressOf(message) {
  if (!isOurs(message)) return "Being written in another tab…";
  if (message.tokens) return message.content ? "" : "Thinking…";
  const isLoading = !runningIn(message.chat).hasHeaders && findModel(message.model)?.isLoaded === false;
  return isLoading ? `Loading ${message.model}…` : "Reading…";
}

/**
 * @param {Message} message
 * @returns {string}
 */
function factsOf({ model, tokens, speed, truncated }) {
  if (!tokens) return "";
  const facts = [
    model.split("/").at(-1),
    tokens === 1 ? "1 token" : `${tokens} tokens`,
    speed && `${speed.toFixed(1)} tokens/s`,
    truncated && "without the oldest messages",
  ];
  return facts.filter(Boolean).join(" · ");
}
