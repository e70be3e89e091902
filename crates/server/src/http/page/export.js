// Saves chats as files. They come from memory, so they include what the browser's storage has refused.

import { allChats, branchThrough, messagesOf } from "./chats.js";
import { currentBranch, currentChat } from "./current.js";
import { element } from "./dom.js";
import { imagesOf } from "./images.js";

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
export async function exportChat(chat) {
  const branch = chat.id === currentChat()?.id ? currentBranch() : branchThrough(messagesOf(chat.id), chat.shown);
  const blocks = [`# ${chat.title}`];
  if (chat.settings.system) blocks.push("## System prompt", chat.settings.system);
  for (const message of branch) {
    const images = (await imagesOf(message)).map((url) => url && `![Image](${url})`);
    const parts = [...images, message.content].filter(Boolean);
    if (parts.length) blocks.push(message.role === "user" ? "## You" : `## ${message.model}`, ...parts);
  }
  const name = chat.title.replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim() || "chat";
  download(`${name}.md`, "text/markdown", `${blocks.join("\n\n")}\n`);
}

/** Saves every chat as JSON, with its settings and every version of every message. */
export async function exportAll() {
  const withImages = async (message) => (message.images ? { ...message, images: await imagesOf(message) } : message);
  const withMessages = async (chat) => ({ ...chat, messages: await Promise.all(messagesOf(chat.id).map(withImages)) });
  const chats = await Promise.all(allChats().map(withMessages));
  download("tokenmill-chats.json", "application/json", JSON.stringify({ version: 1, chats }, null, 2));
}
