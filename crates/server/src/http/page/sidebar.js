// The list of chats, in which they are opened, renamed, exported and deleted. On a narrow screen it is a drawer.

import { allChats, changeChat, findChat, removeChat } from "./chats.js";
import { currentChat, openChat } from "./current.js";
import { addView, instantiate, page, setChildren, setText } from "./dom.js";
import { exportAll, exportChat } from "./export.js";
import { runningIn } from "./reply.js";

/** The parts of each chat's row, by its id. @type {Map<string, Record<string, any>>} */
let rows = new Map();

/** The chat that the open dialog is about. */
let subject = "";

/** @param {boolean} isOpen */
function setDrawer(isOpen) {
  document.body.classList.toggle("drawer", isOpen);
  page.openDrawer.ariaExpanded = String(isOpen);
}

/**
 * @param {string} id
 * @returns {Record<string, any>}
 */
function newRow(id) {
  const row = instantiate(page.chatTemplate);
  row.link.href = `#${id}`;
  row.link.addEventListener("click", () => setDrawer(false));
  row.export.addEventListener("click", () => exportChat(findChat(id)));
  row.rename.addEventListener("click", () => {
    subject = id;
    page.newTitle.value = findChat(id).title;
    page.renaming.showModal();
    page.newTitle.select();
  });
  row.delete.addEventListener("click", () => {
    subject = id;
    setText(page.deletedTitle, findChat(id).title);
    page.deleting.showModal();
  });
  return row;
}

function draw() {
  const chats = allChats();
  rows = new Map(chats.map(({ id }) => [id, rows.get(id) ?? newRow(id)]));
  for (const chat of chats) {
    const { root, link } = rows.get(chat.id);
    setText(link, chat.title);
    link.title = chat.title;
    link.ariaCurrent = chat.id === currentChat()?.id ? "page" : null;
    root.classList.toggle("running", Boolean(runningIn(chat.id)));
  }
  const nodes = [...rows.values()].map((row) => row.root);
  setChildren(page.chats, nodes);
  page.exportAll.disabled = chats.length === 0;
}

export function startSidebar() {
  page.newChat.addEventListener("click", () => {
    openChat("");
    setDrawer(false);
    page.text.focus();
  });
  page.renaming.addEventListener("submit", () => changeChat(subject, { title: page.newTitle.value.trim() }));
  page.deleting.addEventListener("submit", () => {
    runningIn(subject)?.end("stopped");
    removeChat(subject);
  });
  page.exportAll.addEventListener("click", exportAll);
  page.openDrawer.addEventListener("click", () => setDrawer(true));
  page.shade.addEventListener("click", () => setDrawer(false));
  addView(draw);
}
