// JSON records in the browser's local storage, which all tabs share.
//
// Local storage writes at once, so a page that is closing can still save. Every record is also held in memory. One that
// the browser refuses stays there, and is written when there is room.

import { redraw } from "./dom.js";

/** The number is the version of the records' format. */
const PREFIX = "tokenmill/1/";

/** @type {Map<string, any>} */
const records = new Map();

/** The keys whose records are newer in memory, oldest first. @type {Set<string>} */
const unsaved = new Set();

let isRefused = false;

/**
 * @param {string} key
 * @returns {any}
 */
export function get(key) {
  return records.get(key);
}

/**
 * @param {string} prefix
 * @returns {string[]}
 */
export function keys(prefix) {
  return [...records.keys()].filter((key) => key.startsWith(prefix));
}

/**
 * Changes a record in memory, and leaves the writing to the next `flush`.
 * @param {string} key
 * @param {any} value
 */
export function stage(key, value) {
  records.set(key, value);
  unsaved.add(key);
  redraw();
}

/**
 * @param {string} key
 * @param {any} value
 */
export function set(key, value) {
  stage(key, value);
  flush();
}

/** @param {string[]} removed The keys. */
export function remove(...removed) {
  for (const key of removed) {
    records.delete(key);
    unsaved.delete(key);
    attempt(() => localStorage.removeItem(PREFIX + key));
  }
  flush();
  redraw();
}

/** Writes in order and stops at the first refusal, so that no message is stored without those before it. */
export function flush() {
  for (const key of unsaved) {
    if (!attempt(() => localStorage.setItem(PREFIX + key, JSON.stringify(records.get(key))))) break;
    unsaved.delete(key);
  }
  isRefused = unsaved.size > 0;
}

/** @returns {boolean} Whether the browser has refused something, which closing the page would lose. */
export function hasRefused() {
  return isRefused;
}

/**
 * Storage throws when it is full, and when the user has turned it off.
 * @param {() => void} action
 * @returns {boolean} Whether it worked.
 */
function attempt(action) {
  try {
    action();
    return true;
  } catch {
    return false;
  }
}

/** @param {string} key */
function read(key) {
  if (unsaved.has(key)) return;
  attempt(() => {
    const value = JSON.parse(localStorage.getItem(PREFIX + key));
    if (value === null) records.delete(key);
    else records.set(key, value);
  });
}

function readAll() {
  for (const key of keys("")) read(key);
  attempt(() => {
    const names = Object.keys(localStorage).filter((name) => name.startsWith(PREFIX));
    for (const name of names) read(name.slice(PREFIX.length));
  });
}

addEventListener("storage", (event) => {
  if (event.key === null) readAll();
  else if (event.key.startsWith(PREFIX)) read(event.key.slice(PREFIX.length));
  // The other tab may have made room.
  if (isRefused) flush();
  redraw();
});

// A page that comes back from the browser's history has missed what other tabs did meanwhile.
addEventListener("pageshow", (event) => {
  if (event.persisted) readAll();
  redraw();
});

addEventListener("beforeunload", (event) => {
  flush();
  if (isRefused) event.preventDefault();
});

readAll();
