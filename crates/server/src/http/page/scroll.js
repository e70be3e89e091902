// Keeps the end of the chat in view, unless the user has scrolled up or is selecting text.

import { isSelected, page } from "./dom.js";

/** This close to the end counts as the end, since positions may be fractions of a pixel. */
const SLACK_PX = 4;

let isFollowing = true;
let isPressed = false;
let lastTop = 0;

export function scrollToEnd() {
  isFollowing = true;
  page.scroller.scrollTop = page.scroller.scrollHeight;
  lastTop = page.scroller.scrollTop;
}

/** @returns {boolean} */
function isAtEnd() {
  const { scrollHeight, scrollTop, clientHeight } = page.scroller;
  return scrollHeight - scrollTop - clientHeight <= SLACK_PX;
}

function notePosition() {
  const top = page.scroller.scrollTop;
  if (isAtEnd()) isFollowing = true;
  else if (top < lastTop) isFollowing = false;
  lastTop = top;
  page.toEnd.hidden = isFollowing;
}

function follow() {
  if (isSelected(page.turns)) isFollowing = false;
  notePosition();
  if (isFollowing && !isPressed) scrollToEnd();
}

export function startScrolling() {
  const observer = new ResizeObserver(follow);
  observer.observe(page.turns);
  observer.observe(page.scroller);
  page.scroller.addEventListener("scroll", notePosition);
  page.toEnd.addEventListener("click", () => {
    scrollToEnd();
    notePosition();
  });
  // A selection begins with a press, and the text must not move away under the pointer.
  page.turns.addEventListener("pointerdown", (event) => (isPressed = event.button === 0));
  for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (isPressed = false));
}
