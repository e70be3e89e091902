// Requests to the server, and plain words for their failures.

import * as storage from "./storage.js";

/** A failure whose message is for the user. */
export class Problem extends Error {
  /**
   * @param {string} message
   * @param {string} [code] The server's name for the cause.
   */
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

export const WRONG_KEY = "invalid_api_key";

const BROKE_OFF = "The connection to the server broke before the reply was complete.";

/**
 * @param {string} path
 * @param {{ body?: object, signal?: AbortSignal, key?: string }} options With a body, it is a POST.
 * @returns {Promise<Response>} One that succeeded.
 */
export async function call(path, { body, signal, key = storage.get("key") } = {}) {
  const headers = { "Content-Type": "application/json" };
  // A header is bytes, and the server reads them as UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
  const response = await fetch(path, request).catch(() => {
    throw new Problem("The server cannot be reached. Is it still running?");
  });
  if (!response.ok) throw await problemOf(response);
  return response;
}

/**
 * @param {Response} response One that failed. A proxy's may not be JSON.
 * @returns {Promise<Problem>}
 */
async function problemOf(response) {
  if (response.status === 401) return new Problem("The server needs its API key.", WRONG_KEY);
  const body = await response.json().catch(() => null);
  return problemFrom(body?.error, `The server answered with error ${response.status}.`);
}

/**
 * @param {{ message?: string, code?: string } | undefined} error
 * @param {string} fallback
 * @returns {Problem}
 */
function problemFrom(error, fallback) {
  if (error?.code === "model_not_found") return new Problem("The server no longer has this model.", error.code);
  return new Problem(error?.message ? `The server says: ${error.message}` : fallback, error?.code);
}

/**
 * @param {Response} response A stream of server-sent events.
 * @returns {AsyncGenerator<any>} The JSON of each.
 */
export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Problem(BROKE_OFF);
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      const data = line.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw problemFrom(chunk.error, BROKE_OFF);
      yield chunk;
    }
  }
}
