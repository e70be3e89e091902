// The messages of the current chat. Each keeps its elements for as long as it is shown.

import { messagesOf } from "./chats.js";
import { currentBranch, currentChat } from "./current.js";
import { addView, page, redraw, setChildren } from "./dom.js";
import { QuestionView, ReplyView } from "./message.js";
import { modelEvents } from "./models.js";
import { scrollToEnd } from "./scroll.js";

/** @import { Message } from "./chats.js" */

/** By the message's id. @type {Map<string, QuestionView | ReplyView>} */
let views = new Map();

/** @type {string | undefined} */
let drawnChat;

/**
 * @param {Message} message
 * @returns {QuestionView | ReplyView}
 */
function viewOf(message) {
  return views.get(message.id) ?? (message.role === "user" ? new QuestionView(message) : new ReplyView());
}

function draw() {
  const chat = currentChat();
  const branch = currentBranch();
  const versions = Map.groupBy(chat ? messagesOf(chat.id) : [], (message) => message.parent);
  views = new Map(branch.map((message) => [message.id, viewOf(message)]));
  for (const message of branch) {
    views.get(message.id).draw(message, versions.get(message.parent), message === branch.at(-1));
  }
  const nodes = [...views.values()].map((view) => view.parts.root);
  setChildren(page.turns, nodes);
  page.welcome.hidden = branch.length > 0;
  document.title = chat ? `${chat.title} · Tokenmill` : "Tokenmill";
  if (chat?.id !== drawnChat) scrollToEnd();
  drawnChat = chat?.id;
}

export function startTranscript() {
  addView(draw);
  // Changes that waited for a selection may now be drawn.
  document.addEventListener("selectionchange", redraw);
  // The server is there, so replies that it could not parse get another try.
  modelEvents.addEventListener("listed", () => {
    for (const view of views.values()) view.markdown?.retry();
  });
}
