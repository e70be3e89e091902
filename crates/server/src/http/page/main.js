// Starts the chat page, and shows the notices that concern all of it.
//
// What lasts is in `storage.js`, which `chats.js` gives its shape. An action changes that, and every view then draws its
// part of the page again, touching only what differs.

import { WRONG_KEY } from "./api.js";
import { startComposer } from "./composer.js";
import { startContext } from "./context.js";
import { addView, page, setText } from "./dom.js";
import { exportAll } from "./export.js";
import { hasRefusedImages } from "./images.js";
import { startKey } from "./key.js";
import { modelProblem, startModels } from "./models.js";
import { startScrolling } from "./scroll.js";
import { startSettings } from "./settings.js";
import { startSidebar } from "./sidebar.js";
import { hasRefused } from "./storage.js";
import { startTranscript } from "./transcript.js";

function drawNotices() {
  const problem = modelProblem();
  page.problem.hidden = !problem || problem.code === WRONG_KEY;
  setText(page.problem, problem?.message ?? "");
  page.unsaved.hidden = !hasRefused() && !hasRefusedImages();
}

startSettings();
startModels();
startKey();
startSidebar();
startComposer();
startContext();
startTranscript();
startScrolling();
addView(drawNotices);

page.exportUnsaved.addEventListener("click", exportAll);
for (const button of document.querySelectorAll("dialog [data-close]")) {
  button.addEventListener("click", () => button.closest("dialog").close());
}
