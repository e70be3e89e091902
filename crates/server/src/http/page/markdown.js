// Shows Markdown that the server has parsed. Text only ever becomes text nodes, so nothing in it can be HTML.

import { call } from "./api.js";
import { copy, element, instantiate, page } from "./dom.js";
import { patchBlocks } from "./patch.js";

/** @typedef {string | { tag: string, language?: string } | null} Item Text, the start of an element, or its end. */

// The least time between two requests for one reply. Each sends the whole text, so a longer reply waits longer.
const PAUSE_MS = 40;
const CHARACTERS_PER_MS = 500;

// A server that takes longer counts as unreachable.
const TIMEOUT_MS = 5000;

/**
 * @param {Item[]} items
 * @returns {Node[]}
 */
function build(items) {
  const root = document.createDocumentFragment();
  const open = [root];
  for (const item of items) {
    const parent = open.at(-1);
    if (item === null) {
      open.pop();
    } else if (typeof item === "string") {
      parent.append(item);
    } else if (item.tag === "pre") {
      const block = instantiate(page.codeTemplate);
      block.caption.dataset.language = item.language;
      parent.append(block.root);
      open.push(block.pre);
    } else {
      const { tag, ...properties } = item;
      open.push(parent.appendChild(element(tag, properties)));
    }
  }
  return [...root.childNodes];
}

/**
 * @param {string} text
 * @returns {Promise<Item[] | undefined>} Nothing if the server refuses or is gone.
 */
async function parse(text) {
  try {
    const response = await call("markdown", { body: { text }, signal: AbortSignal.timeout(TIMEOUT_MS) });
    return await response.json();
  } catch {
    return undefined;
  }
}

/** Shows a text that grows. It has at most one request under way. */
export class MarkdownView {
  #node;
  #wanted = "";
  #shown = "";
  #isUpdating = false;
  #isParsed = true;
  /** What could not be drawn yet, because of the user's selection. @type {Item[] | undefined} */
  #waiting;

  /** @param {HTMLElement} node */
  constructor(node) {
    this.#node = node;
    node.addEventListener("click", (event) => {
      const button = event.target.closest("button");
      if (button) copy(button.closest("figure").querySelector("code").textContent, button);
    });
  }

  /** @param {string} text */
  show(text) {
    this.#wanted = text;
    if (this.#waiting) this.#draw(this.#waiting);
    if (text !== this.#shown && !this.#isUpdating) this.#update();
  }

  /** Asks again if the text is shown as it was written. */
  retry() {
    if (!this.#isParsed && !this.#isUpdating) this.#update();
  }

  async #update() {
    this.#isUpdating = true;
    this.#node.ariaBusy = "true";
    do {
      const text = this.#wanted;
      const items = await parse(text);
      this.#isParsed = Boolean(items);
      this.#draw(items ?? [{ tag: "p" }, text, null]);
      this.#shown = text;
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS + text.length / CHARACTERS_PER_MS));
    } while (this.#shown !== this.#wanted);
    this.#node.ariaBusy = null;
    this.#isUpdating = false;
  }

  /** @param {Item[]} items */
  #draw(items) {
    const isComplete = patchBlocks(this.#node, build(items));
    this.#waiting = isComplete ? undefined : items;
  }
}
