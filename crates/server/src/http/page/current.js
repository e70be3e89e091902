// What this tab shows: the chat that the address names after its #, and one branch of it.

import { branchThrough, changeChat, findChat, messagesOf } from "./chats.js";
import { redraw } from "./dom.js";
import * as storage from "./storage.js";

/** @import { Chat, Message, Settings } from "./chats.js" */

/** The end of the branch that is shown. Another tab can add to that branch, but cannot switch it. @type {string | undefined} */
let shown;

/** @returns {Chat | undefined} Nothing for a chat that has not begun. */
export function currentChat() {
  return findChat(location.hash.slice(1));
}

/** @returns {Message[]} */
export function currentBranch() {
  const chat = currentChat();
  if (!chat) return [];
  const messages = messagesOf(chat.id);
  const isKnown = messages.some((message) => message.id === shown);
  const branch = branchThrough(messages, isKnown ? shown : chat.shown);
  shown = branch.at(-1)?.id;
  return branch;
}

/** @param {string} id Empty for a new chat. */
export function openChat(id) {
  location.hash = id;
}

/** @param {Message} message */
export function showVersion(message) {
  shown = message.id;
  changeChat(message.chat, { shown });
}

/** @returns {Settings} */
export function currentSettings() {
  return currentChat()?.settings ?? storage.get("settings") ?? {};
}

/** @param {Settings} changes Made before a chat has begun, they hold for every new chat. */
export function changeSettings(changes) {
  const chat = currentChat();
  const settings = { ...currentSettings(), ...changes };
  if (chat) changeChat(chat.id, { settings });
  else storage.set("settings", settings);
}

addEventListener("hashchange", redraw);
