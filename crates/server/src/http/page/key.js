// Asks for the API key when the server wants one, and remembers a key that works.

import { call, WRONG_KEY } from "./api.js";
import { addView, page, setText } from "./dom.js";
import { modelProblem, refreshModels } from "./models.js";
import * as storage from "./storage.js";

const WRONG = "That key is wrong.";
const ODD = "That key is wrong. It has an unusual or invisible character, which may have come with copying it.";

/**
 * @param {string} key
 * @returns {Promise<string>} Why it does not work, or nothing if it does.
 */
async function check(key) {
  // No key has a control character, and a browser refuses to send some of them.
  if (/\p{Cc}/u.test(key)) return ODD;
  try {
    await call("v1/models", { key });
    return "";
  } catch (problem) {
    if (problem.code !== WRONG_KEY) return problem.message;
    return /[^ -~]/.test(key) ? ODD : WRONG;
  }
}

/** @param {SubmitEvent} event */
async function unlock(event) {
  event.preventDefault();
  const key = page.key.value.trim();
  const fault = await check(key);
  setText(page.keyFault, fault);
  if (fault) return;
  page.key.value = "";
  storage.set("key", key);
  await refreshModels();
  page.text.focus();
}

function draw() {
  const wasHidden = page.unlock.hidden;
  page.unlock.hidden = modelProblem()?.code !== WRONG_KEY;
  page.forgetKey.hidden = !storage.get("key");
  const isTyping = Boolean(document.activeElement?.value);
  if (wasHidden && !page.unlock.hidden && !isTyping) page.key.focus();
}

export function startKey() {
  page.unlock.addEventListener("submit", unlock);
  page.forgetKey.addEventListener("click", () => {
    storage.remove("key");
    page.settings.close();
    refreshModels();
  });
  addView(draw);
}
