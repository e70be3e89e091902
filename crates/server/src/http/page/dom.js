// What the views share: the page's elements, and drawing them again when something has changed.

/** The elements that have an id. @type {Record<string, any>} */
export const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));

const COPIED_MS = 1500;

/** @type {(() => void)[]} */
const views = [];
let frame = 0;

/** @param {() => void} draw Brings one part of the page up to date. */
export function addView(draw) {
  views.push(draw);
  redraw();
}

/** Draws every view before the next frame. */
export function redraw() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    for (const draw of views) draw();
  });
}

/**
 * @param {string} tag
 * @param {object} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElement}
 */
export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/**
 * A copy of a template: its `root`, and each element that has a `data-part` under that name.
 * @param {HTMLTemplateElement} template
 * @returns {Record<string, any>}
 */
export function instantiate(template) {
  const root = document.importNode(template.content.firstElementChild, true);
  const parts = [...root.querySelectorAll("[data-part]")].map((node) => [node.dataset.part, node]);
  return { root, ...Object.fromEntries(parts) };
}

/**
 * Changes only the end that differs, so that a selection in the rest stays.
 * @param {Text} node
 * @param {string} text
 */
export function setData(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

/**
 * @param {Element} node An element that holds only text.
 * @param {string} text
 */
export function setText(node, text) {
  setData(node.firstChild ?? node.appendChild(new Text()), text);
}

/**
 * Leaves the children that are already in place, since moving one would take its focus and selection.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) {
    if (!wanted.has(child)) child.remove();
  }
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/**
 * @param {Node} node
 * @returns {boolean} Whether the user has selected any of it.
 */
export function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

/**
 * @param {KeyboardEvent} event
 * @returns {boolean} Whether it is an Enter that sends. On a touch screen, which has no Shift+Enter, Enter adds a line.
 */
export function isSendKey(event) {
  // Safari reports the Enter that ends a composition only by this code.
  const isComposing = event.isComposing || event.keyCode === 229;
  return event.key === "Enter" && !event.shiftKey && !isComposing && !matchMedia("(pointer: coarse)").matches;
}

/**
 * @param {string} text
 * @param {HTMLElement} button It shows for a moment that the text was copied.
 */
export async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A page that came over plain HTTP from another machine has no clipboard API.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const isCopied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    if (!isCopied) return;
  }
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), COPIED_MS);
}
