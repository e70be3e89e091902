// The images of the chats, as `data:` URLs. They are kept in IndexedDB, since a few would fill local storage.

import { redraw } from "./dom.js";

const STORE = "images";

/** The images that the browser has not stored, by key. @type {Map<string, string>} */
const unsaved = new Map();

let isRefused = false;

/** @type {Promise<IDBDatabase> | undefined} */
let database;

/** @returns {Promise<IDBDatabase>} */
function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("tokenmill", 1);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/**
 * @param {IDBTransactionMode} mode
 * @param {(store: IDBObjectStore) => IDBRequest} action
 * @returns {Promise<any>} The request's result. It fails if the storage is full or turned off.
 */
async function transact(mode, action) {
  database ??= open();
  const transaction = (await database).transaction(STORE, mode);
  const request = action(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** @param {string} key */
async function save(key) {
  try {
    await transact("readwrite", (store) => store.put(unsaved.get(key), key));
    unsaved.delete(key);
  } catch {
    isRefused = true;
  }
  redraw();
}

/**
 * @param {string} chat
 * @param {string} id
 * @param {string} url
 */
export function addImage(chat, id, url) {
  const key = `${chat}/${id}`;
  unsaved.set(key, url);
  save(key);
}

/**
 * @param {{ chat: string, images?: string[] }} message
 * @returns {Promise<(string | undefined)[]>} Its images, with nothing in place of one that the browser has lost.
 */
export function imagesOf({ chat, images = [] }) {
  const find = (key) => unsaved.get(key) ?? transact("readonly", (store) => store.get(key)).catch(() => undefined);
  return Promise.all(images.map((id) => find(`${chat}/${id}`)));
}

/** @param {string} chat */
export async function removeImages(chat) {
  for (const key of unsaved.keys()) {
    if (key.startsWith(`${chat}/`)) unsaved.delete(key);
  }
  // "0" is the character after "/".
  const keys = IDBKeyRange.bound(`${chat}/`, `${chat}0`, false, true);
  await transact("readwrite", (store) => store.delete(keys)).catch(() => undefined);
  // There may be room now.
  for (const key of unsaved.keys()) save(key);
}

/** @returns {boolean} Whether the browser has refused an image, which closing the page would lose. */
export function hasRefusedImages() {
  return isRefused && unsaved.size > 0;
}

addEventListener("beforeunload", (event) => {
  if (unsaved.size > 0) event.preventDefault();
});
