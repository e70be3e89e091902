// Makes nodes on the page equal to new ones with the least change, so that the user's selection, focus and scrolling stay.

import { isSelected, setData } from "./dom.js";

/**
 * A selected block is changed only by adding to its end. Any other change to it waits.
 * @param {Element} parent
 * @param {Node[]} blocks
 * @returns {boolean} Whether everything was changed.
 */
export function patchBlocks(parent, blocks) {
  const old = [...parent.childNodes];
  const mustWait = (block, index) => isSelected(block) && !isStartOf(block, blocks[index]);
  const waiting = new Set(old.filter(mustWait));
  patchChildren(parent, blocks, waiting);
  return waiting.size === 0;
}

/**
 * @param {Node} old
 * @param {Node | undefined} fresh
 * @returns {boolean} Whether adding to `old` can make it `fresh`.
 */
function isStartOf(old, fresh) {
  if (old.nodeName !== fresh?.nodeName) return false;
  if (old instanceof Text) return fresh.data.startsWith(old.data);
  return [...old.childNodes].every((child, index) => isStartOf(child, fresh.childNodes[index]));
}

/**
 * @param {Node} parent
 * @param {Node[]} children
 * @param {Set<Node>} [skipped]
 */
function patchChildren(parent, children, skipped) {
  const old = [...parent.childNodes];
  for (const [index, child] of old.entries()) {
    if (!skipped?.has(child)) patch(child, children[index]);
  }
  for (const child of children.slice(old.length)) parent.appendChild(child);
}

/**
 * @param {ChildNode} old
 * @param {Node | undefined} fresh
 */
function patch(old, fresh) {
  if (!fresh) {
    old.remove();
  } else if (old.nodeName !== fresh.nodeName) {
    old.replaceWith(fresh);
  } else if (old instanceof Text) {
    setData(old, fresh.data);
  } else if (!(old instanceof HTMLButtonElement) && !old.isEqualNode(fresh)) {
    // A button is left alone, since it may be showing that it was pressed.
    patchAttributes(old, fresh);
    patchChildren(old, [...fresh.childNodes]);
  }
}

/**
 * @param {Element} old
 * @param {Element} fresh
 */
function patchAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
}
