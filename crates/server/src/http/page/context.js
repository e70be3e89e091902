// The gauge of the model's context, and the warning before it is full.

import { changeSettings, currentBranch, currentChat, currentSettings } from "./current.js";
import { addView, page, setText } from "./dom.js";
import { modelFor } from "./models.js";

/** @import { Message } from "./chats.js" */

const NEARLY_FULL = 0.8;

/** For text that the server has not counted yet. It errs on the full side for English. */
const BYTES_PER_TOKEN = 3.5;

/**
 * @param {Message[]} branch
 * @returns {{ tokens: number, isExact: boolean }} The server's last count, and an estimate for all that came after it.
 */
function usage(branch) {
  const counted = branch.findLastIndex((message) => message.used);
  const texts = branch.slice(counted + 1).map((message) => message.content);
  if (counted < 0) texts.push(currentSettings().system ?? "");
  const bytes = new TextEncoder().encode(texts.join("") + page.text.value).length;
  return { tokens: (branch[counted]?.used ?? 0) + Math.ceil(bytes / BYTES_PER_TOKEN), isExact: bytes === 0 };
}

function draw() {
  const context = modelFor(currentChat()?.model)?.context;
  const branch = currentBranch();
  const { tokens, isExact } = usage(branch);
  const share = context ? tokens / context : 0;
  page.gauge.hidden = !context;
  page.gauge.classList.toggle("high", share >= NEARLY_FULL);
  page.gauge.style.setProperty("--share", Math.min(share, 1));
  setText(page.gaugeText, `${isExact ? "" : "about "}${tokens.toLocaleString("en")} of ${context?.toLocaleString("en")} tokens`);

  // A reply that ran out of room says so itself.
  const canWarn = branch.length > 0 && !["full", "too-long"].includes(branch.at(-1).state);
  page.nearlyFull.hidden = !canWarn || share < NEARLY_FULL || Boolean(currentSettings().truncate);
}

export function startContext() {
  page.allowForgetting.addEventListener("click", () => changeSettings({ truncate: true }));
  addView(draw);
}
