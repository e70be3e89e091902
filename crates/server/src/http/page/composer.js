// The box in which the user writes, and the button that sends a message or stops a reply.

import { readImage, showImages } from "./attachments.js";
import { addChat, draftOf, findChat, setDraft, storeImage } from "./chats.js";
import { currentBranch, currentChat, currentSettings, openChat } from "./current.js";
import { addView, isSendKey, page, redraw, setText } from "./dom.js";
import { modelFor } from "./models.js";
import { ask, runningIn } from "./reply.js";
import { scrollToEnd } from "./scroll.js";

/** A press this soon after sending is the second half of a double click or tap. */
const DOUBLE_PRESS_MS = 500;

/** The chat whose draft is in the box. It is empty for a chat that has not begun. */
let draftChat = "";

/** The images for the next message, as `data:` URLs. They stay when another chat is opened. @type {string[]} */
let attached = [];

/** How many files are being read. A message waits for them, so that it cannot leave without one. */
let unread = 0;

/** Why a file was not attached. */
let fileProblem = "";

/** @param {string[]} urls */
function setAttached(urls) {
  attached = urls;
  showImages(page.attached, urls, (index) => setAttached(attached.toSpliced(index, 1)));
  redraw();
}

/** @param {File[]} files */
async function attach(files) {
  fileProblem = "";
  unread += files.length;
  for (const file of files) {
    try {
      const url = await readImage(file);
      setAttached([...attached, url]);
    } catch (error) {
      fileProblem = error.message;
    }
    unread--;
  }
  redraw();
}

/** @param {ClipboardEvent} event */
function paste(event) {
  const { files, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside it.
  const isText = types.includes("text/plain") && types.includes("text/html");
  if (!files.length || isText) return;
  event.preventDefault();
  attach([...files]);
}

/** @returns {string} Why the attached images cannot be sent, if they cannot. */
function blindModelProblem() {
  const model = modelFor(currentChat()?.model);
  const isBlind = attached.length > 0 && model?.isLoaded && !model.canSee;
  return isBlind ? `${model.id} cannot see images. Choose another model, or remove them.` : "";
}

/** @returns {boolean} */
function canSend() {
  const isEmpty = !page.text.value.trim() && !attached.length;
  return !isEmpty && !unread && !blindModelProblem();
}

function send() {
  const text = page.text.value;
  if (!canSend() || runningIn(currentChat()?.id)) return;
  const parent = currentBranch().at(-1)?.id ?? null;
  page.text.value = "";
  // This comes first, since the message may need the draft's room.
  dropDraft(text);
  draftChat = currentChat()?.id ?? addChat(text, currentSettings());
  openChat(draftChat);
  const images = attached.map((url) => storeImage(draftChat, url));
  fileProblem = "";
  setAttached([]);
  ask(draftChat, parent, text, images);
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
  page.send.classList.toggle("idle", !isRunning && !canSend());
  page.send.ariaLabel = isRunning ? "Stop" : "Send";
  page.send.title = isRunning ? "Stop (Esc)" : "Send (Enter)";
  const problem = fileProblem || blindModelProblem();
  page.imageProblem.hidden = !problem;
  setText(page.imageProblem, problem);
}

function startAttaching() {
  page.attach.addEventListener("click", () => page.files.click());
  page.files.addEventListener("change", () => {
    attach([...page.files.files]);
    page.files.value = "";
  });
  page.text.addEventListener("paste", paste);
  addEventListener("dragover", (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
  addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach([...event.dataTransfer.files]);
  });
  addEventListener("beforeunload", (event) => {
    if (attached.length) event.preventDefault();
  });
}

export function startComposer() {
  startAttaching();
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
