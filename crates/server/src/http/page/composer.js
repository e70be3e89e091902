// The box in which the user writes, and the button that sends a message or stops a reply.

import { addChat, draftOf, findChat, setDraft } from "./chats.js";
import { currentBranch, currentChat, currentSettings, openChat } from "./current.js";
import { addView, isSendKey, page } from "./dom.js";
import { ask, runningIn } from "./reply.js";
import { scrollToEnd } from "./scroll.js";

/** A press this soon after sending is the second half of a double click or tap. */
const DOUBLE_PRESS_MS = 500;

/** The chat whose draft is in the box. It is empty for a chat that has not begun. */
let draftChat = "";

function send() {
  const text = page.text.value;
  if (!text.trim() || runningIn(currentChat()?.id)) return;
  const parent = currentBranch().at(-1)?.id ?? null;
  page.text.value = "";
  // This comes first, since the message may need the draft's room.
  dropDraft(text);
  draftChat = currentChat()?.id ?? addChat(text, currentSettings());
  openChat(draftChat);
  ask(draftChat, parent, text);
  page.text.focus();
  scrollToEnd();
}

/** @param {string} text What was sent. A draft that differs is another tab's. */
function dropDraft(text) {
  if (draftOf(draftChat, "") === text) setDraft(draftChat, "", "");
}

/** Another tab may have written its own draft since this one did. */
function keepDraft() {
  const isDeleted = draftChat && !findChat(draftChat);
  if (page.text.value && !isDeleted) setDraft(draftChat, "", page.text.value);
}

/** @param {MouseEvent} event */
function press(event) {
  if (event.detail > 1) return;
  const reply = runningIn(currentChat()?.id);
  if (!reply) send();
  else if (performance.now() - reply.started > DOUBLE_PRESS_MS) reply.end("stopped");
}

/** @param {KeyboardEvent} event */
function stopOnEscape(event) {
  const isForOther = event.isComposing || document.querySelector("dialog[open]");
  if (event.key === "Escape" && !isForOther) runningIn(currentChat()?.id)?.end("stopped");
}

/** @param {string} chat */
function switchDraft(chat) {
  // What was being typed in a chat that has been deleted stays in the box.
  const isOrphan = draftChat && !findChat(draftChat) && page.text.value;
  keepDraft();
  draftChat = chat;
  const draft = draftOf(chat, "") ?? "";
  page.text.value = isOrphan ? [draft, page.text.value].filter(Boolean).join("\n\n") : draft;
}

function draw() {
  const chat = currentChat()?.id ?? "";
  if (chat !== draftChat) switchDraft(chat);
  const isRunning = Boolean(runningIn(chat));
  page.send.classList.toggle("stop", isRunning);
  page.send.classList.toggle("idle", !isRunning && !page.text.value.trim());
  page.send.ariaLabel = isRunning ? "Stop" : "Send";
  page.send.title = isRunning ? "Stop (Esc)" : "Send (Enter)";
}

export function startComposer() {
  switchDraft(currentChat()?.id ?? "");
  page.text.addEventListener("input", () => setDraft(draftChat, "", page.text.value));
  page.text.addEventListener("keydown", (event) => {
    if (!isSendKey(event)) return;
    event.preventDefault();
    send();
  });
  page.send.addEventListener("click", press);
  // A press leaves the focus where it is.
  page.send.addEventListener("mousedown", (event) => event.preventDefault());
  addEventListener("keydown", stopOnEscape);
  addEventListener("pagehide", keepDraft);
  addView(draw);
}
