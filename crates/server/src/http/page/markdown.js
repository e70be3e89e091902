// Shows Markdown that the server has parsed. Text only ever becomes text nodes, so nothing in it can be HTML.

// The least time between two requests for one reply. Each sends the whole text, so a longer reply waits longer.
const PAUSE_MS = 40;
const CHARACTERS_PER_MS = 500;

// A server that takes longer counts as unreachable.
const TIMEOUT_MS = 5000;

export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

// A string is text, an object opens an element, and null closes it.
function build(nodes) {
  const root = document.createDocumentFragment();
  let parent = root;
  for (const node of nodes) {
    if (node === null) {
      parent = parent.parentNode;
    } else if (typeof node === "string") {
      parent.append(node);
    } else {
      const { tag, ...properties } = node;
      parent = parent.appendChild(element(tag, [], properties));
    }
  }
  return [...root.childNodes];
}

// The element for a text that grows. It has at most one request under way.
export class MarkdownView {
  node = element("div", [], { className: "answer" });
  wanted = "";
  shown = "";
  updating = null;

  // `headers` returns the headers for a request. `change` runs a function that changes the page.
  constructor(headers, change) {
    this.headers = headers;
    this.change = change;
  }

  // Resolves once this text, or a later one, is shown.
  async show(text) {
    this.wanted = text;
    if (text !== this.shown) this.updating ??= this.update();
    await this.updating;
  }

  async update() {
    while (this.shown !== this.wanted) {
      const text = this.wanted;
      const blocks = await this.parse(text);
      this.change(() => this.replace(blocks));
      this.shown = text;
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS + text.length / CHARACTERS_PER_MS));
    }
    this.updating = null;
  }

  // If the server refuses or is gone, the text is shown as it was written.
  async parse(text) {
    const options = { method: "POST", headers: this.headers(), body: JSON.stringify({ text }), signal: AbortSignal.timeout(TIMEOUT_MS) };
    const nodes = await fetch("markdown", options).then((response) => response.ok && response.json()).catch(() => null);
    return nodes ? build(nodes) : [element("p", [text])];
  }

  // Blocks that have not changed stay in place, and with them the user's selection.
  replace(blocks) {
    const old = [...this.node.childNodes];
    let kept = 0;
    while (kept < old.length && old[kept].isEqualNode(blocks[kept] ?? null)) kept++;
    for (const block of old.slice(kept)) block.remove();
    for (const block of blocks.slice(kept)) this.node.append(block);
  }
}
