// Saves chats as files. They come from memory, so they include what the browser's storage has refused.

import { allChats, branchThrough, messagesOf } from "./chats.js";
import { currentBranch, currentChat } from "./current.js";
import { element } from "./dom.js";

/** @import { Chat } from "./chats.js" */

/** How long a file's data is kept for the browser to save it. */
const DOWNLOAD_MS = 60_000;

/**
 * @param {string} name
 * @param {string} type
 * @param {string} text
 */
function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

/** @param {Chat} chat The branch that is shown is saved, as Markdown. */
export function exportChat(chat) {
  const branch = chat.id === currentChat()?.id ? currentBranch() : branchThrough(messagesOf(chat.id), chat.shown);
  const blocks = [`# ${chat.title}`];
  if (chat.settings.system) blocks.push("## System prompt", chat.settings.system);
  for (const { role, model, content } of branch.filter((message) => message.content)) {
    blocks.push(role === "user" ? "## You" : `## ${model}`, content);
  }
  const name = chat.title.replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim() || "chat";
  download(`${name}.md`, "text/markdown", `${blocks.join("\n\n")}\n`);
}

/** Saves every chat as JSON, with its settings and every version of every message. */
export function exportAll() {
  const chats = allChats().map((chat) => ({ ...chat, messages: messagesOf(chat.id) }));
  download("tokenmill-chats.json", "application/json", JSON.stringify({ version: 1, chats }, null, 2));
}
