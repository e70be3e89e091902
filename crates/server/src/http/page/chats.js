// The stored chats.
//
// A chat's messages form a tree: editing or regenerating adds a version beside the old one. Each message is a record of its
// own, which only the tab that made it writes. So two tabs that answer at once add two versions, and overwrite nothing.

import { addImage, removeImages } from "./images.js";
import * as storage from "./storage.js";

/**
 * @typedef {object} Settings
 * @property {string} [system]
 * @property {boolean} [truncate] Whether the model may forget the oldest messages.
 * @property {Record<string, number>} [sampling] Fields of the request.
 *
 * @typedef {object} Chat
 * @property {string} id
 * @property {string} title
 * @property {number} updated Like every time here, in milliseconds since 1970.
 * @property {Settings} settings
 * @property {string} [model]
 * @property {string} [shown] The message whose branch was shown last.
 *
 * @typedef {object} Message
 * @property {string} id
 * @property {string} chat
 * @property {string | null} parent
 * @property {number} created
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {string[]} [images] Their ids in `images.js`. Only a user's message has any.
 * @property {string} [reasoning] This and the rest are only in a reply.
 * @property {string} [model]
 * @property {"writing" | "done" | "stopped" | "interrupted" | "limit" | "full" | "filled" | "too-long" | "failed"} [state]
 *   `message.js` says what each means.
 * @property {string} [problem] Why it failed.
 * @property {number} [alive] When the tab that writes it last saved it.
 * @property {number} [tokens]
 * @property {number} [speed] In tokens a second.
 * @property {number} [used] The tokens of the context that it and its prompt took.
 * @property {boolean} [truncated] Whether its prompt lacked the oldest messages.
 */

const TITLE_CHARACTERS = 60;

/** @returns {string} */
function newId() {
  // `randomUUID` is missing from a page that came over plain HTTP from another machine.
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/** @returns {Chat[]} The latest first. */
export function allChats() {
  const chats = storage.keys("chat/").map(storage.get);
  return chats.sort((a, b) => b.updated - a.updated);
}

/**
 * @param {string} id
 * @returns {Chat | undefined}
 */
export function findChat(id) {
  return storage.get(`chat/${id}`);
}

/**
 * @param {string} text The first message, which gives the title.
 * @param {Settings} settings
 * @returns {string} Its id.
 */
export function addChat(text, settings) {
  const id = newId();
  const [line] = text.trim().split("\n", 1);
  const title = [...line].slice(0, TITLE_CHARACTERS).join("") || "Image";
  storage.set(`chat/${id}`, { id, title, settings, updated: Date.now() });
  return id;
}

/**
 * @param {string} id
 * @param {Partial<Chat>} changes
 */
export function changeChat(id, changes) {
  const chat = findChat(id);
  if (chat) storage.set(`chat/${id}`, { ...chat, ...changes });
}

/** @param {string} id */
export function removeChat(id) {
  storage.remove(`chat/${id}`, ...storage.keys(`message/${id}/`), ...storage.keys(`draft/${id}/`));
  removeImages(id);
}

/**
 * @param {string} chat
 * @returns {Message[]} Every version of every message, the oldest first.
 */
export function messagesOf(chat) {
  const messages = storage.keys(`message/${chat}/`).map(storage.get);
  return messages.sort((a, b) => a.created - b.created);
}

/**
 * @param {Omit<Message, "id" | "created">} fields
 * @returns {Message}
 */
export function addMessage(fields) {
  const message = { id: newId(), created: Date.now(), ...fields };
  stageMessage(message);
  changeChat(message.chat, { updated: message.created });
  return message;
}

/**
 * @param {string} chat
 * @param {string} url
 * @returns {string} The id by which the chat's messages can refer to it.
 */
export function storeImage(chat, url) {
  const id = newId();
  addImage(chat, id, url);
  return id;
}

/** @param {Message} message It is written at the next flush of the storage. */
export function stageMessage(message) {
  storage.stage(`message/${message.chat}/${message.id}`, message);
}

/** @param {Message} message */
export function removeMessage(message) {
  storage.remove(`message/${message.chat}/${message.id}`);
}

/**
 * @param {Message[]} messages Those of one chat.
 * @param {string | null | undefined} id
 * @returns {Message[]} That message, after all that led to it.
 */
export function pathTo(messages, id) {
  const byId = new Map(messages.map((message) => [message.id, message]));
  const path = [];
  for (let message = byId.get(id); message; message = byId.get(message.parent)) path.push(message);
  return path.reverse();
}

/**
 * @param {Message[]} messages Those of one chat, the oldest first.
 * @param {string | undefined} id
 * @returns {Message[]} The path to that message, and then the latest version of each that follows.
 */
export function branchThrough(messages, id) {
  const latestChild = new Map(messages.map((message) => [message.parent, message]));
  const branch = pathTo(messages, id);
  let next = latestChild.get(branch.at(-1)?.id ?? null);
  while (next) {
    branch.push(next);
    next = latestChild.get(next.id);
  }
  return branch;
}

/**
 * @param {string} chat Empty for a chat that has not begun.
 * @param {string} message The one that is being edited, or empty for the next.
 * @returns {string | undefined} What was typed and not yet sent.
 */
export function draftOf(chat, message) {
  return storage.get(`draft/${chat}/${message}`);
}

/**
 * @param {string} chat
 * @param {string} message
 * @param {string} text Empty to remove the draft.
 */
export function setDraft(chat, message, text) {
  const key = `draft/${chat}/${message}`;
  if (text) storage.set(key, text);
  else storage.remove(key);
}
